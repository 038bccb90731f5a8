"""Past a limit, a request is refused before the work that would take long."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mag.chat import bounds
from mag.chat.templates.template import Template
from mag.formats.tokenizer import Tokenizer
from mag.server import service
from mag.server.body import MAX_CONTAINERS, MAX_VALUES
from tests.support.mutation import seeded
from tests.support.serving import HELLO

CHAT = "/v1/chat/completions"
TEXTS = st.text('\\",[{a', max_size=8)


@seeded(60)
@given(
    lists=st.lists(st.dictionaries(TEXTS, TEXTS, min_size=1), min_size=1), size=st.integers(1, 9)
)
def test_values_are_counted_exactly_wherever_the_text_is_cut(monkeypatch, lists, size):
    monkeypatch.setattr(bounds, "_SLICE", size)
    text, values, containers = json.dumps(lists).encode(), sum(map(len, lists)), len(lists) + 1
    assert not bounds.too_many(text, values, containers)
    assert bounds.too_many(text, values - 1, containers)
    assert bounds.too_many(text, values, containers - 1)


def test_too_many_values_are_refused_but_not_as_many_commas_in_a_text(serve):
    client = serve().http
    for unknown, status in (
        ([0] * MAX_VALUES, 413),
        ([[]] * MAX_CONTAINERS, 413),
        (",[" * MAX_VALUES, 200),
    ):
        assert client.post(CHAT, json={"messages": HELLO, "x": unknown}).status_code == status
    error = client.post(CHAT, json={"messages": [""] * (MAX_CONTAINERS + 1)}).json()["error"]
    assert error["param"] == "messages" and "262,144" in error["message"]


CALL = {"name": "f", "arguments": json.dumps({"a": [0] * 100_000})}


@pytest.mark.parametrize(
    "body",
    [
        {"messages": ["some words " * 30] * 3000},
        {"messages": HELLO, "tools": [{"name": "f", "description": "some words " * 30}] * 3000},
        {"messages": [*HELLO, {"role": "assistant", "tool_calls": [CALL]}]},
        {"messages": ["漢" * 190_000]},
    ],
    ids=["messages", "tools", "arguments", "bytes"],
)
def test_a_hopeless_prompt_is_not_all_rendered_or_tokenised(serve, monkeypatch, body):
    client = serve().http
    assert client.post(CHAT, json={"messages": HELLO}).status_code == 200
    read, encode, render = [], Tokenizer.encode, Template.render

    def counting(self, text, **how):
        read.append(len(text))
        return encode(self, text, **how)

    def rendering(self, **variables):
        assert len(variables["messages"]) == 1 and "tools" not in variables
        return render(self, **variables)

    monkeypatch.setattr(Tokenizer, "encode", counting)
    monkeypatch.setattr(Template, "render", rendering)
    assert client.post(CHAT, json=body).json()["error"]["code"] == "context_length_exceeded"
    assert sum(read) < 140_000


def test_an_error_does_not_quote_a_long_value_whole(serve):
    body = {"messages": HELLO, "tool_choice": {"name": "x" * 100_000}}
    assert "tool_choice" in (text := serve().http.post(CHAT, json=body).text) and len(text) < 1100


NAMESPACE = {"type": "namespace", "name": "n"}
SPACED = {"input": "a", "tools": [NAMESPACE | {"tools": [{"name": f"f{i}"} for i in range(1024)]}]}
TOO_MANY = range(MAX_CONTAINERS + 1)


def updated(**tools):
    return SPACED | {"input": [{"type": "configuration_update", "tools": tools}, "a"]}


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("/api/chat", {"messages": HELLO, "options": dict.fromkeys(TOO_MANY)}, "options: at most"),
        ("/api/chat", {"messages": [{"images": [""] * 100_000}] * 3}, "262,144 entries in images"),
        (CHAT, {"messages": HELLO, "guided_choice": ["a"] * len(TOO_MANY)}, "262,144 entries"),
        ("/v1/responses", SPACED | {"tools": [NAMESPACE | {"name": "n" * 257}]}, "256 characters"),
        ("/v1/responses", updated(remove=[NAMESPACE] * 1025), "1,048,576"),
        ("/v1/responses", updated(add=[{"reference": NAMESPACE}] * 1025), "1,048,576"),
        (
            "/v1/responses",
            SPACED | {"tool_choice": {"type": "allowed_tools", "tools": [NAMESPACE] * 1025}},
            "1,048,576",
        ),
        ("/v1/completions", {"prompt": [[7] * 600] * 2}, "1,000 tokens in all prompts"),
        (
            "/infill",
            {"input_prefix": "", "input_suffix": "", "response_fields": ["/" * 257]},
            "256",
        ),
        ("/tokenize", {"content": "🙂" * (2**19 + 1)}, "2 MiB"),
    ],
    ids=range(10),
)
def test_what_would_multiply_the_work_has_a_limit(serve, monkeypatch, path, body, cause):
    monkeypatch.setattr(service, "MAX_PROMPT_TOKENS", 1000)
    response = (server := serve()).http.post(path, json=body)
    assert response.status_code == 400 and cause in response.text
    assert not server.engine.requests
