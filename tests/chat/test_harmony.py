"""gpt-oss's replies: runs of messages, each on a channel."""

import random

import pytest

from mag.chat import Conversation, Message, Tool, ToolCall
from mag.chat.conversation import TextGrammar
from mag.engine.status.preview import OutputPreview
from tests.chat.test_constraint import ASK, NOTHING, SCHEMA, SMALL, start
from tests.support.chat import READ, allows, collect, spell

NEXT = "<|end|><|start|>assistant"
THINK, NOTE, SAY = (f"<|channel|>{name}<|message|>" for name in ("analysis", "commentary", "final"))
ARGUMENTS = '<|message|>{"path": "a<|end|>b"}'
CALLS = (
    f"<|channel|>commentary to=functions.read <|constrain|>json{ARGUMENTS}",
    f"<|channel|>analysis to=functions.read{ARGUMENTS}",
    f" to=functions.read<|channel|>commentary json{ARGUMENTS}",
)
CALLED = [("read", {"path": "a<|end|>b"})]


@pytest.fixture
def harmony(chat_format):
    return chat_format("gpt-oss")


def parsed(chat, text, *, whole=True, stops=(), **options):
    """The same whether the text comes at once or a character at a time."""
    conversation, results = Conversation(ASK, **options), []
    for pieces in ([text], text):
        parser = chat.parser(conversation, chat.prompt(conversation), stops)
        deltas = [delta for piece in pieces for delta in parser.feed(piece)]
        results.append(collect(deltas + parser.finish(whole=whole)))
    assert results[0] == results[1]
    return results[0]


def follows(chat, text, **options):
    try:
        list(spell(chat.tokenizer, text, start(chat, **options)[0]))
    except ValueError:
        return False
    return True


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"{THINK}Hm.{NEXT}{SAY} Yes.\n", ("Hm.", " Yes.\n", [])),
        (f"{THINK}A.{NEXT}{THINK}B.{NEXT}{NOTE}C. {NEXT}{SAY}D.", ("A.\n\nB.", "C.\n\nD.", [])),
        (f"<|channel|>commentary to=assistant{THINK}Hm.{NEXT}{SAY}Yes.", ("Hm.", "Yes.", [])),
        ("<|channel|>final <|constrain|>json<|message|>{}<|end|>", ("", "{}", [])),
        ("No header at all.", ("", "No header at all.", [])),
        *((f"{THINK}Hm.{NEXT}{NOTE}So.{NEXT}{call}", ("Hm.", "So.", CALLED)) for call in CALLS),
        *((call, ("", "", CALLED)) for call in CALLS),
    ],
)
def test_a_reply_is_split_by_its_channels(harmony, text, expected):
    assert parsed(harmony, text, tools=(READ,)) == expected


def test_a_limit_inside_a_reply_shows_no_markup_and_finishes_no_call(harmony):
    text = f"{THINK}Hm.{NEXT}{NOTE}So.{NEXT}{CALLS[0]}"
    tokens = harmony.tokenizer.encode(text, special=True)
    for count in range(len(tokens)):
        cut = harmony.tokenizer.decode(tokens[:count])
        reasoning, said, calls = parsed(harmony, cut, whole=False, tools=(READ,))
        assert "Hm.".startswith(reasoning) and "So.".startswith(said)
        assert all(isinstance(arguments, str) for _, arguments in calls)


def test_stop_strings_act_on_text_alone(harmony):
    text = f"{THINK}a STOP b{NEXT}{SAY}c STOP d"
    assert parsed(harmony, text, stops=("STOP",)) == ("a STOP b", "c ", [])


def test_a_reply_goes_on_from_its_start_on_the_final_channel(harmony):
    prompt = harmony.prompt(Conversation(ASK, reply_start="It is"))
    assert harmony.tokenizer.decode(prompt.tokens).endswith(f"<|start|>assistant{SAY}It is")
    assert parsed(harmony, " so.", reply_start="It is") == ("", " so.", [])


@pytest.mark.parametrize("call", CALLS)
def test_each_way_to_write_a_call_is_held_to_its_tool(harmony, call):
    call, tools = call.replace("<|end|>", ""), (READ, Tool("read_all"))
    assert follows(harmony, f"{THINK}Hm.{NEXT}{call}", tools=tools)
    assert not follows(harmony, call.replace("read", "write"), tools=tools)
    assert not follows(harmony, call.replace("path", "line"), tools=tools)
    assert not follows(harmony, call, tools=tools, tool_choice="none")
    assert not follows(harmony, f"{SAY}No.", tools=tools, tool_choice="required")


