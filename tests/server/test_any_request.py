"""Whatever is wrong with a request, the real engine answers it or refuses it with a cause."""

import json
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mag.engine import Engine, EngineOptions
from mag.engine.commands import Load, Measure, Tune
from mag.library import LocalModel
from tests.support.chat import EDIT, READ, THINKING_XML
from tests.support.models import tiny_model
from tests.support.mutation import ODD, SCHEMAS, mutated, seeded, strict_json
from tests.support.serving import HELLO, Served, anthropic_tool, function

SAMPLING = {
    **{"temperature": 1, "top_p": 0.9, "top_k": 5, "min_p": 0.1, "repetition_penalty": 1.1},
    **{"presence_penalty": 1, "frequency_penalty": 1, "logit_bias": {"7": 1}, "seed": 1},
    **{"thinking_budget": 1, "chat_template_kwargs": {"enable_thinking": False}, "stream": False},
}
FORMAT = {"type": "json_schema", "schema": READ.parameters}
STOPS = {"stop": ["a"], "max_tokens": 4, "stream_options": {"include_usage": True}}
# The fields that no agent sends.
RARE = {
    "/v1/chat/completions": {
        **{"messages": HELLO, "tools": [{"function": function(EDIT)}], **STOPS},
        **{"response_format": FORMAT, "logprobs": True, "top_logprobs": 2},
        "tool_choice": {"type": "function", "function": {"name": "edit"}},
    },
    "/v1/responses": {
        **{"input": "Hello.", "instructions": "Be brief.", "max_output_tokens": 4},
        **{"text": {"format": FORMAT}, "metadata": {"a": "b"}},
        "tools": [
            function(EDIT),
            {"type": "custom", "name": "c", "format": {"definition": 'start: "a"'}},
        ],
        "tool_choice": {"type": "allowed_tools", "mode": "required", "tools": [{"name": "edit"}]},
    },
    "/v1/messages": {
        **{"messages": [*HELLO, {"role": "assistant", "content": "I"}], "max_tokens": 4},
        **{"tools": [anthropic_tool(EDIT)], "tool_choice": {"type": "tool", "name": "edit"}},
        **{"output_config": {"format": FORMAT}, "stop_sequences": ["a"]},
        "thinking": {"type": "enabled", "budget_tokens": 1},
    },
    "/v1/completions": {"prompt": [[1, 2]], "logprobs": 2, **STOPS},
}
VALID = {path: [SAMPLING | body] for path, body in RARE.items()}
VALID["/v1/completions"].append({"prompt": "Hello.", "stop": "a", "logprobs": 0, "stream": True})
for file in sorted((Path(__file__).parent / "requests").glob("*.json")):
    shape = json.loads(file.read_text())
    body = shape["turns"][1] | {"tools": shape["tools"][-1:]}
    VALID[shape["path"].partition("?")[0]].append(body)
VALID["/v1/messages/count_tokens"] = VALID["/v1/messages"]
CONTROL = [
    ("/mag/unload", {"model": "other"}),
    ("/mag/limits", {"compute": 100, "temperature": "110C", "power": None, "memory": "1TiB"}),
    *(
        ("/mag/commands", command)
        for command in (
            {"kind": "load", "model": "mag-model", "default": True},
            {"kind": "tune", "action": "stop", "model": None, "seconds": 1},
            {"kind": "limit", "compute": 100, "temperature": 110, "power": "off", "memory": 2**40},
            {"kind": "pause", "session": "1"},
            {"kind": "release"},
        )
    ),
]


class Brief(Engine):
    """A tiny model never stops by itself. Nothing is downloaded, tuned or measured either."""

    def submit(self, request, sink):
        return super().submit(replace(request, max_tokens=min(request.max_tokens or 6, 6)), sink)

    def command(self, command):
        slow = isinstance(command, Tune) and command.action != "stop"
        if not slow and not isinstance(command, Load | Measure):
            super().command(command)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    path = tiny_model(tmp_path_factory.mktemp("model"), context=8192, template=THINKING_XML)
    with ExitStack() as stack:
        engine = stack.enter_context(Brief(EngineOptions("cpu", tune=False, disk=0, draft="off")))
        engine.add_model(LocalModel("mag-model", path))
        yield Served.start(engine, stack)


def answered(server, path, body):
    """The status, once the answer has been found to be well formed and no failure of mag's."""
    response = server.http.post(path, content=json.dumps(body))
    status, text = response.status_code, response.text
    assert status in (200, 400, 404), text
    if response.headers["content-type"] == "application/json":
        answer = strict_json(text)
        assert status == 200 or 0 < len(answer["error"]["message"]) < 1000
    else:
        lines = [line[6:] for line in text.split("\n") if line.startswith("data: {")]
        last = [strict_json(line) for line in lines][-1]
        assert "error" not in last and last.get("type") != "response.failed", last
    return status


@pytest.mark.parametrize("path", VALID)
def test_the_requests_that_are_changed_are_valid(server, path):
    assert {answered(server, path, body) for body in VALID[path]} == {200}


@pytest.mark.parametrize("path", VALID)
@seeded(40)
@given(data=st.data())
def test_a_changed_request_is_answered_or_refused(server, caplog, path, data):
    caplog.clear()
    valid = data.draw(st.sampled_from([VALID[path][0]] * (len(VALID[path]) // 2) + VALID[path]))
    answered(server, path, data.draw(mutated(valid, (*ODD, *SCHEMAS))))
    assert not [record.exc_text for record in caplog.records if record.exc_info]


@seeded(60)
@given(data=st.data())
def test_a_changed_command_is_obeyed_or_refused(server, caplog, data):
    caplog.clear()
    path, valid = data.draw(st.sampled_from(CONTROL))
    answered(server, path, data.draw(mutated(valid)))
    assert server.http.get("/health").status_code == 200
    assert strict_json(server.http.get("/mag/status").text)["health"] == "ok"
    assert not [record.exc_text for record in caplog.records if record.exc_info]
