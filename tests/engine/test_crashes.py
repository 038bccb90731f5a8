"""A real `mag serve` dies, and the next start works."""

import contextlib
import signal
import subprocess
import sys

import httpx
import pytest

from tests.support.engines import words
from tests.support.processes import PATIENCE, record_of

KILLED_IN_A_WRITE = """
import os, signal
pwrite = os.pwrite
os.pwrite = lambda *given: (pwrite(*given), os.kill(os.getpid(), signal.SIGKILL))
"""
FAILING_AT_A_REQUEST = """
from mag.engine.reporting.sessions import SessionTracker
SessionTracker.add = lambda *_: 1 / 0
"""


@contextlib.contextmanager
def serving(model, fault=""):
    command = [sys.executable, "-c", f"{fault}\nfrom mag.cli import main; main()", "serve"]
    command += [model.path, "--device", "cpu", "--port", "0", "--no-tune", "--draft", "off"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            assert any(line.startswith("serving") for line in server.stderr)
            url = record_of(server).url
            with httpx.Client(base_url=url, timeout=PATIENCE, trust_env=False) as http:
                yield server, http
        finally:
            server.kill()


def complete(http):
    body = {"prompt": bytes(words(200)).decode(), "max_tokens": 8, "temperature": 0}
    return http.post("/v1/completions", json=body).json()


def test_a_kill_while_a_prefix_is_written_costs_only_that_prefix(own_home, local_model):
    with serving(local_model("llama"), KILLED_IN_A_WRITE) as (server, http):
        first = complete(http)
        server.terminate()
        assert server.wait(PATIENCE) == -signal.SIGKILL
    assert [path.suffix for path in (own_home / "cache" / "prefixes").iterdir()] == [".partial"]
    with serving(local_model("llama")) as (_, http):
        again = complete(http)
    assert (again["choices"], again["usage"]) == (first["choices"], first["usage"])


@pytest.mark.usefixtures("own_home")
def test_a_fault_in_the_engine_s_thread_reaches_the_client_and_ends_the_server(local_model):
    with serving(local_model("llama"), FAILING_AT_A_REQUEST) as (server, http):
        message = complete(http)["error"]["message"]
        assert message == "the engine failed: internal error (division by zero); restart mag"
        assert server.stderr.read().endswith(f"mag: {message}\n") and server.wait(PATIENCE) == 1
