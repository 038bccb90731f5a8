import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from mag.chat import Conversation, Message, ToolCall
from mag.chat.calls import GEMMA, GLM, GLM_LINES, JSON, JSON_LIST, MINIMAX, MISTRAL, PYTHON, XML
from mag.chat.events import Arguments
from mag.chat.parser import ReplyParser
from mag.chat.templates.traits import Thinking
from mag.engine.detokenizer import Detokenizer
from tests.support.chat import EDIT, READ, collect, glm_call, minimax_calls, xml_call

THINK = Thinking("<think>", "</think>")
TWO = [("read", {"path": "a", "line": 7}), ("read", {"path": "b"})]
WRITTEN = {
    GLM: "".join(glm_call(*call) for call in TWO),
    GLM_LINES: "\n".join(glm_call(*call, "\n") for call in TWO),
    MISTRAL: "".join(f"[TOOL_CALLS]{name}[ARGS]{json.dumps(given)}" for name, given in TWO),
    MINIMAX: minimax_calls(*TWO),
    XML: xml_call("read", path="a", line=7) + "\n" + xml_call("read", path="b"),
    JSON: '<tool_call>\n{"name": "read", "arguments": {"path": "a", "line": 7}}\n</tool_call>\n'
    '<tool_call>{"arguments": "{\\"path\\": \\"b\\"}", "name": "read"}</tool_call>',
    JSON_LIST: '<tool_call>[{"name": "read", "arguments": {"path": "a", "line": 7}}, '
    '{"name": "read", "arguments": {"path": "b"}}]',
    GEMMA: '<|tool_call>call:read{line:7,path:<|"|>a<|"|>}<tool_call|>'
    '<|tool_call>call:read{path:<|"|>b<|"|>}<tool_call|>',
    PYTHON: "<|tool_call_start|>[read(path='a', line=7), read(path=\"b\")]<|tool_call_end|>",
}
every_syntax = pytest.mark.parametrize("syntax", WRITTEN, ids=lambda s: type(s).__name__)
thorough = settings(max_examples=150, suppress_health_check=list(HealthCheck))


def parse(*chunks, syntax=XML, opened=False, whole=True, tools=(READ, EDIT)):
    parser = ReplyParser(syntax, tools, THINK, opened=opened)
    deltas = [delta for chunk in chunks for delta in parser.feed(chunk)]
    return deltas + parser.finish(whole=whole)


@every_syntax
def test_reasoning_text_and_parallel_calls(syntax):
    reply = f"<think>\nPlan.\n</think>\n\nReading.\n\n{WRITTEN[syntax]}\n"
    assert collect(parse(reply, syntax=syntax)) == ("Plan.", "Reading.", TWO)
    assert collect(parse(*reply, syntax=syntax)) == ("Plan.", "Reading.", TWO)


@every_syntax
@thorough
@given(data=st.data())
def test_however_a_reply_is_cut_the_result_is_the_same(syntax, data):
    written = WRITTEN[syntax]
    offsets = st.integers(0, len(written))
    pieces = st.one_of(
        st.sampled_from([written, syntax.opener, syntax.closer, "<think>", "</think>", "\n", " "]),
        st.builds(lambda a, b: written[a:b], offsets, offsets),
        st.builds(lambda end: written[:end], offsets),
        st.text("ab <>/\"'\\{}[](),\n", max_size=6),
    )
    reply = "".join(data.draw(st.lists(pieces, max_size=7)))
    cuts = sorted(data.draw(st.lists(st.integers(0, len(reply)), max_size=12)))
    options = {
        "syntax": syntax,
        "opened": data.draw(st.booleans()),
        "whole": data.draw(st.booleans()),
    }

    def merged(chunks):
        result = []
        for delta in parse(*chunks, **options):
            if result and hasattr(delta, "text") and type(delta) is type(result[-1]):
                delta = type(delta)(result.pop().text + delta.text)
            result.append(delta)
        return result

    chunks = [reply[a:b] for a, b in zip([0, *cuts], [*cuts, len(reply)], strict=True)]
    assert merged(chunks) == merged([reply]) == merged(reply)


@pytest.mark.parametrize(
    "name",
    ["xml", "qwen3", "qwen3.5", "nemotron3", "gemma4", "lfm2.5", "glm4.6", "glm4.7", "minimax-m2"],
)
@settings(thorough, max_examples=40)
@given(text=st.text("ab '\"\\\n\t<>&{}(),é🙂", max_size=20), count=st.integers(0, 99))
def test_what_a_template_writes_is_read_back(chat_format, name, text, count):
    chat = chat_format(name)
    arguments = {"text": text, "count": count, "all": True, "spans": [{"at": 1}], "extra": None}
    reply = Message("assistant", calls=(ToolCall("1", "edit", json.dumps(arguments)),))
    prompt = chat.prompt(Conversation((Message("user", "Go."), reply, Message("tool"))))
    rendered, syntax = chat.tokenizer.decode(prompt.tokens), chat.traits.syntax
    written = rendered[rendered.index(syntax.opener) : rendered.rindex(syntax.closer)]
    assert collect(parse(written + syntax.closer, syntax=syntax))[2] == [("edit", arguments)]


