"""Reply text, control and cache hits belong to the account that started mag."""

import ctypes
import os
import socket
import sys
from contextlib import contextmanager

import httpx
import pytest

from tests.support.models import tiny_model
from tests.support.serving import HELLO, cached_tokens, complete, real_server

NOBODY = 65534
CONTROL = [
    ("GET", "/mag/status"),
    ("GET", "/mag/limits"),
    ("POST", "/mag/limits"),
    ("POST", "/mag/unload"),
    ("POST", "/mag/commands"),
    ("GET", "/mag/workbench/log"),
    ("GET", "/%6dag/status"),
]
SECRET = "The password is swordfish, and it must not be told to anyone. " * 4
needs_root = pytest.mark.skipif(
    sys.platform != "linux" or os.geteuid() != 0, reason="needs root, to open another's socket"
)


@contextmanager
def as_account(uid):
    """The sockets that this thread opens meanwhile belong to `uid`."""
    libc = ctypes.CDLL(None)
    libc.setfsuid(uid)
    try:
        yield
    finally:
        libc.setfsuid(os.geteuid())


@contextmanager
def client_of(url, uid):
    """It keeps one connection, which is that account's."""
    options = {"trust_env": False, "verify": False, "limits": httpx.Limits(keepalive_expiry=None)}
    with httpx.Client(base_url=url, timeout=120, **options) as http:
        http.get("/health", headers={"connection": "close"})  # imports read root's files
        with as_account(uid):
            http.get("/health")
        yield http


@needs_root
@pytest.mark.parametrize("host", ["127.0.0.1", "::1"])
def test_another_account_may_ask_and_read_metrics_but_no_more(serve, host):
    if host == "::1" and not os.path.exists("/proc/net/if_inet6"):  # noqa: PTH110
        pytest.skip("needs IPv6")
    server = serve(host=host)
    with client_of(server.url, NOBODY) as other:
        for method, path in CONTROL:
            response = other.request(method, path, json={"kind": "release"})
            assert response.status_code == 403
            assert "--api-key" in response.json()["error"]["message"]
        assert not server.engine.commands
        assert other.post("/v1/chat/completions", json={"messages": HELLO}).status_code == 200
        assert other.get("/metrics").status_code == other.get("/v1/models").status_code == 200
    assert server.http.get("/mag/status").status_code == 200


@needs_root
def test_the_key_stands_for_the_owner(serve):
    with client_of(serve(api_key="secret").url, NOBODY) as other:
        assert other.get("/mag/status", headers={"x-api-key": "secret"}).status_code == 200


@needs_root
def test_a_socket_that_was_closed_at_once_is_nobodys():
    """The kernel shows what is left of it as root's."""
    from mag.system.peers import peer_uid

    with socket.create_server(("127.0.0.1", 0)) as listener:
        with as_account(NOBODY):
            client = socket.create_connection(listener.getsockname())
        ends = client.getsockname(), client.getpeername()
        with listener.accept()[0]:
            assert peer_uid(*ends) == NOBODY
            client.close()
            assert peer_uid(*ends) is None


def test_without_sock_diag_the_owner_is_found_among_its_processes(serve, monkeypatch):
    monkeypatch.setattr("mag.system.peers._NETLINK_SOCK_DIAG", 31)  # no such protocol
    assert serve().http.get("/mag/status").status_code == 200


@pytest.mark.parametrize(
    "headers",
    [
        {"origin": "http://localhost:3000"},
        {"origin": "http://box.example:81"},
        {"sec-fetch-site": "same-site"},
        {"x-forwarded-for": "192.0.2.7"},
    ],
)
def test_a_page_or_a_proxy_is_not_the_owner(serve, headers):
    server = serve(allowed_hosts=("box.example:80", "any.example"))
    for method, path in CONTROL:
        response = server.http.request(method, path, json={"kind": "release"}, headers=headers)
        assert response.status_code == 403
    assert not server.engine.commands
    for listed in ("http://box.example:80", "http://any.example:81"):
        assert server.http.get("/mag/status", headers={"origin": listed}).status_code == 200
    assert server.http.get("/mag/status", headers={"sec-fetch-site": "none"}).status_code == 200


@needs_root
@pytest.mark.parametrize("family", ["llama", "qwen35"])
def test_no_account_gets_a_cache_hit_on_anothers_text_even_from_disk(tmp_path, family):
    path, options = tiny_model(tmp_path, family), {"disk": 1 << 30, "store": tmp_path / "saved"}
    whole = len(SECRET) - 1
    with real_server(path, **options) as server, client_of(server.url, NOBODY) as other:
        assert [cached_tokens(complete(server, SECRET)) for _ in range(2)] == [0, whole]
        assert [cached_tokens(complete(server, SECRET, other)) for _ in range(2)] == [0, whole]
        body, page = {"prompt": SECRET}, {"origin": "http://localhost:3000"}
        assert cached_tokens(server.http.post("/v1/completions", json=body, headers=page)) == 0
        assert [session.turn for session in server.engine.snapshot.sessions] == [2, 2, 1]
    with real_server(path, **options) as server:
        for uid, expected in ((NOBODY - 1, 0), (NOBODY, whole), (0, whole)):
            with client_of(server.url, uid) as http:
                assert cached_tokens(complete(server, SECRET, http)) == expected
