import json
import logging
import socket
import threading
from types import SimpleNamespace

import httpx
import psutil
import pytest

from mag.engine import QueueFullError, Snapshot, Token
from mag.engine.commands import Pause, Unload
from mag.server.app import PREFIXES
from tests.support.chat import READ, xml_call
from tests.support.processes import wait_for
from tests.support.scripted import ScriptedEngine
from tests.support.serving import HELLO, ROUTES, events, function

every_route = pytest.mark.parametrize("route", ROUTES)
CHAT = "/v1/chat/completions"


@every_route
def test_real_events_keep_a_silent_stream_alive(serve, route):
    server = serve(keep_alive=0.01)
    server.engine.may_speak.clear()
    with server.http.stream("POST", route, json=ROUTES[route] | {"stream": True}) as response:
        stream = events(response.iter_lines())
        last = [next(stream) for _ in range(5)][-1]
        server.engine.may_speak.set()
        assert "H" in json.dumps(list(stream))
    if "choices" in last:
        assert not last["choices"][0].get("delta") and not last["choices"][0].get("text")
    else:
        assert last["type"] in ("ping", "response.in_progress")


@every_route
@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_cancels_its_request(serve, route, stream):
    server = serve()
    server.engine.may_speak.clear()
    body, url = json.dumps(ROUTES[route] | {"stream": stream}), httpx.URL(server.url)
    with socket.create_connection((url.host, url.port)) as connection:
        head = f"POST {route} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
        connection.sendall((head + body).encode())
        assert server.engine.submitted.wait(60)
    assert server.engine.cancelled.wait(60)


def test_a_client_that_stops_reading_holds_up_nobody_and_is_let_go(serve, monkeypatch):
    monkeypatch.setattr("mag.server.stream._STALL_SECONDS", 0.2)
    server, cancelled, sinks = serve(), threading.Event(), []
    body, url = json.dumps({"prompt": "Hello.", "stream": True}), httpx.URL(server.url)

    def submit(request, sink):
        sinks.append(sink)
        del server.engine.submit
        server.engine.submitted.set()
        return SimpleNamespace(cancel=cancelled.set)

    server.engine.submit = submit
    with socket.create_connection((url.host, url.port)) as connection:
        head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}"
        connection.sendall(f"{head}\r\n\r\n{body}".encode())
        assert server.engine.submitted.wait(60)
        sinks[0]([Token(1, "x" * (16 << 20))])  # more than the sockets' buffers hold
        assert server.http.post(CHAT, json={"messages": HELLO}).status_code == 200
        assert cancelled.wait(60)


@pytest.mark.skipif(not hasattr(socket, "TCP_USER_TIMEOUT"), reason="needs Linux")
def test_a_connection_whose_bytes_stay_unread_is_dropped(serve, monkeypatch):
    monkeypatch.setattr("mag.server.thread._UNREAD_SECONDS", 1)
    url = httpx.URL(serve().url)
    with socket.socket() as client:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        client.connect((url.host, url.port))

        def held():
            return client.getsockname() in [c.raddr for c in psutil.Process().net_connections()]

        wait_for(held)
        client.sendall(b"GET /mag/status HTTP/1.1\r\nHost: localhost\r\n\r\n" * 100)
        wait_for(lambda: not held())
        with pytest.raises(ConnectionResetError):  # after a close, all would still come
            b"".join(iter(lambda: client.recv(1 << 16), b""))


def test_tokens_that_come_fast_share_a_write(serve):
    text = "word " * 2000
    response = serve(f"</think>{text}").http.post(CHAT, json={"messages": HELLO, "stream": True})
    parts = [
        e["choices"][0]["delta"].get("content", "")
        for e in list(events(response.iter_lines()))[:-1]
    ]
    assert "".join(parts) == text and len(parts) < 1000


@every_route
def test_a_failure_of_the_engine_reaches_the_client(serve, route):
    server = serve()
    server.engine.failure = "out of memory"
    whole = server.http.post(route, json=ROUTES[route])
    assert (whole.status_code, whole.json()["error"]["message"]) == (500, "out of memory")
    streamed = server.http.post(route, json=ROUTES[route] | {"stream": True})
    last = [event for event in events(streamed.iter_lines()) if event != "[DONE]"][-1]
    assert last.get("response", last)["error"]["message"] == "out of memory"


@every_route
def test_a_prompt_that_is_too_long_is_refused_before_the_stream(serve, route):
    server = serve(engine=ScriptedEngine(context=64))
    body = json.dumps(ROUTES[route] | {"stream": True}).replace("Hello.", "0 " * 100)
    response = server.http.post(route, content=body)
    error = response.json()["error"]
    assert (response.status_code, error["type"]) == (400, "invalid_request_error")
    if route == "/v1/messages":
        assert error["message"].startswith("prompt is too long: ")
        assert error["message"].endswith(" tokens > 64 maximum")
    else:
        assert error["code"] == "context_length_exceeded"
        assert error["message"].startswith("This model's maximum context length is 64 tokens. How")
    assert not server.engine.requests


