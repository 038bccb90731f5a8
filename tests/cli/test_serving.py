import json
import socket
import subprocess
import sys

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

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
        record = first.server()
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
        record = terminal.server()
        terminal.stall()
        terminal.press("23" * 20)
        assert ask(record.url)["choices"]
        terminal.process.terminate()
        assert terminal.process.wait(PATIENCE) == 0 and record.process() is None


def test_quitting_gives_the_shell_back_while_a_reply_goes_on(model, own_home):
    mag("limit", "--compute", 1)  # so that the reply does not end by itself
    body = {"prompt": "Hi", "stream": True, "max_tokens": 1000, "ignore_eos": True}
    with Terminal(model, "--no-tune") as terminal:
        terminal.expect("serving")
        record = terminal.server()
        options = {"json": body, "timeout": PATIENCE, "trust_env": False}
        with httpx.stream("POST", f"{record.url}/v1/completions", **options) as reply:
            terminal.expect("decode")
            terminal.press("q")
            terminal.expect("cuts off 1 running request")
            terminal.press("\r")
            assert terminal.wait() == 0
            terminal.expect(f"`mag stop --port {record.port}` ends it")
            terminal.hang_up()
            assert record.process().terminal() is None
            mag("limit", "--compute", "off", "--port", record.port)
            assert b'"finish_reason":"length"' in reply.read()
        assert mag("stop", "--port", record.port).returncode == 0 and record.process() is None


@pytest.mark.parametrize(
    ("end", "status", "words"),
    [("terminate", 0, "the server has stopped"), ("kill", 1, "ended by signal 9")],
)
def test_the_workbench_ends_with_the_server_that_it_started(end, status, words, own_home):
    with Terminal() as terminal:
        terminal.expect("Press d to download")
        getattr(terminal.server().process(), end)()
        terminal.expect(words)
        assert terminal.wait() == status


@pytest.mark.skipif(sys.platform != "linux", reason="reads the memory map")
def test_a_first_run_offers_the_starter_without_importing_torch(tmp_path, monkeypatch):
    monkeypatch.setenv("MAG_HOME", str(tmp_path))
    with Terminal() as terminal:
        terminal.expect("Press d to download")
        mapped = [each.path for each in terminal.server().process().memory_maps()]
        assert not any("libtorch" in path for path in mapped)
        terminal.press("d")
        terminal.expect("cannot download")
        terminal.press("q")
        terminal.expect("Stop it")
        terminal.press("s")
        assert terminal.wait() == 0
        assert not running.records()


def test_limits_are_set_three_ways_remembered_and_shown(model, own_home):
    assert "from the next start" in mag("limit", "--compute", "60").stderr
    assert "from 1 to 100" in mag("limit", "--compute", "0").stderr
    with started("serve", model, "--no-tune") as server:
        url = record_of(server).url
        with httpx.Client(base_url=url, trust_env=False, timeout=PATIENCE) as http:
            assert http.get("/mag/limits").json()["compute"] == 60
            changed = http.post("/mag/limits", json={"compute": None, "memory": "2GiB"}).json()
            assert (changed["compute"], changed["memory"]) == (100, 2 << 30)
            assert http.post("/mag/limits", json={"compute": 50, "power": "x"}).status_code == 400
            assert "70°C" in mag("limit", "--url", url, "--temperature", "70").stdout
            assert "compute 100% · temperature 70°C" in mag("status", "--url", url).stdout
            ask(url, {"x-mag-agent": 'a"b\\'})
            families = text_string_to_metric_families(http.get("/metrics").text)
            samples = {sample.name: sample for family in families for sample in family.samples}
            status = http.get("/mag/status").json()
        assert samples["mag_output_tokens_total"].value == status["totals"]["output_tokens"] > 0
        assert samples["mag_session_context_tokens"].labels["agent"] == 'a"b\\'
        assert samples["mag_limit_temperature_celsius"].value == 70
        assert "mag_limit_power_watts" not in samples
        with Terminal("--url", url) as attached:
            attached.expect("70°C")
    assert json.loads(mag("limit", "--json").stdout)["memory"] == 2 << 30


def test_a_start_that_fails_behind_the_first_frame_ends_with_its_reason():
    with Terminal("no/such/file.gguf") as terminal:
        terminal.expect("there is no model")
        assert terminal.wait() == 1
