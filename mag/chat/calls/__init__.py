"""The ways in which models write tool calls. Each file reads one, and gives its grammar."""

from mag.chat.calls.gemma import GemmaCalls
from mag.chat.calls.json_calls import JsonCalls, JsonListCalls
from mag.chat.calls.python import PythonCalls
from mag.chat.calls.syntax import CallSyntax
from mag.chat.calls.xml import XmlCalls

GEMMA = GemmaCalls()
JSON = JsonCalls()
JSON_LIST = JsonListCalls()
PYTHON = PythonCalls()
XML = XmlCalls()

__all__ = ["GEMMA", "JSON", "JSON_LIST", "PYTHON", "XML", "CallSyntax"]
