"""Whose a request is once there are keys, and what becomes of it when its key goes."""

import json
import logging
import socket
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest

from mag.agents import Target
from mag.server.access.keys import keys_file, new_key
from tests.server.test_accounts import NOBODY, client_of, needs_root
from tests.support.engines import PATIENCE
from tests.support.people import add_person, bearer, remove_person
from tests.support.serving import HELLO, events
from tests.support.upstream import mock_upstream

pytestmark = pytest.mark.usefixtures("own_home")

CHAT = "/v1/chat/completions"
OWNER = ""
PLACEHOLDER = Target("http://box", "model", 4096).key


def who(http, headers=None):
    """The name that the server gives the sender, or the status with which it refuses."""
    response = http.get("/mag/status", headers=headers)
    return response.json()["person"] if response.is_success else response.status_code


def test_a_key_is_its_persons_from_its_making_to_its_removal(serve):
    server = serve()
    assert who(server.http, bearer("anything")) == OWNER
    key = add_person("alice")
    assert who(server.http, bearer(key)) == who(server.http, {"x-api-key": key}) == "alice"
    assert server.http.post(CHAT, json={"messages": HELLO}, headers=bearer(key)).is_success
    assert server.engine.requests[-1].person.name == "alice"
    remove_person("alice")
    assert who(server.http, bearer(key)) == 401


def test_from_the_owners_account_a_wrong_key_is_refused_and_none_is_the_owners(serve):
    key, http = add_person("alice"), serve().http
    wrong = ["Bearer anything", f"Bearer {key[:-1]}", f"Basic {key}", key, b"Bearer \xe9"]
    assert [who(http, {"authorization": each}) for each in wrong] == [401] * len(wrong)
    assert who(http, {"x-api-key": new_key()}) == 401
    for none in ({}, bearer(PLACEHOLDER), {"x-api-key": ""}, {"authorization": "Bearer"}):
        assert who(http, none) == OWNER


def test_of_two_credentials_mags_own_decides(serve):
    alice, bob, http = add_person("alice"), add_person("bob"), serve().http

    def with_both(first, second):
        results = {
            who(http, bearer(a) | {"x-api-key": b}) for a, b in [(first, second), (second, first)]
        }
        assert len(results) == 1
        return results.pop()

    assert with_both(alice, "sk-upstream") == with_both(alice, alice) == "alice"
    assert with_both(alice, PLACEHOLDER) == "alice"
    assert with_both(PLACEHOLDER, "sk-upstream") == OWNER  # Claude Code, under `mag launch`
    assert with_both(alice, bob) == with_both(PLACEHOLDER, new_key()) == 401


@pytest.mark.parametrize(
    "headers", [{"x-forwarded-for": "192.0.2.7"}, {"origin": "http://localhost:3000"}]
)
def test_a_proxy_or_a_page_needs_a_key(serve, headers):
    key, http = add_person("alice"), serve().http
    for path in ("/v1/models", "/metrics", "/mag/status"):
        assert http.get(path, headers=headers | bearer(PLACEHOLDER)).status_code == 401
    assert who(http, headers | bearer(key)) == "alice"
    assert http.get("/health", headers=headers).status_code == 200


@needs_root
def test_another_account_needs_a_key_even_after_the_last_has_gone(serve):
    with client_of(serve().url, NOBODY) as other:
        assert other.get("/v1/models").status_code == 200
        key = add_person("alice")
        assert (other.get("/v1/models").status_code, who(other, bearer(key))) == (401, "alice")
        remove_person("alice")
        assert other.get("/v1/models").status_code == 401
        keys_file().unlink()
        assert other.get("/v1/models").status_code == who(other, bearer(key)) == 401


def test_the_api_key_is_still_the_owners_and_still_needed(serve):
    key, http = add_person("alice"), serve(api_key="secret").http
    assert who(http) == who(http, bearer(PLACEHOLDER)) == 401
    assert who(http, bearer("secret") | {"x-forwarded-for": "192.0.2.7"}) == OWNER
    assert who(http, bearer(key)) == who(http, bearer(key) | {"x-api-key": "secret"}) == "alice"


def test_a_persons_key_in_the_owners_environment_never_gives_control(serve):
    key = add_person("alice")
    http = serve(api_key=key).http
    assert (who(http, bearer(key)), who(http)) == ("alice", OWNER)
    remove_person("alice")
    assert who(http, bearer(key)) == who(serve(api_key=key).http, bearer(key)) == 401


