import json
import random

import pytest

from mag.chat import Conversation, Message, Tool
from mag.chat.grammar.values import MAX_OPTIONAL
from mag.engine import InvalidRequestError
from tests.support.chat import EDIT, READ, allows, collect, spell, xml_call

ASK = (Message("user", "Go."),)
SMALL = Tool(
    "set",
    parameters={
        "properties": {
            "name": {"type": "string", "minLength": 1, "maxLength": 3, "pattern": "^[a-z/]+$"},
            "mode": {"enum": ["add", "cut"]},
            "size": {"type": "integer", "minimum": 1, "maximum": 9},
            "flags": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2},
        },
        "required": ["size", "name"],
    },
)
NOTHING = Tool("stop", parameters={"type": "object", "properties": {}})
SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}},
    "required": ["ok"],
    "additionalProperties": False,
}
each_syntax = pytest.mark.parametrize("name", ["xml", "plain", "listing", "gemma4", "lfm2.5"])
either_markers = pytest.mark.parametrize("markers", [True, False])


def start(chat, **options):
    conversation = Conversation(ASK, **options)
    prompt = chat.prompt(conversation)
    return chat.constraint(conversation, prompt), chat.parser(conversation, prompt)


def ramble(chat, seed, opening="", limit=600, **options):
    """What a model says that begins with `opening` and then draws any token that is allowed."""
    constraint, parser = start(chat, **options)
    tokenizer, rng = chat.tokenizer, random.Random(seed)
    tokens = tokenizer.encode(opening, special=True)
    for token in tokens:
        constraint.accept(token)
    ordinary = [t for t in range(tokenizer.vocab_size) if t not in tokenizer.special.values()]
    while len(tokens) < limit:
        mask = constraint.mask()
        allowed = [t for t in range(tokenizer.vocab_size) if allows(mask, t)]
        token = rng.choice(ordinary if mask is None else allowed)
        if token in tokenizer.stop_ids:
            return collect(parser.finish(tokenizer.decode(tokens), whole=True))
        constraint.accept(token)
        tokens.append(token)
    raise AssertionError(f"it never ends: {tokenizer.decode(tokens)!r}")


def same(a, b):
    return (a is None) == (b is None) and (a is None or a.tolist() == b.tolist())


@each_syntax
@either_markers
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_looking_along_a_draft_gives_the_same_masks_and_changes_nothing(
    chat_format, name, markers, choice
):
    chat, rng = chat_format(name, markers), random.Random(1)
    tokenizer, options = chat.tokenizer, {"tools": (SMALL,), "tool_choice": choice}
    plain, looking = (start(chat, thinking_budget=3, **options)[0] for _ in range(2))
    opening = tokenizer.encode("Oh well." + chat.traits.syntax.openers[0], special=True)
    tokens, masks, forced = [], [], 0
    while len(tokens) < 80 and not tokenizer.stop_ids & {*tokens}:
        masks.append(plain.mask())
        allowed = [t for t in range(tokenizer.vocab_size) if allows(masks[-1], t)]
        tokens.append(opening.pop(0) if opening and opening[0] in allowed else rng.choice(allowed))
        plain.accept(tokens[-1])
    for at, token in enumerate(tokens):
        draft = tokens[at : at + 5]
        along = looking.masks_along(draft)
        assert len(along) >= len(draft) and all(map(same, along, masks[at:]))
        looking.masks_along([rng.randrange(tokenizer.vocab_size) for _ in range(3)])
        ahead = tokenizer.decode(looking.forced())
        assert all(a == b for a, b in zip(ahead, tokenizer.decode(tokens[at:]), strict=False))
        forced += len(ahead)
        looking.accept(token)
    assert forced


def fits_small(arguments):
    return (
        {"size", "name"} <= arguments.keys() <= SMALL.parameters["properties"].keys()
        and arguments["size"] in range(1, 10)
        and 1 <= len(arguments["name"]) <= 3
        and set(arguments["name"]) <= set("abcdefghijklmnopqrstuvwxyz/")
        and arguments.get("mode", "add") in ("add", "cut")
        and len(flags := arguments.get("flags", [])) <= 2
        and all(isinstance(flag, bool) for flag in flags)
    )


@each_syntax
@either_markers
def test_a_required_call_is_made_and_fits_its_schema(chat_format, name, markers):
    chat = chat_format(name, markers)
    for seed in range(6):
        options = {"tools": (SMALL, NOTHING), "tool_choice": "required", "thinking": False}
        _, text, calls = ramble(chat, seed, limit=2000, **options)
        assert calls and not text.strip()
        assert all(fits_small(a) if tool == "set" else a == {} for tool, a in calls)


@each_syntax
@either_markers
def test_once_a_call_has_begun_it_fits_an_allowed_tool(chat_format, name, markers):
    chat = chat_format(name, markers)
    options = {"tools": (READ, SMALL), "allowed_tools": ("set",), "parallel_calls": False}
    for seed in range(4):
        opening = f"Now. {chat.traits.syntax.opener}"
        _, text, [(tool, arguments)] = ramble(chat, seed, opening, thinking=False, **options)
        assert (text, tool) == ("Now.", "set") and fits_small(arguments)


def test_prose_and_reasoning_cost_no_mask(chat_format):
    chat = chat_format("xml")
    constraint, _ = start(chat, tools=(READ,))
    reply = "It wants <tool_call> first.\n</think>\n\nDone."
    for token in chat.tokenizer.encode(reply, special=True):
        assert constraint.mask() is None
        constraint.accept(token)
    assert start(chat)[0] is None