@every_route
def test_a_full_queue_gets_429(serve, route):
    server = serve()
    server.engine.refusal = QueueFullError("256 requests are waiting")
    response = server.http.post(route, json=ROUTES[route] | {"stream": True})
    assert (response.status_code, response.json()["error"]["type"]) == (429, "rate_limit_error")


def test_a_template_that_raises_fails_the_request_with_its_message(serve):
    template = "{% if messages[0].content == 'no' %}{{ raise_exception('Not that.') }}{% endif %}x"
    http = serve(engine=ScriptedEngine(template=template)).http
    refused = http.post(CHAT, json={"messages": [{"role": "user", "content": "no"}]})
    assert refused.status_code == 400 and "Not that." in refused.json()["error"]["message"]
    assert http.post(CHAT, json={"messages": HELLO}).status_code == 200


def test_a_turn_that_the_template_rewrites_is_prefilled_in_its_new_form(serve):
    server = serve(f"Plan.\n</think>\n\n{xml_call('read', path='a')}")
    tools = [{"type": "function", "function": function(READ)}]
    call = server.http.post(CHAT, json={"messages": HELLO, "tools": tools}).json()["choices"][0]
    history = [*HELLO, call["message"], {"role": "tool", "content": "x"}]
    server.engine.script = "Done.\n</think>\n\nIt says x."
    answer = server.http.post(CHAT, json={"messages": history, "tools": tools}).json()["choices"][0]
    assert server.engine.has_prewarmed.wait(60)
    [warmed] = server.engine.prewarmed  # none for the call, which came back as it was written
    history += [answer["message"], {"role": "user", "content": "Thanks."}]
    server.http.post(CHAT, json={"messages": history, "tools": tools})
    last = server.engine.requests[-1]
    assert list(warmed.prompt) == last.prompt[: last.message_starts[-2]]


def test_conversations_without_an_id_are_told_apart_by_their_opening(serve):
    server = serve()
    more = [{"role": "assistant", "content": "Hi."}, {"role": "user", "content": "More."}]
    for messages in (HELLO, [*HELLO, *more], more[1:]):
        server.http.post(CHAT, json={"messages": messages}, headers={"x-mag-agent": "cline"})
    first, later, other = server.engine.requests
    assert first.session == later.session != other.session and first.agent == "cline"


def test_prompts_are_not_logged(serve, caplog):
    caplog.set_level(logging.DEBUG)
    server, messages = serve("</think>confidential"), [{"role": "user", "content": "confidential"}]
    for fields in ({}, {"temperature": "confidential"}):
        server.http.post(CHAT, json={"messages": messages} | fields)
    assert caplog.text and "confidential" not in caplog.text


@pytest.mark.parametrize("prefix", PREFIXES)
def test_the_apis_answer_under_every_prefix(serve, prefix):
    http = serve().http
    for route, body in ROUTES.items():
        response = http.post(
            f"{prefix}{route}?beta=true", json=body | {"model": "anthropic-local/x"}
        )
        assert response.json()["model"] == "mag-model"
    assert http.get(f"{prefix}/v1/models").json()["data"][0]["context_length"] == 32768


def test_both_clients_list_models(serve):
    server = serve()
    for client in (server.openai, server.anthropic):
        assert [model.id for model in client.models.list()] == ["mag-model"]
        assert client.models.retrieve("mag-model").id == "mag-model"
    for path in ("/v1/models/other", "/v1/other"):
        assert server.http.get(path).status_code == 404


def test_a_model_name_loads_nothing(serve):
    server = serve()
    for name in ("./model.gguf", "someone/some-model"):
        assert server.http.post(CHAT, json={"model": name, "messages": HELLO}).status_code == 200
    assert not server.engine.commands
    server.engine.served = None
    assert server.http.post(CHAT, json={"messages": HELLO}).status_code == 503


def test_the_control_routes_carry_snapshots_and_commands(serve):
    server = serve()
    http, engine = server.http, server.engine
    assert Snapshot.from_json(http.get("/mag/status").json()) == engine.snapshot
    http.post("/mag/commands", json={"kind": "pause", "session": "3"})
    http.post("/mag/unload")
    http.post("/mag/unload", json={"model": "mag-model"})
    assert engine.commands == [Pause("3"), Unload(), Unload("mag-model")]
    assert http.post("/mag/commands", json={"kind": "dance"}).status_code == 400
    assert http.get("/health").json() == {"status": "ok"}
    engine.snapshot = Snapshot(health="failed")
    assert http.get("/health").status_code == 503
