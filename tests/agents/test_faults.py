"""An edit of an agent's files that is cut off, or whose backup is damaged, can still be undone."""

import errno
import itertools
import json
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from mag.agents import Target, find
from mag.agents.connection import connect, disconnect, edited
from tests.support.disk import disk_full_after

PI, TARGET = find("pi"), Target("http://127.0.0.1:10100", "first", 4096)
SETTINGS = '{"defaultModel": "theirs", "theme": "dark"}'


@pytest.fixture
def settings():
    PI.folder().mkdir(parents=True)
    (path := PI.folder() / "settings.json").write_text(SETTINGS)
    return path


@pytest.mark.parametrize("connected", [False, True])
def test_a_connect_that_ends_at_any_write_is_undone(settings, connected):
    for writes in itertools.count():
        if connected:
            connect(PI, TARGET)
        try:
            with disk_full_after(writes):
                connect(PI, replace(TARGET, model="second"))
            break
        except OSError as error:
            assert error.errno == errno.ENOSPC and error.filename.endswith(".json")
        disconnect(PI)
        assert list(PI.folder().iterdir()) == [settings] and settings.read_text() == SETTINGS
    assert writes > 3 and "second" in settings.read_text()


def test_a_connect_that_fills_the_disk_leaves_the_agent_as_it_was(settings):
    for writes in range(4):  # a backup, the record and two files
        with disk_full_after(writes), pytest.raises(OSError, match="No space"):
            connect(PI, TARGET)
        assert edited(PI) == []
        assert list(PI.folder().iterdir()) == [settings] and settings.read_text() == SETTINGS


def test_a_killed_connect_leaves_no_copy_of_the_key_after_a_disconnect(settings):
    code = f"""
import os
from pathlib import Path
from mag.agents import Target, connection, find
rename = Path.replace
Path.replace = lambda a, b: os.kill(os.getpid(), 9) if b.name == "models.json" else rename(a, b)
connection.connect(find("pi"), Target("{TARGET.url}", "first", 4096, "secret"))
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == -signal.SIGKILL
    assert any("secret" in path.read_text() for path in PI.folder().iterdir())
    disconnect(PI)
    assert list(PI.folder().iterdir()) == [settings] and settings.read_text() == SETTINGS


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_text('{"def')])
def test_a_bad_backup_does_not_replace_the_users_file(settings, damage, caplog):
    [backup] = [change.backup for change in connect(PI, TARGET) if change.backup]
    damage(Path(backup))
    disconnect(PI)
    assert json.loads(settings.read_text()) == {"theme": "dark"} and backup in caplog.text
