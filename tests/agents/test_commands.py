import json
import os
import socket
import subprocess
import sys
import tomllib
from contextlib import ExitStack
from pathlib import Path

import pytest

from mag.agents import AGENTS, Target, find, launching
from tests.support.models import tiny_model
from tests.support.processes import PATIENCE
from tests.support.scripted import ScriptedEngine
from tests.support.serving import Served

TARGET = Target("http://127.0.0.1:10100", "mag-model", 32768, "secret")


def mag(*arguments, status=0):
    command = [sys.executable, "-m", "mag", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode == status, done.stderr
    return done


@pytest.fixture
def url():
    with ExitStack() as stack:
        yield Served.start(ScriptedEngine(context=40000), stack, api_key="secret").url


def test_connect_asks_a_remote_server_for_its_model_and_context(home, url):
    assert "--api-key" in mag("connect", "codex", "--url", url, status=1).stderr
    mag("connect", "codex", "--url", f"{url}/v1/", "--api-key", "secret")
    config = tomllib.loads((home / ".codex/config.toml").read_text())
    assert (config["model"], config["model_context_window"]) == ("mag-model", 40000)
    assert config["model_providers"]["mag"]["base_url"] == f"{url}/v1"
    mag("disconnect", "codex")
    assert not list(home.iterdir())


def test_print_gives_the_settings_and_the_tunnel_and_changes_nothing(home, url):
    port = url.rpartition(":")[2]
    done = mag("connect", "hermes", "--print", "--port", port, "--api-key", "secret")
    assert f"ssh -N -L {port}:127.0.0.1:{port} " in done.stdout
    assert "context_length: 40000" in done.stdout and "about 64000" in done.stderr
    assert not list(home.iterdir())


def test_without_a_server_connect_reads_the_models_own_context(home, tmp_path):
    mag("connect", "claude", "--model", tiny_model(tmp_path, context=2048))
    settings = json.loads((home / ".claude/settings.json").read_text())
    assert settings["env"]["CLAUDE_CODE_MAX_CONTEXT_TOKENS"] == "2048"


def test_an_unknown_or_missing_agent_is_named(monkeypatch, tmp_path):
    assert "choose from claude-code" in mag("connect", "emacs", status=1).stderr
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "npm install" in mag("launch", "codex", status=1).stderr


@pytest.mark.parametrize("agent", AGENTS, ids=lambda agent: agent.name)
def test_a_launch_leaves_the_agents_files_alone_and_its_key_off_the_command_line(home, agent):
    plan = launching.prepare(agent, TARGET)
    assert plan.environment and "secret" not in " ".join(plan.arguments)
    assert not list(home.iterdir())


def test_a_launched_agent_still_sees_the_users_other_files_and_settings():
    agent = find("cline")
    (settings := agent.folder() / "settings").mkdir(parents=True)
    (settings / "providers.json").write_text('{"providers": {"other": {}}}')
    (settings / "rules.md").write_text("mine")
    for _ in range(2):
        view = Path(launching.prepare(agent, TARGET).environment[agent.variable]) / "settings"
    assert (view / "rules.md").read_text() == "mine"
    assert len(json.loads((view / "providers.json").read_text())["providers"]) == 2
    assert (settings / "providers.json").read_text() == '{"providers": {"other": {}}}'


def test_launch_starts_a_server_and_hands_over_to_the_agent(home, tmp_path, monkeypatch):
    (program := tmp_path / "opencode").write_text(
        '#!/bin/sh\nprintf "%s\\n" "$OPENCODE_CONFIG_CONTENT" "$@"\nexit 7\n'
    )
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    for name, value in {"MAG_PORT": port, "MAG_TUNE": "off", "MAG_DEVICE": "cpu"}.items():
        monkeypatch.setenv(name, str(value))
    flags = ("--model", tiny_model(tmp_path), "--context", 1024)
    try:
        done = mag("launch", "opencode", *flags, "run", "--flag", "--", "--model=a b", status=7)
    finally:
        mag("stop")
    settings, *arguments = done.stdout.splitlines()
    [model] = json.loads(settings)["provider"]["mag"]["models"].values()
    assert model["limit"]["context"] == 1024 and arguments == ["run", "--flag", "--model=a b"]
