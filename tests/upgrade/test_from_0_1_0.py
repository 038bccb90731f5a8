"""Today's mag in a home that 0.1.0 left, and against its manual. make_home.py saved both."""

import json
import os
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import httpx
import pytest
import typer.main
from typer.testing import CliRunner

from mag import settings
from mag.agents import AGENTS
from mag.cli.app import app
from tests.support import processes
from tests.upgrade import homes, manual
from tests.upgrade.homes import KEY, MODEL

SEEN, MANUAL = (json.loads((homes.SAVED / f"{n}.json").read_bytes()) for n in ("seen", "manual"))


def mag(*arguments):
    """In this process, which is quicker."""
    result = CliRunner().invoke(app, [*map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout) if "--json" in arguments else result.stdout


def users_files(root):
    files = (path for path in (root / "user").rglob("*") if path.is_file())
    return {path.relative_to(root).as_posix(): path.read_bytes().decode() for path in files}


@contextmanager
def serving():
    """Without a model's name, so it takes the last one that was served."""
    with processes.started("serve") as process:
        url, headers = processes.record_of(process).url, {"authorization": f"Bearer {KEY}"}
        with httpx.Client(base_url=url, headers=headers, trust_env=False, timeout=120) as http:
            yield SimpleNamespace(url=url, http=http, process=process)


def test_settings_and_limits_are_there():
    assert settings.load() == settings.Settings(
        **{"device": "cpu", "kv": "k8v4", "quantize": "q4", "draft": "off", "context": 2048},
        **{"memory": 4 << 30, "ram": 0, "disk": 10**9, "api_key": KEY, "port": 0},
        **{"allowed_hosts": ("box.example", "other.example"), "idle": 7200, "tune": False},
    )
    assert mag("limit", "--json").items() >= SEEN["limits"].items()
    changed = mag("limit", "--power", "off", "--json")
    assert changed.items() >= (SEEN["limits"] | {"power": None}).items()


def test_tunings_and_their_export_are_there(root, tmp_path, monkeypatch):
    own, imported = tmp_path / "own.json", tmp_path / "imported.json"
    assert mag("tune", "--export", own, "--json") == {"exported": SEEN["tunings"]}
    monkeypatch.setenv("MAG_HOME", str(tmp_path / "another"))
    mag("tune", "--import", root / "user/tunings.json", "--export", imported)
    old, *new = (json.loads(p.read_bytes()) for p in (root / "user/tunings.json", own, imported))
    results = [[*each["results"][0]["tasks"].values()] for each in (old, *new)]
    assert results[0] == results[1] == results[2] != []


def test_benchmark_runs_are_there(tmp_path):
    runs = mag("bench", "--history", "--json")
    assert [{"id": run["id"], "rows": run["rows"]} for run in runs] == SEEN["runs"]
    mag("bench", "--history", "--export", tmp_path / "runs.md")
    assert (tmp_path / "runs.md").read_text("utf-8").count(MODEL) >= len(runs)


def test_the_download_is_listed_and_can_be_removed(root):
    [path] = (root / "hub").rglob("*.gguf")
    listed = mag("models", "--json")
    assert [each["path"] for each in listed["models"] if each["model"] == MODEL] == [str(path)]
    assert mag("pull", MODEL).strip() == str(path)
    mag("rm", MODEL)
    assert not [*(root / "hub").glob("models--*")]


@pytest.mark.parametrize("since", ["nothing", "an edit", "another connect"])
def test_disconnect_restores_each_agents_files(root, since):
    original = SEEN["agents' files"]
    assert all(users_files(root)[name] != text for name, text in original.items())
    for agent in AGENTS if since == "another connect" else ():
        mag("connect", agent.name)
    for path in (root / name for name in original if since == "an edit"):
        path.write_bytes(path.read_bytes().replace("größer".encode(), b"edited"))
    for agent in AGENTS:
        mag("disconnect", agent.name)
    now = users_files(root)
    assert now.pop("user/.pi/agent/auth.json") == "kept\n"  # which the agent saved under `launch`
    del now["user/tunings.json"]
    if since == "an edit":
        assert all("edited" in text and "mag" not in text for text in now.values())
        assert now.keys() == original.keys()
    else:
        assert now == original
    if since == "nothing":
        assert {(root / name).stat().st_mode & 0o777 for name in original} == {0o644}


def test_every_flag_is_still_there():
    commands = typer.main.get_command(app).commands
    for name, flags in MANUAL["flags"].items():
        assert {f for p in commands[name].params for f in p.opts + p.secondary_opts} >= set(flags)


def test_every_request_gets_its_status_and_all_the_fields_that_it_got():
    with serving() as server:
        assert httpx.get(f"{server.url}/v1/models", trust_env=False).status_code == 401
        [served] = server.http.get("/v1/models").json()["data"]
        assert (served["id"], served["context_length"]) == (MODEL, 2048)
        limits = SEEN["limits"] | {"memory": 4 << 30}  # the setting comes first
        assert server.http.get("/mag/limits").json().items() >= limits.items()
        lost = {}
        for name, request in manual.REQUESTS.items():
            old, new = MANUAL[name], manual.answer_to(server.http, *request)
            lost[name] = set(old["keys"]) - set(new["keys"]), new["status"] - old["status"]
    assert {name: found for name, found in lost.items() if any(found)} == {}


@pytest.mark.skipif("MAG_TEST_THOROUGH" not in os.environ, reason="takes minutes")
@pytest.mark.timeout(1800)
def test_every_command_works_and_prints_all_the_fields_that_it_did(tmp_path, monkeypatch):
    with serving() as server:
        monkeypatch.setenv("MAG_PORT", server.url.rpartition(":")[2])
        for request in manual.REQUESTS.values():
            manual.answer_to(server.http, *request)
        run = partial(processes.mag, input="Hello.", timeout=600)
        places = {"MODEL": MODEL, "URL": server.url, "FOLDER": str(tmp_path), "KEY": KEY}
        lost = {
            line: set(keys) - set(manual.result_of(run, line, **places))
            for line, keys in MANUAL["commands"].items()
        }
        assert processes.mag("stop").returncode == server.process.wait() == 0
    assert {line: keys for line, keys in lost.items() if keys} == {}
