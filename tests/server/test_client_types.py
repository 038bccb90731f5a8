"""Every reply and stream event passes the official clients' own types, with nothing coerced."""

import json
import re
from pathlib import Path

import anthropic.types
import openai.types
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.support.chat import READ, xml_call
from tests.support.serving import HELLO, ROUTES, anthropic_tool, events, function

CHAT, RESPONSES, MESSAGES, RAW = ROUTES
TYPES = {
    route: tuple(map(TypeAdapter, kinds))
    for route, kinds in {
        CHAT: (ChatCompletion, ChatCompletionChunk),
        RESPONSES: (Response, ResponseStreamEvent),
        MESSAGES: (anthropic.types.Message, anthropic.types.RawMessageStreamEvent),
        RAW: (openai.types.Completion, openai.types.Completion),
    }.items()
}
USAGE = {"stream_options": {"include_usage": True}}
CALL = xml_call("read", path="some long path " * 9)
RAW_CALL = xml_call("write", input="some long text " * 9)
CUSTOM = {"type": "custom", "name": "write"}
# Requests are as lax as mag allows, since Responses repeats parts of them.
CASES = {
    "chat": (CHAT, {"tools": [function(READ)], "top_logprobs": 1, **USAGE}, f"Hi.\n{CALL}\n{CALL}"),
    "functions": (CHAT, {"functions": [function(READ)]}, CALL),
    "chat custom": (CHAT, {"tools": [CUSTOM]}, RAW_CALL),
    "raw": (RAW, {"logprobs": 1, "max_tokens": -1, **USAGE}, "Some words. " * 9),
    "messages": (
        MESSAGES,
        {"tools": [anthropic_tool(READ)], "thinking": {"type": "adaptive"}, "max_tokens": 999},
        f"Hi.\n{CALL}",
    ),
    "responses": (
        RESPONSES,
        {
            **{"tools": [function(READ), CUSTOM, {"type": "new"}], "top_logprobs": 1},
            **{"instructions": [{"text": "Be brief."}], "metadata": {"a": 1}},
        },
        f"Hi.\n{CALL}\n{RAW_CALL}",
    ),
    "namespace": (
        RESPONSES,
        {
            "tools": [{"type": "namespace", "name": "n", "tools": [function(READ), CUSTOM]}],
            "tool_choice": {"function": {"name": "n__read"}},
        },
        CALL.replace("=read", "=n__read"),
    ),
    **{
        tool["type"]: (
            RESPONSES,
            {"tools": [tool], "tool_choice": {"type": tool["type"]}},
            xml_call(tool["type"], **arguments),
        )
        for tool, arguments in (
            ({"type": "shell"}, {"commands": ["ls " * 30]}),
            ({"type": "local_shell"}, {"command": ["ls"] * 30}),
            ({"type": "apply_patch"}, {"type": "create_file", "path": "a", "diff": "+b " * 30}),
            (function(READ) | {"type": "tool_search", "execution": "client"}, {"path": "a " * 50}),
        )
    },
}


def checked(server, route, body):
    """The reply, and then the stream's events."""
    whole, event = TYPES[route]
    response = server.http.post(route, json=body | {"stream": False})
    if not server.engine.failure:
        assert response.status_code == 200, response.text
        whole.validate_json(response.content, strict=True)
    seen = list(events(server.http.post(route, json=body | {"stream": True}).iter_lines()))
    for one in seen:
        # The clients handle these before they look at a type.
        if one == "[DONE]" or "error" in one or one.get("type") == "ping":
            continue
        if route == RAW and one["choices"] and one is not seen[-3 if USAGE.keys() & body else -2]:
            # The client has no type for these chunks, and OpenAI's have a null here as well.
            assert one["choices"][0]["finish_reason"] is None
            one["choices"][0]["finish_reason"] = "stop"
        event.validate_json(json.dumps(one), strict=True)
    return response.json(), seen


@pytest.mark.parametrize("case", CASES)
def test_a_reply_is_well_typed_whether_it_ends_is_cut_off_or_fails(serve, case):
    route, fields, said = CASES[case]
    server, body = serve(f"Plan.\n</think>\n\n{said}"), ROUTES[route] | fields
    checked(server, route, body)
    for limit in (2, 60):
        cut = json.dumps(checked(server, route, body | {"max_tokens": limit})[0])
        assert re.search('reason": "(length|max_tokens|max_output_tokens)"', cut)
    if route != RAW:
        server.engine.failure = "out of memory"
        assert "out of memory" in str(checked(server, route, body)[1])


@pytest.mark.parametrize(
    "file", sorted(Path(__file__).parent.glob("requests/*.json")), ids=lambda file: file.stem
)
def test_the_replies_to_real_agents_are_well_typed(serve, file):
    shape, server = json.loads(file.read_text()), serve("Plan.</think>Hi.")
    for turn in shape["turns"]:
        checked(server, shape["path"].partition("?")[0], turn | {"tools": shape["tools"]})


def test_models_and_counts_are_well_typed(serve):
    http = serve().http
    for model in (*http.get("/v1/models").json()["data"], http.get("/v1/models/mag-model").json()):
        for kind in (openai.types.Model, anthropic.types.ModelInfo):
            kind.model_validate_json(json.dumps(model), strict=True)
    counted = http.post(f"{MESSAGES}/count_tokens", json={"messages": HELLO})
    anthropic.types.MessageTokensCount.model_validate_json(counted.content, strict=True)


@pytest.mark.parametrize("before", ["think", "t é🙂 think", ""])
def test_responses_gives_the_log_probabilities_of_the_text_alone(serve, before):
    text = "think é🙂 hello world " * 20 + "end."
    server = serve(f"{before}\n</think>\n\n{text}\n{CALL}\nthink again")
    fields = {"include": ["message.output_text.logprobs"], "tools": [function(READ)]}
    whole, seen = checked(server, RESPONSES, ROUTES[RESPONSES] | fields)

    def spelt(holders):
        return b"".join(bytes(one["bytes"]) for holder in holders for one in holder["logprobs"])

    parts = [item["content"][0] for item in whole["output"] if item["type"] == "message"]
    assert [spelt([part]).decode() for part in parts] == [text, "think again"]
    deltas = [one for one in seen if one["type"] == "response.output_text.delta"]
    assert spelt(deltas) == spelt(parts)
    assert server.engine.requests[0].logprobs == 0
