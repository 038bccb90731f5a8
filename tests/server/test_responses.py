import json

import openai
import pytest

from tests.support.chat import READ, xml_call
from tests.support.serving import events, function

TOOL = {"type": "function", **function(READ)}
GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": r"start: /\*(.|\n)+/"}
CODEX_TOOLS = [
    {"type": "web_search"},
    {"type": "namespace", "name": "files", "tools": [TOOL]},
    {"type": "custom", "name": "patch", "format": GRAMMAR},
]
either_way = pytest.mark.parametrize("streamed", [False, True])


def respond(server, streamed, **fields):
    fields = {"model": "any", "input": "Hello."} | fields
    if not streamed:
        return server.openai.responses.create(**fields)
    with server.openai.responses.stream(**fields) as stream:
        seen = list(stream)
        assert [event.sequence_number for event in seen] == list(range(len(seen)))
        done = [event.item.id for event in seen if event.type == "response.output_item.done"]
        response = stream.get_final_response()
    assert done == [item.id for item in response.output]
    return response


@either_way
def test_a_reply_is_given_and_comes_back_as_items(serve, streamed):
    calls = f"{xml_call('read', path='a')}\n{xml_call('read', path='b')}"
    server = serve(f"Plan.\n</think>\n\nReading.\n{calls}")
    first = respond(server, streamed, tools=[TOOL])
    thought, _, one, two = first.output
    assert (thought.content[0].text, first.output_text) == ("Plan.", "Reading.")
    assert json.loads(two.arguments) == {"path": "b"} and one.call_id != two.call_id
    assert first.status == "completed"

    results = [
        {"type": "function_call_output", "call_id": c.call_id, "output": "x"} for c in (one, two)
    ]
    items = [item.model_dump(exclude_none=True) for item in first.output]
    history = [{"role": "user", "content": "Hello."}, *items, *results]
    second = respond(server, streamed, tools=[TOOL], input=history)
    assert second.usage.input_tokens_details.cached_tokens == first.usage.total_tokens - 1


@either_way
def test_namespaces_and_custom_tools_are_mapped_both_ways(serve, streamed):
    written = xml_call("files__read", path="a") + "\n" + xml_call("patch", input='*** "a"\n+b')
    server = serve(f"\n</think>\n\n{written}")
    call, custom = respond(server, streamed, tools=CODEX_TOOLS).output
    assert (call.type, call.name, call.namespace) == ("function_call", "read", "files")
    assert (custom.type, custom.name, custom.input) == ("custom_tool_call", "patch", '*** "a"\n+b')
    assert (
        "start: /" in server.engine.prompt_text()
        and "web_search" not in server.engine.prompt_text()
    )

    result = {"type": "custom_tool_call_output", "call_id": custom.call_id, "output": "applied"}
    read = {"type": "function_call_output", "call_id": call.call_id, "output": "text"}
    history = [{"role": "user", "content": "Go."}, call.to_dict(), custom.to_dict(), result, read]
    respond(server, False, tools=CODEX_TOOLS, input=history)
    results = "<|im_end|>\n<|im_start|>tool\n".join([written, "text", "applied"])
    assert results in server.engine.prompt_text()


def test_instructions_and_leading_developer_messages_become_one_system_message(serve):
    server = serve()
    history = [{"role": role, "content": role[0]} for role in ("developer", "system", "user")]
    respond(server, False, instructions="i", input=history)
    assert server.engine.prompt_text().startswith("<|im_start|>system\ni\n\nd\n\ns<|im_end|>")


def test_a_cut_off_call_is_never_done(serve):
    server = serve("</think>" + xml_call("read", path="long " * 99))
    body = {"input": "Go.", "tools": [TOOL], "max_output_tokens": 60, "stream": True}
    seen = list(events(server.http.post("/v1/responses", json=body).iter_lines()))
    assert not [event for event in seen if event["type"].endswith(".done")]
    response = seen[-1]["response"]
    assert (seen[-1]["type"], response["output"][0]["status"]) == (
        "response.incomplete",
        "incomplete",
    )
    assert response["incomplete_details"] == {"reason": "max_output_tokens"}


def test_a_text_format_is_enforced(serve):
    form = {"format": {"type": "json_schema", "name": "n", "schema": {"type": "array"}}}
    assert respond(serve("</think>[1]"), False, text=form).output_text == "[1]"
    with pytest.raises(openai.InternalServerError, match="forbids"):
        respond(serve("</think>Hi."), False, text=form)