@every_syntax
@pytest.mark.parametrize("ending", ["", "\n</think>\n\n"])
def test_a_call_made_while_thinking_counts_if_the_turn_then_ends(syntax, ending):
    reply = f"I will read.\n{WRITTEN[syntax]}{ending}"
    assert collect(parse(*reply, syntax=syntax, opened=True)) == ("I will read.", "", TWO)


@pytest.mark.parametrize(
    "thought", ["the parser wants <tool_call> first", f"like {WRITTEN[XML]}", xml_call("other")]
)
def test_a_call_that_is_only_thought_about_stays_reasoning(thought):
    reply = f"{thought}\n</think>\n\nAn answer."
    assert collect(parse(*reply, opened=True)) == (thought, "An answer.", [])


def test_a_call_in_thinking_that_a_limit_ended_is_not_made():
    assert collect(parse(WRITTEN[XML], opened=True, whole=False)) == (WRITTEN[XML], "", [])


@pytest.mark.parametrize("text", ["  Use <tool_call> tags.\n", "a <think> b </think>", "x <tool_"])
def test_text_that_mentions_markup_is_kept_whole(text):
    assert collect(parse(*text)) == ("", text, [])


def test_without_tools_a_call_is_text():
    assert collect(parse(WRITTEN[XML], tools=())) == ("", WRITTEN[XML], [])


@pytest.mark.parametrize(
    ("tool", "key", "text", "value"),
    [
        ("read", "path", "007", "007"),
        ("read", "line", "7", 7),
        ("read", "line", "None", None),
        ("edit", "extra", '{"a":1}', {"a": 1}),
        ("edit", "count", "soon", "soon"),
        ("edit", "count", "NaN", "NaN"),
        ("edit", "all", "True", True),
        ("edit", "spans", "[{'at': 1}]", [{"at": 1}]),
        ("edit", "text", "\t\tretry()\n", "\t\tretry()\n"),
        ("edit", "text", "&amp; <div>", "&amp; <div>"),
        ("edit", "text", "a\n</parameter> b </tool_call> </think>", None),
    ],
)
def test_the_schema_decides_what_tagged_text_means(tool, key, text, value):
    value = text if key == "text" else value
    assert collect(parse(*xml_call(tool, **{key: text})))[2] == [(tool, {key: value})]


@every_syntax
def test_a_cut_off_call_is_never_finished_and_leaks_no_markup(syntax):
    written = WRITTEN[syntax]
    for end in range(len(syntax.opener) + 2, len(written)):
        _, text, calls = collect(parse(written[:end], syntax=syntax, whole=False))
        assert syntax.opener.startswith(text)
        finished = [call for call in calls if isinstance(call[1], dict)]
        assert finished == TWO[: len(finished)]


@every_syntax
def test_a_long_argument_is_sent_as_it_is_written(syntax):
    written = WRITTEN[syntax].replace("a\n", "@").replace('"a"', '"@').replace("'a'", "'@")
    head = written.replace(">a<", ">@").partition("@")[0]
    parser = ReplyParser(syntax, (READ,), None, opened=False)
    parser.feed(head)
    assert parser.feed("some words") == [Arguments("some words")]


@pytest.mark.parametrize("opener", JSON_LIST.openers)
def test_a_list_is_read_as_granite_really_writes_it(opener):
    reply = opener + '[{"arguments": {"path": "b"}, "name": "read"}}]'
    assert collect(parse(*reply, syntax=JSON_LIST)) == ("", "", TWO[1:])


def test_only_one_call_made_while_thinking_counts_where_one_is_allowed():
    parser = ReplyParser(XML, (READ,), THINK, opened=True, several=False)
    assert collect(parser.finish(WRITTEN[XML], whole=True))[2] == TWO[:1]


@every_syntax
@pytest.mark.parametrize(("stop", "text"), [("read", "So, I "), ("\n", "So, I read. r")])
def test_a_stop_string_ends_the_answer_at_once_and_nothing_else(syntax, stop, text):
    def parser():
        return ReplyParser(syntax, (READ,), THINK, opened=True, stops=[stop])

    head = f"I read\n</think>\n\n{WRITTEN[syntax]}\n{text}{stop}"
    stream, sent = Detokenizer([stop], parser().find_stop), ""
    for character in head + " more":
        sent += stream.push(character.encode())
        if stream.stopped_by:
            break
    assert (sent, stream.stopped_by) == (head, stop)
    assert collect(parser().finish(head + " more", whole=False)) == ("I read", text, TWO)


def test_the_start_of_a_stop_string_is_not_lost_before_a_call_or_the_end():
    parser = ReplyParser(XML, (READ,), None, opened=False, stops=["END"])
    assert collect(parser.finish(f"EN{WRITTEN[XML]}D E", whole=True)) == ("", "END E", TWO)
