"""The context that is advertised is one that a session can reach."""

import pytest

from tests.support.engines import until, words
from tests.support.models import tiny_model
from tests.support.serving import complete, events, real_server

TRAINED = 1 << 15


def advertised(server):
    return server.http.get("/v1/models").json()["data"][0]["context_length"]


@pytest.fixture(scope="module", params=["llama", "qwen35"])
def tight(request, tmp_path_factory):
    """A model, and a `--memory` that holds it and a small part of its context."""
    path = tiny_model(tmp_path_factory.mktemp("model"), request.param, context=TRAINED)
    with real_server(path) as server:
        complete(server, words(1000))
        assert advertised(server) == TRAINED
        return path, server.engine.snapshot.memory.held + (200 << 10)


def test_the_advertised_context_can_be_filled_and_a_reply_ends_there(tight, caplog):
    path, memory = tight
    with real_server(path, memory=memory) as server:
        server.engine.load()
        context = advertised(server)
        assert 900 < context < TRAINED / 4 and f"is {context} tokens, not" in caplog.text
        assert server.http.get("/mag/status").json()["models"][0]["context"] == context

        reply = complete(server, words(context - 100), max_tokens=1000).json()
        assert reply["choices"][0]["finish_reason"] == "length"
        assert reply["usage"]["total_tokens"] == context
        error = complete(server, words(context + 1), stream=True).json()["error"]
        assert error["code"] == "context_length_exceeded" and str(context) in error["message"]

        server.http.post("/mag/unload")
        until(lambda: server.engine.snapshot.models[0].state == "unloaded")
        assert advertised(server) == context


def test_a_prompt_that_comes_before_the_first_load_gets_the_same_error(tight):
    path, memory = tight
    with real_server(path, memory=memory) as server:
        response = complete(server, words(TRAINED // 2))
        assert response.status_code == 400
        assert response.json()["error"]["code"] == "context_length_exceeded"


def test_the_context_follows_the_memory_limit_and_a_running_reply_keeps_its_text(tight):
    path, memory = tight
    with real_server(path) as server:
        body = {"prompt": "Go on.", "max_tokens": TRAINED, "temperature": 0, "stream": True}
        with server.http.stream("POST", "/v1/completions", json=body) as response:
            chunks = events(response.iter_lines())
            next(chunk for chunk in chunks if chunk["choices"][0]["text"])
            server.http.post("/mag/limits", json={"memory": memory})
            *_, last, _ = chunks
        assert last["choices"][0]["finish_reason"] == "length"
        assert advertised(server) < TRAINED / 4
        server.http.post("/mag/limits", json={"memory": None})
        until(lambda: advertised(server) == TRAINED)


def test_a_context_beyond_the_training_is_said(tmp_path, caplog):
    with real_server(tiny_model(tmp_path, context=512), context=1000) as server:
        assert advertised(server) == 512
    assert "--context 1000 is cut to 512" in caplog.text