@pytest.mark.parametrize(
    ("name", "written"),
    [
        (
            "xml",
            xml_call("edit", spans=[{"at": 1}], text="a </parameter> b\n\n<think>", all="True"),
        ),
        (
            "plain",
            '<tool_call>\n{"name": "edit", "arguments": {"all": true, "text": ""}}\n</tool_call>',
        ),
        (
            "gemma4",
            '<|tool_call>call:edit{extra:{a:[1]},spans:[{at:1}],text:<|"|><|"|>}<tool_call|>',
        ),
        ("lfm2.5", '<|tool_call_start|>[edit(all=True, text="it\'s")]<|tool_call_end|>'),
    ],
)
def test_arguments_may_come_in_any_order(chat_format, name, written):
    chat = chat_format(name)
    constraint, _ = start(chat, tools=(READ, EDIT), thinking=False)
    tokens = list(spell(chat.tokenizer, written * 2, constraint))
    assert chat.tokenizer.decode(tokens[:-1]) == written * 2


@pytest.mark.parametrize(
    "written",
    [
        xml_call("other"),
        xml_call("read"),
        xml_call("edit", text="", count=-1),
        xml_call("read", x=1),
    ],
)
def test_a_call_that_does_not_fit_cannot_be_written(chat_format, written):
    chat = chat_format("xml")
    with pytest.raises(ValueError, match="forbids"):
        list(spell(chat.tokenizer, written, start(chat, tools=(READ, EDIT), thinking=False)[0]))


def test_with_choice_none_no_call_can_begin(chat_format):
    chat = chat_format("xml")
    mask = start(chat, tools=(READ,), tool_choice="none", thinking=False)[0].mask()
    assert not allows(mask, chat.tokenizer.special["<tool_call>"]) and allows(mask, 40)


@pytest.mark.parametrize(("name", "opening"), [("xml", ""), ("qwen3", "<think>"), ("plain", "")])
@either_markers
def test_json_follows_a_budgeted_thought(chat_format, name, opening, markers):
    chat = chat_format(name, markers)
    opening = opening if markers else ""
    reasoning, text, _ = ramble(chat, 1, opening, schema=SCHEMA, thinking_budget=5)
    assert json.loads(text) in ({"ok": True}, {"ok": False})
    assert bool(reasoning) == (name == "xml" or bool(opening))


def test_the_budget_counts_tokens(chat_format):
    chat = chat_format("xml")
    constraint, _ = start(chat, thinking_budget=3)
    for _ in range(3):
        assert constraint.mask() is None
        constraint.accept(70)
    assert len(list(spell(chat.tokenizer, "\n</think>Hi", constraint))) == 5


def test_thinking_is_closed_at_once_where_the_template_has_no_switch(chat_format):
    chat = chat_format("lfm2.5")
    with pytest.raises(ValueError, match="forbids"):
        list(spell(chat.tokenizer, "<think>Hmm.</think>", start(chat, thinking=False)[0]))


@each_syntax
def test_a_tool_with_an_odd_schema_can_still_be_called(chat_format, name):
    odd = {"a": {"type": "string", "pattern": "(?=x)("}, "b": {"$ref": "#/gone"}, "c": {"type": 3}}
    tools = (Tool("odd", parameters={"properties": odd, "required": ["z"]}), SMALL)
    options = {"tool_choice": "required", "thinking": False, "parallel_calls": False}
    constraint, _ = start(chat_format(name), tools=tools, **options)
    assert constraint.mask().any()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"schema": {"type": "thing"}}, "schema cannot be enforced"),
        ({"tool_choice": "required"}, "no tools"),
        ({"tools": (READ,), "allowed_tools": ("write",)}, "'write'"),
    ],
)
def test_what_cannot_be_enforced_is_refused(chat_format, options, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        start(chat_format("xml"), **options)


def test_a_reference_to_another_parameter_is_enforced(chat_format):
    chat, digit = chat_format("xml"), {"type": "integer", "maximum": 9}
    tool = Tool(
        "f",
        parameters={
            "properties": {"a": digit, "b": {"type": "array", "items": {"$ref": "#/properties/a"}}}
        },
    )
    options = {"tools": (tool,), "thinking": False}
    assert list(spell(chat.tokenizer, xml_call("f", b=[9]), start(chat, **options)[0]))
    with pytest.raises(ValueError, match="forbids"):
        list(spell(chat.tokenizer, xml_call("f", b=[10]), start(chat, **options)[0]))


def test_json_cannot_be_padded_without_end(chat_format):
    chat = chat_format("plain")
    with pytest.raises(ValueError, match="forbids"):
        list(spell(chat.tokenizer, "{" + " " * 200 + '"ok": true}', start(chat, schema=SCHEMA)[0]))


def test_a_schema_that_would_take_long_to_compile_is_refused_or_loosened(chat_format, caplog):
    chat, names = chat_format("plain"), [f"p{i}" for i in range(MAX_OPTIONAL + 1)]
    wide = {"properties": {name: {} for name in names}}
    with pytest.raises(InvalidRequestError, match="over 5,000 optional properties"):
        start(chat, schema={"items": wide})
    start(chat, schema=wide | {"required": names})

    ring = {f"d{i}": {"items": {"$ref": f"#/$defs/d{(i + 1) % 300}"}} for i in range(300)}
    alike = {name: {"$ref": "#/$defs/d0", "description": name} for name in ring}
    start(chat, tools=(Tool("f", parameters={"properties": alike, "$defs": ring}),))
    assert not caplog.text
    apart = {name: {"$ref": f"#/$defs/{name}"} for name in ring}
    start(chat, tools=(Tool("f", parameters={"properties": apart, "$defs": ring}),))
    assert not caplog.text
    start(chat, tools=(Tool("f", parameters={"properties": {"a": wide}}),))
    assert "enforced only in part: an object has over 5,000" in caplog.text
