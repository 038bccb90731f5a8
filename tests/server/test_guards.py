import http.client
import socket

import httpx
import pytest

from mag.errors import MagError
from mag.server import ServerOptions, ServerThread
from mag.server.body import MAX_BYTES
from tests.support.scripted import ScriptedEngine
from tests.support.serving import HELLO, ROUTES

CHAT = "/v1/chat/completions"


def test_an_address_beyond_loopback_needs_a_key():
    with pytest.raises(MagError, match="--api-key"):
        ServerThread(ScriptedEngine(), ServerOptions(host="0.0.0.0", port=0)).start()


def test_a_busy_port_is_named(serve):
    port = httpx.URL(serve().url).port
    with pytest.raises(MagError, match=f"port {port} is in use"):
        ServerThread(ScriptedEngine(), ServerOptions(port=port)).start()


def test_a_key_covers_every_route_but_health(serve):
    server = serve(api_key="secret")
    client = server.http
    assert client.get("/health").status_code == 200
    for path in (*ROUTES, "/v1/models", "/mag/status", "/mag/unload", "/inference/v1/models", "/x"):
        for headers in ({}, {"authorization": "Bearer wrong"}, {"authorization": "Basic secret"}):
            assert client.post(path, headers=headers).status_code == 401
    assert client.post("/v1/messages").json()["error"]["type"] == "authentication_error"
    assert not server.engine.commands
    for headers in ({"authorization": "bearer secret"}, {"x-api-key": "secret"}):
        assert client.get("/mag/status", headers=headers).status_code == 200


def test_only_this_machines_names_and_listed_ones_are_let_in(serve):
    server = serve(allowed_hosts=("box.example",))

    def status(**headers):
        return server.http.get("/v1/models", headers=headers)

    for name in ("localhost:9999", "127.0.0.1", "[::1]:1", socket.gethostname(), "BOX.example:2"):
        assert status(host=name).status_code == status(origin=f"http://{name}").status_code == 200
    for name in ("other.example", "localhost.other.example", "192.0.2.77", "[", ""):
        assert status(host=name).status_code == status(origin=f"http://{name}").status_code == 403
    assert "--allowed-hosts" in status(origin="null").json()["error"]["message"]
    shared = "access-control-allow-origin"
    assert status(origin="https://box.example").headers[shared] == "https://box.example"
    assert shared not in status(origin="http://localhost").headers


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b'{"messages": [',
        b"[]",
        b'{"seed": NaN}',
        b'{"seed": 1e999}',
        b"[" * 100_000,
        b'{"messages": ' + b"[" * 70 + b"]" * 70 + b"}",
    ],
    ids=range(7),
)
def test_malformed_or_deep_json_gets_400(serve, content):
    client = serve().http
    for path in (*ROUTES, "/mag/commands"):
        response = client.post(path, content=content)
        assert response.status_code == 400 and "JSON" in response.json()["error"]["message"]


def test_a_body_past_the_limit_gets_413(serve):
    server = serve()
    url = httpx.URL(server.url)
    connection = http.client.HTTPConnection(url.host, url.port)
    connection.request("POST", CHAT, headers={"content-length": str(MAX_BYTES + 1)})
    assert connection.getresponse().status == 413  # with none of it sent
    connection.close()
    assert server.http.post(CHAT, content=iter([b" " * (1 << 20)] * 33)).status_code == 413
    assert server.http.post(CHAT, json={"messages": HELLO}).status_code == 200