def test_a_choice_of_none_keeps_the_tools_in_the_prompt(harmony):
    usual, barred = (Conversation(ASK, (READ,), choice) for choice in ("auto", "none"))
    assert harmony.prompt(usual).tokens == harmony.prompt(barred).tokens


def ramble(chat, seed, **options):
    """Draws any token that is allowed, markup above all. Drafts along it get the same masks."""
    (constraint, _), tokenizer, rng = start(chat, **options), chat.tokenizer, random.Random(seed)
    tokens, masks, special = [], [], set(tokenizer.special.values())
    own = {tokenizer.special[text] for text in ("<|end|>", "<|return|>", "<|channel|>")}
    while not (tokens and tokens[-1] in tokenizer.stop_ids):
        masks.append(constraint.mask())
        allowed = [t for t in range(tokenizer.vocab_size) if allows(masks[-1], t)]
        markup = [t for t in allowed if t in own]
        plain = [t for t in allowed if t not in special]
        tokens.append(rng.choice(markup if markup and rng.random() < 0.3 else plain or allowed))
        constraint.accept(tokens[-1])
    again, _ = start(chat, **options)
    for at, token in enumerate(tokens):
        ahead = again.masks_along(tokens[at : at + 6])
        assert all((a == b).all() for a, b in zip(ahead, masks[at:], strict=False))
        again.accept(token)
    return parsed(chat, tokenizer.decode(tokens[:-1]), **options)


@pytest.mark.parametrize("seed", range(4))
def test_whatever_is_drawn_keeps_each_promise(harmony, seed):
    _, text, calls = ramble(harmony, seed, tools=(SMALL, NOTHING), tool_choice="required")
    assert not text and [name for name, _ in calls] in (["set"], ["stop"])
    _, text, _ = ramble(harmony, seed, schema=SCHEMA)
    assert "".join(text.split()) in ('{"ok":true}', '{"ok":false}')
    _, text, _ = ramble(harmony, seed, grammar=TextGrammar("regex", "a{3}"), thinking_budget=3)
    assert text == "aaa"
    assert ramble(harmony, seed, thinking=False)[0] == ""


def test_a_spent_budget_ends_the_reasoning_for_good(harmony):
    assert follows(harmony, f"{THINK}##{NEXT}{SAY}Yes.", thinking_budget=2)
    assert not follows(harmony, f"{THINK}###{NEXT}{SAY}Yes.", thinking_budget=2)
    assert not follows(harmony, f"{THINK}##{NEXT}{THINK}#{NEXT}{SAY}Yes.", thinking_budget=2)


def test_several_calls_with_text_and_reasoning_all_come_back(harmony):
    calls = tuple(ToolCall(name, name, "{}") for name in ("one", "two"))
    results = (Message("tool", f"of {call.id}", call_id=call.id) for call in reversed(calls))
    history = *ASK, Message("assistant", "So.", "Hm.", calls), *results
    text = harmony.tokenizer.decode(harmony.prompt(Conversation(history)).tokens)
    parts = "Hm.\n\nSo.", "to=functions.one", "of one", "to=functions.two", "of two"
    assert sorted(parts, key=text.index) == list(parts)


def test_a_default_that_is_no_text_is_shown(harmony):
    tool = Tool("f", parameters={"properties": {"n": {"enum": [1, 2], "default": 2}}})
    prompt = harmony.prompt(Conversation(ASK, (tool,), effort="xhigh"))
    text = harmony.tokenizer.decode(prompt.tokens)
    assert "n is usually 2" in text and "Reasoning: high" in text


def test_the_workbench_labels_each_message(harmony):
    conversation = Conversation(ASK, (READ,))
    preview = OutputPreview(harmony.markers(conversation, harmony.prompt(conversation)))
    preview.add(f"{THINK}Hm.{NEXT}{NOTE}So.{NEXT}{CALLS[0]}")
    text, spans = preview.read()
    labelled = [(span.kind, text[span.start : span.end]) for span in spans]
    assert labelled == [("think", "Hm."), ("say", "So."), ("tool", CALLS[0])]
