"""Any schema, history or reply, with every template and every syntax of calls."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mag.chat import Conversation, Message, Tool, ToolCall
from mag.chat.calls import GEMMA, GLM, HARMONY, JSON, JSON_LIST, MINIMAX, MISTRAL, PYTHON, XML
from mag.chat.events import Arguments, CallEnd, CallStart, Reasoning, Text
from mag.chat.harmony.parser import HarmonyParser
from mag.chat.parser import ReplyParser
from mag.chat.templates.history import arguments_of
from mag.chat.templates.sandbox import TemplateError
from mag.chat.templates.traits import Thinking
from mag.server.body import parse_object
from mag.server.errors import ApiError
from tests.support.chat import EDIT, READ, glm_call, minimax_calls, xml_call
from tests.support.mutation import (
    NUMBERS,
    ODD,
    RANDOMS,
    SCHEMAS,
    TEXTS,
    mutated,
    seeded,
    strict_json,
)

pytestmark = pytest.mark.filterwarnings("ignore:::<unknown>")  # as `calls/syntax.py` asks

HOLES = {"text": "a", "extra": "@", "count": "@", "other": "@"}
FRAMES = {  # a call with a hole for a value
    HARMONY: "<|channel|>analysis<|message|>@<|end|><|start|>assistant"
    "<|channel|>commentary to=functions.edit <|constrain|>json<|message|>"
    '{"text": "a@", "count": @}',
    GLM: glm_call("edit", HOLES),
    MISTRAL: '[TOOL_CALLS]edit[ARGS]{"text": "a@", "count": @}[TOOL_CALLS]read[ARGS]@',
    MINIMAX: minimax_calls(("edit", HOLES)),
    XML: xml_call("edit", **HOLES),
    JSON: '<tool_call>\n{"name": "edit", "arguments": {"text": "a@", "count": @}}\n</tool_call>',
    JSON_LIST: '<tool_call>[{"arguments": @, "name": "edit"}, {"name": "read", "arguments": @}]',
    GEMMA: '<|tool_call>call:edit{text:<|"|>@<|"|>,count:@,spans:[{at:@}]}<tool_call|>',
    PYTHON: "<|tool_call_start|>[edit(text='@', count=@), read(path=\"@\")]<|tool_call_end|>",
}
VALUES = (
    *map(json.dumps, NUMBERS),
    *(text for text in TEXTS if "\ud800" not in text and "\udfff" not in text),
    *("1e999", "9" * 5000, "9" * 400 + "+1j", "{1, 2}", "b'a'", "(1,)", "{(): 1}", "-" * 500 + "1"),
    *('"a"', '"\\q"', '"\\ud800"', "'\\d'", '"\n"', "{a b}", '{"a": 1,}', "[}", "None", "true"),
    *('{"a": [1]}', '"{\\"a\\": 1}"', '"{"', "[" * 70 + "]" * 70, "[" * 2000 + "]" * 2000),
)
NOISE = "a \n\t\0\x85\u2028é🙂²<>|/\\\"'{}[](),:="
HARMONY_MARKS = (
    *("<|end|>", "<|start|>assistant", "<|channel|>", "<|message|>", " to=functions.read"),
    *("<|channel|>final<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>a "),
)


def merged(deltas):
    result = []
    for delta in deltas:
        if result and hasattr(delta, "text") and type(delta) is type(result[-1]):
            delta = type(delta)(result.pop().text + delta.text)
        result.append(delta)
    return result


def finished_calls(deltas):
    """Checks that events come in order, and that each finished call has a JSON object."""
    calls, deltas = [], merged(deltas)
    for before, delta in zip([None, *deltas], deltas, strict=False):
        if isinstance(delta, Arguments):
            assert isinstance(before, CallStart)
        elif isinstance(delta, CallEnd):
            assert isinstance(before, Arguments)
            calls.append(strict_json(before.text))
            assert isinstance(calls[-1], dict)
    return calls


def parse(syntax, chunks, *, opened=False, whole=True, stops=()):
    tools, thinking = (READ, EDIT), Thinking("<think>", "</think>")
    if syntax is HARMONY:
        parser = HarmonyParser(tools, "analysis" * opened, stops)
    else:
        parser = ReplyParser(syntax, tools, thinking, opened=opened, stops=stops)
    return [delta for chunk in chunks for delta in parser.feed(chunk)] + parser.finish(whole=whole)


@pytest.mark.parametrize("syntax", FRAMES, ids=lambda syntax: type(syntax).__name__)
@seeded(60)
@given(random=RANDOMS)
def test_any_reply_in_any_chunks_gives_the_same_events_and_valid_arguments(syntax, random):
    noise = "".join(random.choices(NOISE, k=random.randint(0, 8)))
    marks = HARMONY_MARKS if syntax is HARMONY else ("<think>", "</think>", syntax.opener)

    def piece():
        call = FRAMES[syntax].replace("@", random.choice([*VALUES, noise]))
        start, end = sorted(random.choices(range(len(call)), k=2))
        broken = [call[:start], call[start:], call[:start] + noise + call[end:]]
        return random.choice([call, call, call, *broken, *random.choices(marks, k=3), "\n", noise])

    reply = "".join(piece() for _ in range(random.randint(1, 6)))
    cuts = sorted(random.choices(range(len(reply) + 1), k=random.choice([1, 10, 300])))
    chunks = [reply[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
    options = {"opened": random.random() < 0.5, "whole": random.random() < 0.8}
    options["stops"] = random.choice([(), (), ("a ", "\n\n", "<")])
    deltas = parse(syntax, chunks, **options)
    assert merged(deltas) == merged(parse(syntax, [reply], **options))
    finished_calls(deltas)


@seeded(12)
@given(data=st.data())
def test_any_schema_and_history_give_a_prompt_and_a_grammar_that_can_be_followed(chat, data):
    random, tokens = data.draw(st.randoms(use_true_random=True)), []
    odd, name, text, arguments = map(random.choice, (SCHEMAS, TEXTS, TEXTS, VALUES))
    valid = random.choice([odd, EDIT.parameters, {"properties": {"a": odd}, "required": ["a"]}])
    schema = random.choice([valid, data.draw(mutated(valid, (*ODD, *SCHEMAS)))])
    try:
        schema = parse_object(json.dumps(schema).encode())
    except ApiError:  # the server's first check refuses it
        return
    call = ToolCall(text, name, random.choice([arguments, f'{{"a": {arguments}}}']))
    history = (Message("user", text), Message("assistant", text, text, (call,)), Message("tool"))
    chat.prompt(Conversation(history))
    conversation = Conversation(
        history[:1], (Tool("f", text, schema),), "required", parallel_calls=False, thinking=False
    )
    try:
        prompt = chat.prompt(conversation)
    except TemplateError:  # Gemma's reads schemas, and so may refuse a malformed one
        assert chat.traits.syntax is GEMMA
        return
    constraint, parser = chat.constraint(conversation, prompt), chat.parser(conversation, prompt)
    while len(tokens) < 100 and (mask := constraint.mask()) is not None:
        allowed = np.unpackbits(mask.view(np.uint8), bitorder="little").nonzero()[0]
        if (token := int(random.choice(allowed))) in chat.tokenizer.stop_ids:
            break
        constraint.accept(token)
        tokens.append(token)
    finished_calls(parser.finish(chat.tokenizer.decode(tokens), whole=len(tokens) < 100))


@pytest.mark.parametrize(
    ("syntax", "value", "arguments"),
    [
        (JSON, "NaN", None),
        (JSON, "{a b}", None),
        (JSON_LIST, "7", None),
        (JSON_LIST, '"{"', None),
        (JSON_LIST, '{"a": "\\d\x1b"}', {"a": "\\d\x1b"}),
        (XML, "9" * 400 + "+1j", dict.fromkeys(("extra", "count", "other"), "9" * 400 + "+1j")),
    ],
    ids=range(6),
)
def test_arguments_that_are_no_json_object_are_mended_or_never_finished(syntax, value, arguments):
    for opened in (False, True):
        calls = finished_calls(parse(syntax, [FRAMES[syntax].replace("@", value)], opened=opened))
        assert calls[0].items() >= arguments.items() if arguments else not calls


@pytest.mark.parametrize(("opened", "kind"), [(False, Text), (True, Reasoning)])
def test_a_loop_of_openers_is_text_and_is_not_read_once_for_each(monkeypatch, opened, kind):
    attempts, reply, read = [], '<tool_call>{"a":[' * 500, JSON.parse
    monkeypatch.setattr(JSON, "parse", lambda *given: attempts.append(1) or read(*given))
    assert merged(parse(JSON, reply, opened=opened)) == [kind(reply)]
    assert len(attempts) < 20


def test_numbers_that_json_lacks_come_back_from_a_history_as_text(chat):
    call = ToolCall("1", "edit", '{"a": NaN, "b": [1e999]}')
    assert arguments_of(call) == {"a": "NaN", "b": ["Infinity"]}
    history = (Message("user"), Message("assistant", calls=(call,)), Message("tool"))
    assert "NaN" in chat.tokenizer.decode(chat.prompt(Conversation(history)).tokens)
