from functools import cache

import pytest

from mag.chat import ChatFormat
from tests.support.chat import PUBLISHED, SPECIAL, THINKING_XML, chat_tokenizer
from tests.support.models import CHATML, shared_file

# Like Granite's: it lists tools and names the opener of calls, but drops past calls.
LISTING = (
    "{% if tools %}<|im_start|>tools\nUse <|tool_call|>: {{ tools | tojson }}<|im_end|>{% endif %}"
    + CHATML
)
OWN = {"xml": THINKING_XML, "plain": CHATML, "listing": LISTING}


@cache
def _format(name, markers=True):
    source = OWN.get(name) or shared_file(f"templates/{name}.jinja").read_text()
    return ChatFormat(chat_tokenizer(source, SPECIAL if markers else SPECIAL[:3]))


@pytest.fixture(scope="session")
def chat_format():
    """By a template's name. Without `markers`, those of calls and thinking are plain text."""
    return _format


@pytest.fixture(params=[*OWN, *PUBLISHED])
def chat(request):
    return _format(request.param)
