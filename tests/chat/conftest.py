from functools import cache

import pytest

from mag.chat import ChatFormat
from mag.formats.chat_templates import STYLES
from tests.support.chat import SPECIAL, THINKING_XML, chat_tokenizer
from tests.support.models import CHATML, PUBLISHED
from tests.support.templates import LIKE_PUBLISHED

# Like Granite's: it lists tools and names the opener of calls, but drops past calls.
LISTING = (
    "{% if tools %}<|im_start|>tools\nUse <|tool_call|>: {{ tools | tojson }}<|im_end|>{% endif %}"
    + CHATML
)
OWN = {"xml": THINKING_XML, "plain": CHATML, "listing": LISTING} | LIKE_PUBLISHED
OWN |= {f"stand-in-{name}": style.source for name, style in STYLES.items()}
LLAMA_3 = ("<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>")
AT_HAND = {f"published-{path.stem}": path for path in sorted(PUBLISHED.glob("templates/*.jinja"))}


@cache
def _format(name, markers=True):
    source = OWN.get(name) or AT_HAND[name].read_text()
    special = SPECIAL + LLAMA_3 * name.endswith("llama3")
    return ChatFormat(chat_tokenizer(source, special if markers else SPECIAL[:3]))


@pytest.fixture(scope="session")
def chat_format():
    """By a template's name. Without `markers`, those of calls and thinking are plain text."""
    return _format


@pytest.fixture(params=[*OWN, *AT_HAND])
def chat(request):
    return _format(request.param)
