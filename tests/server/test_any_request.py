"""Whatever is wrong with a request, the real engine answers it or refuses it with a cause."""

import json
import re
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from urllib.parse import quote

import pytest
from hypothesis import given

from mag.engine import Engine, EngineOptions
from mag.engine.commands import Load, Measure, Tune
from mag.library import LocalModel
from mag.server.api.fields import FIELDS
from tests.support.chat import EDIT, READ, THINKING_XML
from tests.support.models import VOCABULARY, byte_tokenizer, tiny_model
from tests.support.mutation import (
    NUMBERS,
    ODD,
    RANDOMS,
    SCHEMAS,
    TEXTS,
    mutate,
    mutate_text,
    seeded,
    strict_json,
)
from tests.support.pooling import tiny_encoder
from tests.support.serving import HELLO, Served, anthropic_tool, function
from tests.support.vision import encoded, picture, tiny_vision_model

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
IMAGE = encoded(picture((24, 16)))
URL, SEEING = f"data:image/png;base64,{IMAGE}", {"model": "seeing", "max_tokens": 2}
CALL = {"function": {"name": "edit", "arguments": {"text": "a"}}}
OLLAMA = {"options": SAMPLING | {"num_predict": 4, "stop": ["a"]}, "keep_alive": "1h30m"}
POOLING = {"truncate": True, "truncate_prompt_tokens": 20}
NAMESPACE = {"type": "namespace", "name": "n"}
NEWER = {
    "/v1/chat/completions": [
        SEEING | {"messages": [{"content": [{"type": "image_url", "image_url": {"url": URL}}]}]},
        {"messages": HELLO, "n": 2, "functions": [function(READ)], "function_call": "auto"},
        {"messages": HELLO, "grammar": 'root ::= "a"+', "logit_bias": [[7, False]]},
        {"messages": HELLO, "structured_outputs": {"choice": ["a"]}, "documents": [{"text": "a"}]},
    ],
    "/v1/completions": [
        {"prompt": ["a", "é"], "n": 2, "echo": True, "logprobs": 1, "max_tokens": 0},
        {"prompt": "a", "suffix": "b", "guided_regex": "a+", "ignore_eos": True, "stream": True},
    ],
    "/v1/responses": [
        SEEING | {"input": [{"content": [{"type": "input_image", "image_url": URL}]}]},
        {
            "tools": [
                *({"type": kind} for kind in ("shell", "local_shell", "apply_patch")),
                NAMESPACE | {"tools": [function(READ)]},
            ],
            "input": [
                {"type": "shell_call", "call_id": "c", "action": {"commands": ["ls"]}},
                {"type": "configuration_update", "tools": {"remove": [NAMESPACE]}},
                {"type": "tool_search_output", "tools": [{"reference": NAMESPACE}]},
            ],
            **{"store": True, "include": ["message.output_text.logprobs"], "top_logprobs": 1},
        },
    ],
    "/v1/messages": [
        SEEING | {"messages": [{"content": [{"type": "image", "source": {"data": IMAGE}}]}]},
        {"messages": HELLO, "tools": [{"type": "bash_20250124", "name": "bash"}]},
    ],
    "/api/chat": [
        {
            "messages": [
                {"role": "assistant", "content": "a", "thinking": "b", "tool_calls": [CALL]},
                {"role": "tool", "tool_name": "edit", "content": "c"},
                *HELLO,
            ],
            **{"tools": [{"function": function(EDIT)}], "think": "low", **OLLAMA},
        },
        {"messages": HELLO, "format": READ.parameters, "logprobs": True, "stream": False},
        SEEING | {"messages": [{"content": "a", "images": [IMAGE]}]},
        {"model": "mag-model:latest", "keep_alive": -1},
    ],
    "/api/generate": [
        {"prompt": "a", "system": "b", "context": [1, 2], "format": "json", **OLLAMA},
        {"prompt": "a", "suffix": "b", "raw": True, "template": "{{ .Prompt }}", "stream": False},
        SEEING | {"prompt": "a", "images": [IMAGE]},
    ],
    "/api/show": [{"name": "embedder", "verbose": True}, {"model": "seeing"}],
    "/api/embed": [{"input": ["a", "b"], "dimensions": 8, "truncate": True, "keep_alive": 600}],
    "/api/embeddings": [{"model": "embedder", "prompt": "a", "options": {}}],
    "/v1/embeddings": [
        {"input": ["the cat", "a"], "dimensions": 8, "encoding_format": "base64", **POOLING},
        {"model": "embedder", "input": [[1, 2], [3]], "prompt_name": None},
    ],
    "/v1/rerank": [
        {
            **{"query": "cat", "documents": ["a", {"text": "b"}], "top_n": 1, **POOLING},
            **{"max_tokens_per_doc": 5, "rank_fields": ["text"], "return_documents": True},
        }
    ],
    "/infill": [
        {
            **{"input_prefix": "a\n", "prompt": " b", "input_suffix": "c", "n_indent": 1},
            **{"input_extra": [{"filename": "f", "text": "d"}], "t_max_predict_ms": 500},
            **{"samplers": ["top_k", "infill"], "response_fields": ["timings/prompt_n"]},
            **{"n_probs": 2, "n_cmpl": 2, "n_predict": 4, "stream": False},
        }
    ],
    "/tokenize": [
        {"content": ["é", 7], "add_special": True, "parse_special": False, "with_pieces": True}
    ],
    "/detokenize": [{"model": "embedder", "tokens": [1, 2]}, {"tokens": [200, 267]}],
}
for path, bodies in NEWER.items():
    VALID.setdefault(path, []).extend(bodies)
