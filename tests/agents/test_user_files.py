"""`connect` and `disconnect` change a file's content, and nothing else about it."""

import errno
import json
import os
import time
from dataclasses import replace
from pathlib import Path

import pytest

from mag.agents import Target, find
from mag.agents.connection import connect, disconnect

CODEX, OPEN = find("codex"), Target("http://127.0.0.1:10100", "first", 4096)
KEYED = replace(OPEN, api_key="secret")
TEXT = "model = 'theirs'\n"
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give files away")


@pytest.fixture
def config():
    CODEX.folder().mkdir()
    (path := CODEX.folder() / "config.toml").write_text(TEXT)
    path.chmod(0o644)
    return path


def mode(path):
    return path.stat().st_mode & 0o777


@pytest.mark.parametrize("again", [False, True])
@pytest.mark.parametrize("target", [OPEN, KEYED], ids=["open", "keyed"])
@pytest.mark.parametrize("chosen", [0o600, 0o640])
def test_a_mode_that_was_set_while_connected_stays(config, target, chosen, again):
    connect(CODEX, target)
    time.sleep(0.02)  # a tick of the clock that dates files
    config.chmod(chosen)
    if again:
        connect(CODEX, replace(target, model="second"))
    disconnect(CODEX)
    assert (config.read_text(), mode(config)) == (TEXT, chosen)


def test_a_private_file_that_has_gained_a_secret_stays_private(config):
    connect(CODEX, KEYED)
    config.write_text(f"token = 'mine'\n{config.read_text()}")
    disconnect(CODEX)
    assert "mine" in config.read_text() and mode(config) == 0o600


def test_an_untouched_file_gets_its_mode_back_after_two_connects(config):
    for model in ("first", "second"):
        connect(CODEX, replace(KEYED, model=model))
        assert mode(config) == 0o600
    disconnect(CODEX)
    assert mode(config) == 0o644


def test_a_file_with_two_names_keeps_both(config, home):
    (other := home / "dotfiles.toml").hardlink_to(config)
    connect(CODEX, OPEN)
    assert other.samefile(config) and "first" in other.read_text()
    disconnect(CODEX)
    assert other.samefile(config) and other.read_text() == TEXT


def test_a_file_that_is_mounted_into_a_container_is_edited_in_place(config, monkeypatch):
    rename = Path.replace

    def busy(draft, path):
        if path == config:
            raise OSError(errno.EBUSY, os.strerror(errno.EBUSY))
        return rename(draft, path)

    monkeypatch.setattr(Path, "replace", busy)
    connect(CODEX, OPEN)
    assert "first" in config.read_text()
    disconnect(CODEX)
    assert list(CODEX.folder().iterdir()) == [config] and config.read_text() == TEXT


def test_extended_attributes_stay(config):
    try:
        os.setxattr(config, "user.note", b"mine")
    except (AttributeError, OSError):
        pytest.skip("no extended attributes here")
    connect(CODEX, OPEN)
    disconnect(CODEX)
    assert os.getxattr(config, "user.note") == b"mine"


@as_root
def test_under_sudo_files_stay_the_users_and_new_ones_become_theirs(config, home):
    for path in (home, config.parent, config):
        os.chown(path, 1234, 5678)
    connect(CODEX, OPEN)
    connect(find("pi"), OPEN)
    disconnect(CODEX)
    assert {(path.stat().st_uid, path.stat().st_gid) for path in home.rglob("*")} == {(1234, 5678)}


def test_a_provider_that_the_user_has_put_in_clines_one_slot_stays():
    [change] = connect(cline := find("cline"), KEYED)
    data = json.loads((path := Path(change.path)).read_text())
    own = {"settings": {"baseUrl": "https://other.example/v1", "apiKey": "mine"}}
    path.write_text(json.dumps(data | {"providers": {"openai-compatible": own}}))
    disconnect(cline)
    assert json.loads(path.read_text())["providers"] == {"openai-compatible": own}