def test_with_keys_it_listens_beyond_loopback_and_still_knows_its_owner(serve):
    entries = (entry for own in psutil.net_if_addrs().values() for entry in own)
    addresses = (entry.address for entry in entries if entry.family == socket.AF_INET)
    host = next((address for address in addresses if not address.startswith("127.")), "0.0.0.0")
    key, http = add_person("alice"), serve(host=host).http
    assert (who(http), who(http, bearer(key))) == (OWNER, "alice")


def _with(change):
    def damage(path):
        table = json.loads(path.read_bytes())
        change(table)
        path.write_text(json.dumps(table))

    return damage


DAMAGE = {
    "empty": lambda path: path.write_bytes(b""),
    "cut": lambda path: path.write_bytes(path.read_bytes()[:-9]),
    "not text": lambda path: path.write_bytes(b"\xff\x00\x81"),
    "a list": lambda path: path.write_text("[]"),
    "newer": _with(lambda table: table.update(version=2)),
    "no id": _with(lambda table: table["people"][0].pop("id")),
    "no weight": _with(lambda table: table["people"][0].update(weight=0)),
    "twice": _with(lambda table: table["people"].extend(table["people"])),
    "a broken link": lambda path: (path.unlink(), path.symlink_to("gone")),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_lets_in_only_the_owner_until_it_is_fixed(serve, damage, caplog):
    key, running = add_person("alice"), serve()
    sound = keys_file().read_bytes()
    assert who(running.http, bearer(key)) == "alice"
    DAMAGE[damage](keys_file())
    for http in (running.http, serve().http):
        assert who(http, bearer(key)) == who(http, {"x-forwarded-for": "192.0.2.7"}) == 401
        assert who(http) == OWNER
    assert caplog.text.count(str(keys_file())) == 2  # once by each server
    keys_file().unlink()
    keys_file().write_bytes(b"\xef\xbb\xbf" + sound.replace(b"\n", b"\r\n"))
    assert who(running.http, bearer(key)) == "alice"


def test_a_failed_read_leaves_a_server_without_keys_as_it_was(serve):
    http = serve().http
    keys_file().mkdir(parents=True)
    assert who(http, bearer("anything")) == 401
    began_so = serve().http
    keys_file().rmdir()
    assert (who(http, bearer("anything")), who(began_so, bearer("anything"))) == (OWNER, 401)


@pytest.mark.parametrize("stream", [False, True])
def test_removing_a_key_ends_its_running_requests_and_no_others(serve, stream):
    alice, bob, server = add_person("alice"), add_person("bob"), serve()
    engine, body = server.engine, {"messages": HELLO, "stream": stream}
    engine.may_speak.clear()
    with ThreadPoolExecutor() as pool:
        replies = []
        for key in (alice, bob):
            engine.submitted.clear()
            replies.append(pool.submit(server.http.post, CHAT, json=body, headers=bearer(key)))
            assert engine.submitted.wait(PATIENCE)
        remove_person("alice")
        assert engine.cancelled.wait(PATIENCE)
        engine.may_speak.set()
    if stream:
        assert isinstance(replies[0].exception(), httpx.RemoteProtocolError)
        chunks = events(replies[1].result().iter_lines())  # of which any may hold a letter
        deltas = [chunk["choices"][0]["delta"] for chunk in chunks if chunk != "[DONE]"]
        assert "".join(delta.get("content") or "" for delta in deltas) == "Hi."
    else:
        assert replies[0].result().status_code == 401
        assert replies[1].result().json()["choices"][0]["message"]["content"] == "Hi."


def test_no_key_reaches_an_upstream_the_log_or_an_error(serve, caplog):
    caplog.set_level(logging.DEBUG, "mag")
    key, theirs = add_person("alice"), new_key()  # the upstream may be a mag with keys too
    with mock_upstream() as upstream:
        http = serve(upstream=upstream.url).http
        headers = {"x-api-key": key, "api-key": key} | bearer(theirs)
        http.post(f"/v1/messages?key={key}&beta=true", json={"model": "big"}, headers=headers)
        [(path, seen, _)] = upstream.seen
    assert (path, seen["authorization"]) == ("/v1/messages?beta=true", f"Bearer {theirs}")
    assert key not in str(seen) and "alice" in caplog.text
    assert theirs not in http.get("/v1/models", headers=bearer(theirs)).text
    assert key not in caplog.text and theirs not in caplog.text
