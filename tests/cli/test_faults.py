"""Files that are damaged or cannot be written, and a stop in mid-reply, through the command."""

import json
import logging
import re
import subprocess
import sys

import httpx
import pytest

from mag import cli, paths
from mag.cli import log
from tests.support.disk import disk_full_after
from tests.support.processes import PATIENCE, mag, started


def test_a_full_disk_is_named_and_keeps_the_old_limits(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("MAG_HOME", str(tmp_path))
    mag("limit", "--compute", 60)
    before = (limits := paths.config_dir() / "limits.json").read_bytes()
    monkeypatch.setattr(sys, "argv", ["mag", "limit", "--compute", "50"])
    monkeypatch.setattr(logging, "captureWarnings", lambda _: None)
    with disk_full_after(0), pytest.raises(SystemExit, match="1"):
        cli.main()
    line = f"mag: {limits}: No space left on device; free some of that disk\n"
    assert capsys.readouterr().err == line
    assert set(limits.parent.iterdir()) - {limits.with_suffix(".lock")} == {limits}
    assert limits.read_bytes() == before


def test_damaged_limits_are_named_and_kept(tmp_path, monkeypatch):
    monkeypatch.setenv("MAG_HOME", str(tmp_path))
    damaged = b'{"version": 1, "limits": {"temperature": 70,}}'
    paths.write_atomically(paths.config_dir() / "limits.json", damaged)
    assert re.search(r"limits\.json are ignored .*line 1.*mag limit", mag("limit").stderr)
    result = mag("limit", "--power", 100, "--json")
    assert json.loads(result.stdout)["power"] == 100 and "limits.old.json" in result.stderr
    assert (paths.config_dir() / "limits.old.json").read_bytes() == damaged


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_a_log_that_cannot_be_written_stops_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("MAG_HOME", str(tmp_path))
    monkeypatch.setattr(log, "log_file", lambda: tmp_path / "log")
    (tmp_path / "log").symlink_to("/dev/full")
    with log.open_log() as file:
        assert file.write("a line\n") == 7


def test_a_server_says_once_that_a_file_cannot_be_saved(capsys):
    echo = log._Echo()
    echo.everything = True
    for name in ("mag.kernels.tuner.search", "mag.engine") * 2:
        echo.emit(logging.makeLogRecord({"name": name, "msg": name}))
    assert capsys.readouterr().err.split() == ["mag.kernels.tuner.search", *["mag.engine"] * 2]


def test_a_server_that_can_keep_no_state_serves_and_ends_its_replies_at_sigterm(model, own_home):
    (own_home / "state").touch()
    mag("limit", "--compute", 1)  # so that the reply does not end by itself
    body = {"prompt": "Hi", "stream": True, "max_tokens": 2000, "logit_bias": {"99": 100}}
    with started("serve", model, "--no-tune", stderr=subprocess.PIPE, text=True) as server:
        assert f"`kill {server.pid}`" in server.stderr.readline()
        url = server.stderr.readline().split()[-1] + "/completions"
        with httpx.stream("POST", url, json=body, timeout=PATIENCE, trust_env=False) as reply:
            server.terminate()  # while the model loads, when the engine is slowest to answer
            assert b"cancelled" in reply.read()
        assert server.wait(PATIENCE) == 0
