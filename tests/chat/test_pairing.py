"""Whatever the template, a tool's result reaches the model in the place of its call."""

import json
import re

import pytest

from mag.chat import Conversation, Message, Tool, ToolCall
from mag.chat.calls import HARMONY
from mag.chat.format import common_length

TIDE, WIND = Tool("get_tide"), Tool("get_wind")
ASKED = Message("user", "The tides?")
NONE = "has no result"


def calling(*ids, ports=("Dover", "Hull"), tools=(TIDE, TIDE)):
    calls = zip(ids, tools, ports, strict=False)
    made = (ToolCall(id, tool.name, json.dumps({"port": port})) for id, tool, port in calls)
    return Message("assistant", calls=tuple(made))


def result(id, text):
    return Message("tool", text, call_id=id)


def rendered(chat, *messages):
    prompt = chat.prompt(Conversation((ASKED, *messages), (TIDE, WIND)))
    return chat.tokenizer.decode(prompt.tokens)


CASES = {
    "reversed": ([calling("a", "b"), result("b", "R2"), result("a", "R1")], "Dover Hull R1 R2"),
    "first missing": ([calling("a", "b"), result("b", "R2")], f"Dover Hull {NONE} R2"),
    "answered twice": (
        [calling("a", "b"), result("a", "R1"), result("b", "R2"), result("a", "R3")],
        "Dover Hull R1 R3 R2",
    ),
    "unknown id": (
        [calling("a", "b"), result("z", "R3"), result("b", "R2")],
        f"Dover Hull {NONE} R2 another call R3",
    ),
    "only an unknown id": (
        [calling("a", "b"), result("z", "R3")],
        f"Dover Hull {NONE} {NONE} another call R3",
    ),
    "shared id": ([calling("a", "a"), result("a", "R1"), result("a", "R2")], "Dover Hull R1 R2"),
    "no ids": ([calling("", ""), result("", "R1"), result("", "R2")], "Dover Hull R1 R2"),
    "one without id": (
        [calling("a", "b"), result("", "R2"), result("a", "R1")],
        "Dover Hull R1 R2",
    ),
    "made-up ids": ([calling("a", "b"), result("x", "R1"), result("y", "R2")], "Dover Hull R1 R2"),
    "by name": (
        [calling("", "", tools=(TIDE, WIND)), result("get_wind", "R2"), result("get_tide", "R1")],
        "Dover Hull R1 R2",
    ),
    "a message between": (
        [calling("a", "b"), result("b", "R2"), Message("user", "R3"), result("a", "R1")],
        "Dover Hull R1 R2 R3",
    ),
    "a call in each message": (
        [calling("a"), calling("b", ports=["Hull"]), result("b", "R2"), result("a", "R1")],
        "Dover R1 Hull R2",
    ),
    "an id used again": (
        [calling("a"), result("a", "R1"), calling("a", ports=["Hull"]), result("a", "R2")],
        "Dover R1 Hull R2",
    ),
    "late": (
        [calling("a"), Message("user", "On."), calling("b", ports=["Hull"]), result("a", "R1")],
        f"Dover Hull {NONE} Dover R1",
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_results_stand_in_the_order_of_their_calls(chat, case):
    messages, expected = CASES[case]
    found = re.findall(rf"Dover|Hull|R\d|{NONE}|another call", rendered(chat, *messages))
    if chat.traits.syntax is HARMONY and case != "late":  # each result follows its own call
        expected = re.sub(rf"Dover Hull (R1 R3|R1|{NONE})", r"Dover \1 Hull", expected)
    assert " ".join(found) == expected


@pytest.mark.parametrize("id", ["a", ""])
def test_a_template_that_looks_up_ids_names_the_right_function(chat_format, id):
    messages = (calling(id, id, tools=(TIDE, WIND)), result(id, "R1"), result(id, "R2"))
    text = rendered(chat_format("gemma4"), *messages)
    assert re.findall(r"response:(\w+).*?(R\d)", text) == [("get_tide", "R1"), ("get_wind", "R2")]


def test_a_late_result_keeps_the_prefix(chat_format):
    before = (ASKED, calling("a", "b"), result("b", "R2"))
    after = (*before, Message("assistant", "Waiting."), result("a", "R1"))
    first, second = (chat_format("plain").prompt(Conversation(m)).tokens for m in (before, after))
    assert common_length(first, second) == len(first)
