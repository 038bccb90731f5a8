import json
import stat
import subprocess
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from typer.testing import CliRunner

from mag.cli.keys import app
from mag.errors import MagError
from mag.server.access.keys import Keyring, keys_file, read_entries
from tests.support.people import add_person, bearer
from tests.support.processes import mag, record_of, started
from tests.support.serving import HELLO

pytestmark = pytest.mark.usefixtures("own_home")


def keys(*arguments):
    return CliRunner().invoke(app, arguments, catch_exceptions=False).stdout


def holder(key):
    return Keyring(keys_file()).current().holder(key.strip())


def test_a_key_is_printed_once_and_only_its_hash_is_kept(own_home):
    key = keys("add", "alice", "--weight", "2.5", "--max-running", "4")
    assert key.count("\n") == 1 and holder(key).name == "alice"
    assert stat.S_IMODE(keys_file().stat().st_mode) == 0o600
    assert key.strip() not in keys_file().read_text() + keys("list") + keys("list", "--json")
    assert keys().splitlines()[1].split()[2:] == ["2.5", "4", "off"]
    [listed] = json.loads(keys("list", "--json"))
    assert listed.pop("added")
    assert listed == {"name": "alice", "weight": 2.5, "max_running": 4, "max_requests": None}


def test_a_replaced_key_is_the_same_persons_and_a_name_given_again_is_not():
    first = keys("add", "Zoë", "--max-running", "4", "--weight", "3")
    person = holder(first)
    second = keys("rotate", "zoe\u0308")
    keys("set", "Zoë", "--max-running", "off", "--max-requests", "9")
    now = holder(second)
    assert (holder(first), now) == (None, person)
    assert (now.weight, now.max_running, now.max_requests) == (3, None, 9)
    keys("remove", "Zoë")
    assert holder(keys("add", "Zoë")).id != person.id


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["add", "ALICE"], "mag keys rotate alice"),
        *((["add", name], "a name has") for name in ("", "a b", "a\n", "\x1b[2J", "=1", "a" * 65)),
        (["add", "\udcff"], "a name has"),
        (["add", "Owner"], "another name"),
        *((["add", "bob", "--weight", w], "0.01 to 100") for w in ("0", "nan", "inf", "off", "x")),
        *((["set", "alice", "--max-requests", n], "whole number") for n in ("0", "1.5", "")),
        (["set", "alice"], "what to change"),
        *(([verb, "bob"], 'nobody named "bob"') for verb in ("remove", "rotate")),
        *(([verb, "mag_" + "0" * 48], "the person's name") for verb in ("add", "remove")),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(arguments, cause):
    add_person("alice")
    before = keys_file().read_bytes()
    with pytest.raises(MagError, match=cause):
        keys(*arguments)
    assert keys_file().read_bytes() == before


@pytest.mark.parametrize("content", ['{"version": 1, "people": [', '{"version": 2}'])
def test_a_file_that_cannot_be_read_is_never_replaced(content):
    add_person("alice")
    keys_file().write_text(content)
    for arguments in (["add", "bob"], ["list"], ["remove", "alice"]):
        with pytest.raises(MagError, match=r"keys\.json (is damaged|has version 2)"):
            keys(*arguments)
    assert keys_file().read_text() == content


def test_edits_at_the_same_moment_are_all_kept():
    names = [f"person{number}" for number in range(16)]
    with ThreadPoolExecutor(8) as pool:
        made = list(pool.map(add_person, names))
    assert [holder(key).name for key in made] == names
    assert len(read_entries(keys_file())) == len(names)


def test_a_running_server_follows_the_commands(model):
    with started("serve", model, "--no-tune", stderr=subprocess.DEVNULL) as server:
        record = record_of(server)
        alice, bob = (mag("keys", "add", name).stdout.strip() for name in ("alice", "bob"))
        body = {"messages": HELLO, "max_tokens": 2}
        with httpx.Client(base_url=record.url, trust_env=False, timeout=120) as http:
            assert http.post("/v1/chat/completions", json=body, headers=bearer(alice)).is_success

        def people(*key):
            status = json.loads(mag("status", "--port", record.port, "--json", *key).stdout)
            return [session["person"] for session in status["sessions"]]

        assert people() == people("--api-key", alice) == ["alice"]
        assert people("--api-key", bob) == []
        mag("keys", "remove", "alice")
        refused = mag("status", "--port", record.port, "--api-key", alice)
        assert "does not accept this key" in refused.stderr
