"""Each kind of tool is shown to the model and answered in its own form, left out, or refused."""

import json

import pytest

from mag.chat.conversation import TextGrammar
from mag.server.api.chat_completions import ChatCompletions
from mag.server.api.messages import Messages
from mag.server.api.responses import Responses
from mag.server.errors import ApiError
from tests.server.test_chat_completions import complete, either_way
from tests.server.test_responses import respond
from tests.support.chat import READ, xml_call
from tests.support.serving import HELLO, anthropic_tool, function

DIGITS = {"syntax": "regex", "definition": "[0-9]+"}
CUSTOM = {"name": "dial", "format": {"type": "grammar", "grammar": DIGITS}}
SEARCH = {"type": "web_search_20250305", "name": "web_search"}


def conversation(dialect, **fields):
    return dialect({"input" if dialect is Responses else "messages": HELLO} | fields).ask.source


@either_way
def test_functions_are_answered_with_a_function_call(serve, streamed):
    written = xml_call("read", path="a")
    server = serve(f"\n</think>\n\n{written}")
    fields = {"functions": [function(READ)], "function_call": {"name": "read"}}
    choice = complete(server, streamed, **fields).choices[0]
    call = choice.message.function_call
    assert (call.name, json.loads(call.arguments)) == ("read", {"path": "a"})
    assert (choice.finish_reason, choice.message.tool_calls) == ("function_call", None)
    made = {"role": "assistant", "function_call": call.to_dict()}
    history = [*HELLO, made, {"role": "function", "name": "read", "content": "text"}]
    complete(server, False, **fields, messages=history)
    assert f"{written}<|im_end|>\n<|im_start|>tool\ntext" in server.engine.prompt_text()


@either_way
def test_a_custom_tool_in_chat_gets_raw_text(serve, streamed):
    written = xml_call("dial", input="007")
    server = serve(f"\n</think>\n\n{written}")
    tools = [{"type": "custom", "custom": CUSTOM}]
    choice = {"type": "custom", "custom": {"name": "dial"}}
    [call] = (
        complete(server, streamed, tools=tools, tool_choice=choice).choices[0].message.tool_calls
    )
    call = call.to_dict()
    assert call["custom"] == {"name": "dial", "input": "007"}
    answer = {"role": "tool", "tool_call_id": call["id"], "content": "rung"}
    history = [*HELLO, {"role": "assistant", "tool_calls": [call]}, answer]
    complete(server, False, tools=tools, messages=history)
    assert f"{written}<|im_end|>\n<|im_start|>tool\nrung" in server.engine.prompt_text()


def test_strictness_and_grammars_reach_the_conversation():
    strict = function(READ) | anthropic_tool(READ) | {"strict": True}
    for dialect in (ChatCompletions, Responses, Messages):
        assert conversation(dialect, tools=[strict]).tools[0].strict
        assert not conversation(dialect, tools=[strict | {"strict": False}]).tools[0].strict
    flat = {"type": "custom", "name": "dial", "format": {"type": "grammar", **DIGITS}}
    for dialect, tool in (
        (ChatCompletions, {"type": "custom", "custom": CUSTOM}),
        (Responses, flat),
    ):
        assert conversation(dialect, tools=[tool]).tools[0].grammar == TextGrammar(**DIGITS)


@pytest.mark.parametrize(
    ("kind", "name", "arguments"),
    [
        ("bash_20250124", "bash", {"command": "ls"}),
        ("text_editor_20250124", "str_replace_editor", {"command": "undo_edit", "path": "a"}),
        (
            "text_editor_20250728",
            "str_replace_based_edit_tool",
            {"command": "insert", "path": "a", "insert_line": 0, "insert_text": "7"},
        ),
        ("memory_20250818", "memory", {"command": "view", "path": "/", "view_range": [1, -1]}),
    ],
)
def test_a_tool_that_anthropic_defines_can_be_called(serve, kind, name, arguments):
    server, tools = serve(xml_call(name, **arguments)), [{"type": kind, "name": name}]
    message = server.anthropic.messages.create(
        model="m", messages=HELLO, max_tokens=999, tools=tools
    )
    assert [(block.name, block.input) for block in message.content] == [(name, arguments)]


PATCH = {"type": "create_file", "path": "a", "diff": "+b"}
FINDER = {"type": "tool_search", "execution": "client", "parameters": READ.parameters}


@either_way
@pytest.mark.parametrize(
    ("tool", "key", "arguments", "output"),
    [
        ({"type": "shell"}, "action", {"commands": ["ls"]}, {"output": [{"stdout": "found"}]}),
        ({"type": "local_shell"}, "action", {"command": ["ls"]}, {"output": "found"}),
        ({"type": "apply_patch"}, "operation", PATCH, {"status": "failed", "output": "found"}),
        (FINDER, "arguments", {"path": "a"}, {"tools": [{"type": "function", "name": "found"}]}),
    ],
)
def test_a_tool_that_openai_defines_can_be_called(serve, streamed, tool, key, arguments, output):
    kind = tool["type"]
    written = xml_call(kind, **arguments)
    server = serve(f"\n</think>\n\n{written}")
    [item] = respond(server, streamed, tools=[tool], tool_choice={"type": kind}).output
    item = item.to_dict()
    assert item["type"] == f"{kind}_call" and arguments.items() <= item[key].items()
    answer = "tool_search_output" if tool is FINDER else f"{kind}_call_output"
    history = [*HELLO, item, {"type": answer, "call_id": item["call_id"], **output}]
    respond(server, False, tools=[tool], input=history)
    _, call, result = server.engine.prompt_text().partition(
        f"{written}<|im_end|>\n<|im_start|>tool"
    )
    assert call and "found" in result and output.get("status", "") in result


@pytest.mark.parametrize(
    ("dialect", "tool", "choice"),
    [
        (Messages, SEARCH, {"type": "tool", "name": "web_search"}),
        (Responses, {"type": "web_search"}, {"type": "web_search"}),
        (
            Responses,
            {"type": "web_search"},
            {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "web_search"}]},
        ),
        (ChatCompletions, {"type": "web_search"}, {"type": "web_search"}),
    ],
)
def test_a_hosted_tool_is_left_out_unless_it_is_chosen(dialect, tool, choice):
    assert conversation(dialect, tools=[tool]).tools == ()
    with pytest.raises(ApiError, match=r"tool_choice: web_search .* mag runs no tools"):
        conversation(dialect, tools=[tool], tool_choice=choice)


@pytest.mark.parametrize(
    ("dialect", "tool"),
    [
        (Messages, {"type": "computer_20250124", "name": "computer"}),
        (Messages, {"type": "bash_20990101", "name": "bash"}),
        (Responses, {"type": "file_search", "vector_store_ids": ["v"]}),
        (Responses, {"type": "mcp", "server_label": "s"}),
        (ChatCompletions, {"function": {"name": "f", "parameters": '{"type": "object"}'}}),
    ],
)
def test_a_tool_that_cannot_be_shown_or_done_without_is_refused(dialect, tool):
    with pytest.raises(ApiError, match=r"^tools: "):
        conversation(dialect, tools=[tool])