VALID["/v1/messages/count_tokens"] = VALID["/v1/messages"]
CONTROL = [
    ("/mag/unload", {"model": "other"}),
    ("/mag/limits", {"compute": 100, "device": "cpu", "box": None}),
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
QUERIES = {
    "/mag/usage": ("since", "until", "requests"),
    "/mag/limits": ("device", "box"),
    "/v1/models/m{name}": ("beta",),
    "/v1/responses/r{name}": ("stream",),
    "/v1/responses/{id}/input_items": ("after", "limit", "order"),
}
HEADERS = (
    *("x-mag-agent", "x-mag-session", "user-agent", "authorization", "x-api-key", "origin"),
    *("content-encoding", "anthropic-version", "session_id"),
)
BYTES = (b"\xff", b"\0", b'"', b"\\", b"\\ud800", b"{", b"]", b",", b"9" * 5000, b"e999", b"%")


class Brief(Engine):
    """A tiny model never stops by itself. Nothing is downloaded, tuned or measured either."""

    def submit_together(self, requests):
        cut = [(replace(r, max_tokens=min(r.max_tokens or 6, 6)), sink) for r, sink in requests]
        return super().submit_together(cut)

    def command(self, command):
        slow = isinstance(command, Tune) and command.action != "stop"
        if not slow and not isinstance(command, Load | Measure):
            super().command(command)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder, settings = tmp_path_factory.mktemp("models"), {"vocab_size": VOCABULARY + 4}
    path = tiny_model(folder, "llama", "hf", 8192, template=THINKING_XML, settings=settings)
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens(["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"])
    tokenizer.save(str(path / "tokenizer.json"))
    paths = {
        "embedder": tiny_encoder(folder / "embedder"),
        "reranker": tiny_encoder(folder / "reranker", scores=True),
        "seeing": tiny_vision_model(folder / "seeing", "qwen35")[0],
        "mag-model": path,
    }
    with ExitStack() as stack:
        engine = stack.enter_context(Brief(EngineOptions("cpu", tune=False, disk=0, draft="off")))
        for name, path in paths.items():
            engine.add_model(LocalModel(name, path))
        yield Served.start(engine, stack)


def answered(server, path, body):
    """The status, once the answer has been found to be well formed and no failure of mag's."""
    content = body if isinstance(body, bytes) else json.dumps(body)
    response = server.http.post(path, content=content)
    status, text = response.status_code, response.text
    assert status in (200, 400, 404), text
    if response.headers["content-type"] == "application/json":
        answer = strict_json(text)
        if status != 200:
            cause = answer["error"] if path.startswith("/api/") else answer["error"]["message"]
            assert 0 < len(cause) < 1000
    else:
        lines = (line.removeprefix("data: ") for line in text.split("\n"))
        last = [strict_json(line) for line in lines if line.startswith("{")][-1]
        assert "error" not in last and last.get("type") != "response.failed", last
    return status


@pytest.mark.parametrize("path", VALID)
def test_the_requests_that_are_changed_are_valid(server, path):
    assert {answered(server, path, body) for body in VALID[path]} == {200}


@pytest.mark.parametrize("path", VALID)
@seeded(25)
@given(random=RANDOMS)
def test_a_changed_request_is_answered_or_refused(server, caplog, path, random):
    caplog.clear()
    body = random.choice([VALID[path][0]] * (len(VALID[path]) // 4) + VALID[path])
    match random.randrange(8):
        case 0:
            body = mutate_text(json.dumps(body).encode(), random, BYTES)
        case 1 | 2:
            outer, _, inner = random.choice([*FIELDS]).partition(".")
            value = random.choice(ODD)
            body = body | {outer: {inner: value} if inner else value}
        case _:
            body = mutate(body, random, (*ODD, *SCHEMAS))
    answered(server, path, body)
    assert not [record.exc_text for record in caplog.records if record.exc_info]


@seeded(40)
@given(random=RANDOMS)
def test_a_changed_query_or_header_is_answered_or_refused(server, caplog, random):
    caplog.clear()
    body = mutate({"input": VALID["/v1/responses"][-1]["input"]}, random)
    stored = server.http.post("/v1/responses", content=json.dumps(body)).json().get("id", "none")
    path, names = random.choice([*QUERIES.items()])
    value = str(random.choice([*NUMBERS, *TEXTS])).encode(errors="surrogatepass")
    odd = quote(value, safe="")
    path = path.format(id=random.choice([stored, stored, odd]), name=odd)
    headers = {random.choice(HEADERS): re.sub(rb"[\0-\x20]", b"", value)}
    response = server.http.get(f"{path}?{random.choice(names)}={odd}", headers=headers)
    assert response.status_code in (200, 400, 403, 404, 405), response.text
    strict_json(response.text)
    response = server.http.post(
        "/v1/responses", json={"previous_response_id": stored}, headers=headers
    )
    assert response.status_code in (200, 400, 403, 415), response.text
    assert not [record.exc_text for record in caplog.records if record.exc_info]


@seeded(60)
@given(random=RANDOMS)
def test_a_changed_command_is_obeyed_or_refused(server, caplog, random):
    caplog.clear()
    path, valid = random.choice(CONTROL)
    answered(server, path, mutate(valid, random))
    assert server.http.get("/health").status_code == 200
    assert strict_json(server.http.get("/mag/status").text)["health"] == "ok"
    assert not [record.exc_text for record in caplog.records if record.exc_info]
