"""Our templates stand in for the published ones, so wherever those are at hand they must agree."""

import itertools
import re

import pytest

from mag.chat import Conversation, Message, ToolCall
from tests.support.models import PUBLISHED
from tests.support.templates import LIKE_PUBLISHED

ARGUMENTS = '{"text": "it\'s\\n", "all": true, "spans": [{"at": 1.5}], "b": {"c": null}, "a": null}'
CALLS = (ToolCall("1", "edit", ARGUMENTS), ToolCall("2", "read", "{}"))
MESSAGES = {
    "s": Message("system", "Be brief. "),
    "u": Message("user", " Go.\n"),
    "a": Message("assistant", "Done. "),
    "r": Message("assistant", "Done.", "I see."),
    "c": Message("assistant", calls=CALLS[:1]),
    "p": Message("assistant", "Both.", "Two steps.", CALLS),
    "t": Message("tool", "one\n", call_id="1"),
    "w": Message("tool", "two", call_id="2"),
}
ORDERS = ("u", "s", "su", "uu", "uau", "sururu", "uct", "uctau", "uctct", "uptw", "uptwru", "ucts")
AT_HAND = [name for name in LIKE_PUBLISHED if (PUBLISHED / f"templates/{name}.jinja").exists()]


@pytest.mark.skipif(not AT_HAND, reason=f"compares our templates with those in {PUBLISHED}")
def test_ours_have_the_traits_and_the_layout_of_the_published_ones(chat_format):
    def text(chat, conversation):
        rendered = chat.tokenizer.decode(chat.prompt(conversation).tokens)
        return re.sub(r"(?<=system\n).*(set to \w+)[^\n<]*", r"\1", rendered)  # in other words

    for name in AT_HAND:
        ours, theirs = chat_format(name), chat_format(f"published-{name}")
        assert ours.traits == theirs.traits, name
        for order, thinking in itertools.product(ORDERS, (None, True, False)):
            conversation = Conversation(tuple(map(MESSAGES.get, order)), thinking=thinking)
            assert text(ours, conversation) == text(theirs, conversation), (name, order, thinking)
