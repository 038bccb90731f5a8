"""A model that writes Harmony, through the official clients' streams."""

import json
from pathlib import Path

import pytest

from tests.support.chat import READ
from tests.support.scripted import ScriptedEngine
from tests.support.serving import HELLO, anthropic_tool, function
from tests.support.templates import LIKE_PUBLISHED

REPLY = "<|end|><|start|>assistant".join(
    (
        "<|channel|>commentary<|message|>Reading.",
        "<|channel|>analysis<|message|>Plan.",
        '<|channel|>commentary to=functions.read <|constrain|>json<|message|>{"path": "a"}',
    )
)


@pytest.fixture
def server(serve):
    return serve(engine=ScriptedEngine(REPLY, template=LIKE_PUBLISHED["gpt-oss"], context=1 << 18))


def test_chat_completions(server):
    tools = [{"type": "function", "function": function(READ)}]
    with server.openai.chat.completions.stream(model="m", messages=HELLO, tools=tools) as stream:
        (choice,) = stream.get_final_completion().choices
    (call,) = choice.message.tool_calls
    assert (choice.message.reasoning_content, choice.message.content) == ("Plan.", "Reading.")
    assert (choice.finish_reason, call.function.arguments) == ("tool_calls", '{"path": "a"}')


def test_messages(server):
    asked = {"model": "m", "max_tokens": 500, "tools": [anthropic_tool(READ)]}
    asked["thinking"] = {"type": "enabled", "budget_tokens": 100}
    with server.anthropic.messages.stream(messages=HELLO, **asked) as stream:
        said, thought, call = stream.get_final_message().content
    assert (said.text, thought.thinking, call.input) == ("Reading.", "Plan.", {"path": "a"})


def test_responses(server):
    tools = [{"type": "function", **function(READ)}]
    with server.openai.responses.stream(model="m", input="Hello.", tools=tools) as stream:
        response = stream.get_final_response()
    assert [item.type for item in response.output] == ["message", "reasoning", "function_call"]
    assert response.output_text == "Reading."


def test_real_agents_requests_are_served(server):
    server.engine.script = "<|channel|>final<|message|>Hi."
    for file in Path(__file__).parent.glob("requests/*.json"):
        shape = json.loads(file.read_text())
        body = shape["turns"][-1] | {"tools": shape["tools"], "stream": False}
        body.pop("stream_options", None)
        response = server.http.post(shape["path"], json=body)
        assert response.status_code == 200 and "Hi." in response.text, (file.stem, response.text)
