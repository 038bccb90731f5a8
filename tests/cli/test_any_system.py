"""A first day with mag through the real command, in a way that every system allows."""

import json
import os
import re
import socket
import subprocess

import httpx
import pytest

from mag import paths
from mag.cli import running
from tests.support.processes import MAG, mag, record_of, started, wait_for

PROMPT = "Grüße\n世界"


def piped(content, *arguments):
    command = [*MAG, *map(str, arguments)]
    return subprocess.run(command, input=content, capture_output=True, check=False)


@pytest.fixture
def home(tmp_path, own_home, monkeypatch):
    (folder := tmp_path / "Zoë 王").mkdir()
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(folder))
    for name in ("CLAUDE_CONFIG_DIR", "CODEX_HOME"):
        monkeypatch.delenv(name, raising=False)
    return folder


def test_a_prompt_with_a_mark_and_crlf_gets_the_same_reply(model):
    options = ("run", model, "--max-tokens", 16, "--temperature", 0)
    clean = piped(PROMPT.encode(), *options)
    saved = piped(PROMPT.replace("\n", "\r\n").encode("utf-8-sig"), *options)
    assert clean.returncode == 0 and clean.stdout.decode().strip()
    assert saved.stdout == clean.stdout
    assert len({re.search(rb"\d+ tokens in", run.stderr)[0] for run in (clean, saved)}) == 1


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_a_prompt_in_another_encoding_is_refused(encoding):
    result = piped("Say “hello”".encode(encoding), "run", "model")
    assert result.returncode == 1 and b"save it as UTF-8" in result.stderr


def test_serve_chat_connect_and_stop(model, home):
    with started("serve", model, "--no-tune", stdin=subprocess.DEVNULL) as server:
        record = record_of(server)
        port, messages = ("--port", record.port), [{"role": "user", "content": "word " * 400}]
        with httpx.Client(base_url=record.url, timeout=None, trust_env=False) as http:
            wait_for(lambda: http.get("/v1/models").json()["data"])
            body = {"model": "any", "messages": messages, "max_tokens": 4}
            assert http.post("/v1/chat/completions", json=body).json()["usage"]["total_tokens"]
        assert json.loads(mag("status", "--json", *port).stdout)["models"][0]["state"] == "ready"

        assert piped(PROMPT.encode("utf-8-sig"), "chat", *port, "--max-tokens", 2).returncode == 0
        for encoding in ("utf-16", "utf-16-le"):
            wide = piped("Hi\r\nthere".encode(encoding), "chat", *port, "--max-tokens", 2)
            assert (wide.returncode, wide.stdout) == (1, b"") and b"as UTF-8" in wide.stderr

        (settings := home / ".claude" / "settings.json").parent.mkdir()
        settings.write_bytes(before := '{\r\n  "name": "Zoë"\r\n}\r\n'.encode("utf-8-sig"))
        assert "Zoë 王" in mag("connect", "claude-code", *port).stderr
        assert json.loads(settings.read_bytes())["env"]["ANTHROPIC_BASE_URL"] == record.url
        assert mag("disconnect", "claude-code").returncode == 0 and settings.read_bytes() == before

        assert mag("stop", *port).returncode == 0 and server.wait() == 0
    assert not running.records() and list((paths.cache_dir() / "prefixes").glob("*.prefix"))


def test_launch_starts_a_server_that_outlives_it(model, home, monkeypatch):
    name, script = (
        ("codex.cmd", "@echo %MAG_CODEX_KEY% %*\n@exit /b 3\n")
        if os.name == "nt"
        else ("codex", '#!/bin/sh\necho "$MAG_CODEX_KEY" "$@"; exit 3\n')
    )
    (home / name).write_text(script)
    (home / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{home}{os.pathsep}{os.environ['PATH']}")
    with socket.create_server(("127.0.0.1", 0)) as free:
        monkeypatch.setenv("MAG_PORT", str(free.getsockname()[1]))
    try:
        result = mag("launch", "codex", "--model", model, "--no-tune")
        assert result.returncode == 3, result.stderr
        assert result.stdout.startswith("mag-needs-no-key") and "tiny-llama" in result.stdout
    finally:
        stopped = [mag("stop", "--port", record.port).returncode for record in running.records()]
    assert stopped == [0]
