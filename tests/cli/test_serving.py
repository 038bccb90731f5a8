import json
import socket
import subprocess
import sys

import httpx
import pytest

from mag.cli import running
from tests.support.processes import PATIENCE, Terminal, mag, record_of, started


def ask(url, headers=None):
    body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4}
    options = {"headers": headers, "timeout": PATIENCE, "trust_env": False}
    return httpx.post(f"{url}/v1/chat/completions", json=body, **options).raise_for_status().json()


def test_without_a_terminal_mag_serves_until_stopped_and_remembers_its_model(model):
    with started(model, "--api-key", "k", "--no-tune", stdin=subprocess.DEVNULL) as server:
        record = record_of(server)
        served = ask(record.url, {"Authorization": "Bearer k"})["model"]
        port = ("--port", record.port)
        assert "give --api-key" in mag("status", *port).stderr
        assert (
            len(json.loads(mag("status", *port, "--api-key", "k", "--json").stdout)["sessions"])
            == 1
        )
        assert "1 request" in mag("status", *port, "--api-key", "k").stdout
        assert "already serving" in mag("serve", model, *port).stderr
        assert f"try --port {record.port}" in mag("status").stderr
        assert mag("stop", *port).returncode == 0
        assert server.wait(PATIENCE) == 0 and running.find(record.port) is None
    with started("serve", "--no-tune") as server:
        record = record_of(server)
        assert (
            httpx.get(f"{record.url}/v1/models", trust_env=False).json()["data"][0]["id"] == served
        )
    assert running.find(record.port) is None  # killed, so its record is still there, but stale


def test_a_port_that_another_program_has_is_named(model):
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = other.getsockname()[1]
        result = mag("serve", model, "--port", port)
        assert result.returncode == 1 and str(port) in result.stderr
        assert "another user, MAG_HOME or program" in mag("stop", "--port", port).stderr


def test_the_server_outlives_its_terminal_and_mag_attaches_to_it(model):
    with Terminal(model, "--no-tune") as first:
        first.expect("serving")
        record = record_of(first.process)
        first.hang_up()
        assert ask(record.url, {"User-Agent": "survivor/1.0"})["usage"]["completion_tokens"] > 0
        with Terminal("--port", record.port, "--kv", "f16") as refused:
            refused.expect("--kv cannot change")
        with Terminal("--port", record.port) as second:
            second.expect("survivor")
            second.press("q")
            assert second.wait() == 0
        assert ask(record.url)["choices"]
        assert mag("stop", "--port", record.port).returncode == 0
        assert first.process.wait(PATIENCE) == 0


def test_a_stalled_terminal_holds_up_neither_the_api_nor_a_stop(model):
    with Terminal(model, "--no-tune") as terminal:
        terminal.expect("serving")
        record = record_of(terminal.process)
        terminal.stall()
        terminal.press("23" * 20)
        assert ask(record.url)["choices"]
        terminal.process.terminate()
        assert terminal.process.wait(PATIENCE) == 0


@pytest.mark.skipif(sys.platform != "linux", reason="reads the memory map")
def test_a_first_run_offers_the_starter_without_importing_torch(tmp_path, monkeypatch):
    monkeypatch.setenv("MAG_HOME", str(tmp_path))
    with Terminal() as terminal:
        terminal.expect("Press d to download")
        mapped = [each.path for each in record_of(terminal.process).process().memory_maps()]
        assert not any("libtorch" in path for path in mapped)
        terminal.press("d")
        terminal.expect("cannot download")
        terminal.press("q")
        assert terminal.wait() == 0
        assert not running.records()
