"""Installs the real agents, and runs each through a task that needs one tool call.

    MAG_TEST_AGENTS=1 pytest -m agents tests/agents

Installing needs npm's and PyPI's registries, and micromamba for Node. Installs are kept
in MAG_TEST_AGENTS_DIR. Each task runs in a network namespace that has only loopback.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import platformdirs
import pytest

from mag.agents import AGENTS, find
from tests.support.models import GRANITE, SMOLVLM, real_model
from tests.support.vision import tiny_vision_model

pytestmark = [
    pytest.mark.agents,
    pytest.mark.timeout(3600),
    pytest.mark.skipif(os.environ.get("MAG_TEST_AGENTS") != "1", reason="set MAG_TEST_AGENTS=1"),
]

PACKAGES = {
    "claude-code": "@anthropic-ai/claude-code@2.1.358",
    "codex": "@openai/codex@0.177.3",
    "opencode": "opencode-ai@1.19.5",
    "pi": "@mariozechner/pi-coding-agent@0.73.1",
    "oh-my-pi": "@oh-my-pi/pi-coding-agent@18.2.3",
    "cline": "cline@3.0.76",
    "hermes": "hermes-agent==0.19.0",
    "openclaw": "openclaw@2026.9.6",
    "bun": "bun@1",  # which Oh My Pi runs on
}
RUNTIMES = {"node": "nodejs=24.14", "node26": "nodejs>=26.1"}
ROOT = Path(__file__).parents[2]
INSTALLS = Path(
    os.environ.get("MAG_TEST_AGENTS_DIR") or platformdirs.user_cache_path("mag-test-agents")
)
OUTSIDE = dict(os.environ)  # with the user's home, where installers find their settings


def ensure(program, *commands, path=""):
    if not program.exists():
        for command in commands:
            environment = OUTSIDE | {"PATH": path + OUTSIDE["PATH"]}
            subprocess.run([str(part) for part in command], check=True, env=environment)
    return program.parent


def runtime(name):
    create = ["micromamba", "create", "-yq", "-c", "conda-forge", "-p", INSTALLS / name]
    return ensure(INSTALLS / name / "bin/node", [*create, RUNTIMES[name]])


def install(name):
    """The folders for the agent's PATH."""
    folder, command = INSTALLS / name, name if name == "bun" else find(name).command
    if name == "hermes":
        pip = [folder / "bin/pip", "install", "-q", PACKAGES[name]]
        return [ensure(folder / "bin" / command, [sys.executable, "-m", "venv", folder], pip)]
    node = runtime("node26" if name == "openclaw" else "node")
    npm = ["npm", "install", "--no-audit", "--no-fund", "--prefix", folder, PACKAGES[name]]
    programs = ensure(folder / "node_modules/.bin" / command, npm, path=f"{node}:")
    return [programs, node, *(install("bun") if name == "oh-my-pi" else [])]


def run_task(home, name, way, word, model=""):
    return run_apart(home, "agent_task", name, way, word, str(model))


def run_apart(home, script, name, *arguments):
    if not shutil.which("unshare"):
        pytest.skip("needs Linux's unshare")
    environment = {
        "HOME": str(home),
        "PATH": ":".join([*map(str, install(name)), "/usr/bin", "/bin"]),
        "LANG": "C.UTF-8",
        "PYTHONPATH": str(ROOT),
    }
    task = [sys.executable, "-m", f"tests.support.{script}", name, *arguments]
    (project := home.parent / "project").mkdir(exist_ok=True)
    done = subprocess.run(
        [
            "unshare",
            "--map-root-user",
            "--net",
            "--pid",
            "--fork",
            "--kill-child",
            "--mount-proc",
            *task,
        ],
        env=environment,
        cwd=project,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-4000:]
    return json.loads(done.stdout)


@pytest.mark.parametrize("name", [agent.name for agent in AGENTS])
def test_an_agent_calls_a_tool_and_reports_its_result(home, name):
    """It is launched second, so that its folder has what an earlier run leaves there."""
    for way, word in (("connect", "marigold"), ("launch", "larkspur")):
        seen = run_task(home, name, way, word)
        assert f"The note says {word}" in seen["output"], seen
        assert seen["status"] == 0 and seen["agents"] == [name]
        assert seen["warnings"] == []  # so each of its tools' schemas was enforced in full
        first, second = seen["turns"][:2]
        assert second["shared"] >= first["last_message"]


def test_pi_reads_a_file_with_real_granite(home, monkeypatch):
    """Pi sends no temperature, and so small a model sometimes draws the wrong tool."""
    monkeypatch.setenv("HOME", OUTSIDE["HOME"])  # for the cache of downloaded models
    (greedy := home.parent / "granite").mkdir()
    (greedy / "generation_config.json").write_text('{"do_sample": false}')
    for file in real_model(GRANITE).iterdir():
        if not (greedy / file.name).exists():
            (greedy / file.name).symlink_to(file)
    seen = run_task(home, "pi", "connect", "marigold", greedy)
    assert seen["status"] == 0 and "marigold" in seen["output"], seen


@pytest.mark.parametrize("name", [agent.name for agent in AGENTS])
def test_a_picture_that_an_agents_tool_opens_reaches_the_model(home, name):
    model, _ = tiny_vision_model(home.parent / "model", "qwen35", context=262144)
    seen = run_apart(home, "agent_picture", name, str(model), "")
    assert seen["status"] == 0 and seen["differences"], seen
    assert max(seen["differences"]) < 4  # some agents save it again as a JPEG


def test_pi_reads_a_picture_with_real_smolvlm(home, monkeypatch):
    monkeypatch.setenv("HOME", OUTSIDE["HOME"])
    seen = run_apart(home, "agent_picture", "pi", str(real_model(SMOLVLM)), "answers")
    assert seen["status"] == 0 and "42" in seen["output"], seen
