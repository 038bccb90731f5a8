"""The ways in which models write tool calls. Each file reads one, and gives its grammar."""

from mag.chat.calls.gemma import GemmaCalls
from mag.chat.calls.glm import GlmCalls
from mag.chat.calls.harmony import HarmonyCalls
from mag.chat.calls.json_calls import JsonCalls, JsonListCalls
from mag.chat.calls.minimax import MinimaxCalls
from mag.chat.calls.mistral import MistralCalls
from mag.chat.calls.python import PythonCalls
from mag.chat.calls.syntax import CallSyntax
from mag.chat.calls.xml import XmlCalls

GEMMA = GemmaCalls()
GLM, GLM_LINES = GlmCalls(""), GlmCalls("\n")
HARMONY = HarmonyCalls()
JSON = JsonCalls()
JSON_LIST = JsonListCalls()
MINIMAX = MinimaxCalls()
MISTRAL = MistralCalls()
PYTHON = PythonCalls()
XML = XmlCalls()

__all__ = [
    "GEMMA",
    "GLM",
    "GLM_LINES",
    "HARMONY",
    "JSON",
    "JSON_LIST",
    "MINIMAX",
    "MISTRAL",
    "PYTHON",
    "XML",
    "CallSyntax",
]
