"""What someone from Ollama or Docker types first."""

import json
import re
import shutil
import subprocess

import httpx
import pytest
from typer.testing import CliRunner

from mag.cli import log
from mag.cli.app import app
from mag.cli.suggestions import advice
from tests.support.processes import PATIENCE, mag, record_of, started

COMMANDS = [command.name or command.callback.__name__ for command in app.registered_commands]


def test_help_is_a_command():
    assert mag("help").stdout == mag("--help").stdout
    assert mag("help", "logs").stdout == mag("logs", "--help").stdout
    assert "Usage: mag keys add" in mag("help", "keys", "add").stdout
    assert "did you mean `mag serve`?" in mag("help", "srve").stderr


def help_of(*words):
    return CliRunner().invoke(app, [*words, "--help"], prog_name="mag", terminal_width=78).output


@pytest.mark.parametrize("group", [(), ("keys",)])
def test_no_summary_of_a_command_is_cut_at_80_columns(group):
    summaries = help_of(*group).partition("Commands:\n")[2].splitlines()
    assert summaries and all(re.fullmatch(r"  \w+ +[A-Z].*[^.]\.", line) for line in summaries)


@pytest.mark.parametrize("command", [*COMMANDS, "keys add", "keys set"])
def test_help_shows_no_types_and_no_inequalities(command):
    shown = help_of(*command.split())
    assert shown.startswith(f"Usage: mag {command} ")
    assert not re.findall(r"<(?:str|int|float|list|path).*|x[<>]=.*|\{[A-Z]+\}|\[\]", shown)


def test_help_gives_a_range_in_words():
    assert "[at least 1]" in help_of("chat") and "1 to 1024]" in help_of("models")
    assert help_of("serve").startswith("Usage: mag serve [OPTIONS] [MODEL...]\n")


@pytest.mark.parametrize(
    ("typed", "said"),
    [
        ("keys rm ben", "`mag keys` has no command 'rm': did you mean `mag keys remove`?"),
        ("keys ad ben", "`mag keys` has no command 'ad': did you mean `mag keys add`?"),
        ("keys ben", "`mag keys` has no command 'ben': `mag help keys` lists them"),
        ("keys add", "Missing argument 'NAME'; see `mag help keys add`"),
        ("usage --jsno", "No such option: --jsno; did you mean --json?"),
        ("usage --by people", "--by must be person, agent, model or day, not 'people'"),
    ],
)
def test_a_wrong_command_line_gets_a_way_on(typed, said):
    result = mag(*typed.split())
    assert result.returncode == 2 and result.stderr == f"mag: {said}\n"


@pytest.mark.parametrize(
    ("typed", "meant"),
    [("lsit", "list"), ("rnu", "run"), ("log", "logs"), ("PS", "ps"), ("hard", "hardware")],
)
def test_a_typo_is_matched_to_its_command(typed, meant):
    assert advice(typed, COMMANDS) == f"did you mean `mag {meant}`?"


@pytest.mark.parametrize("name", ["qwen3:8b", "coder", "llama", "gemma", "org/model", "phi"])
def test_a_models_name_is_no_typo(name):
    assert advice(name, COMMANDS) is None


@pytest.mark.parametrize("arguments", [["stauts", "--json"], ["stauts", "a", "b"]])
def test_a_typo_is_named_whatever_follows_it(arguments):
    result = mag(*arguments, stdin=subprocess.DEVNULL)
    assert result.returncode == 1 and "did you mean `mag status`?" in result.stderr


def test_words_that_make_no_command_get_a_way_on():
    assert "`mag unload qwen`" in mag("stop", "qwen").stderr
    assert "`mag help` lists them" in mag("frobnicate", "qwen").stderr


def test_a_file_wins_over_the_command_that_it_looks_like(tmp_path):
    (tmp_path / "stats").write_bytes(b"not a model")
    assert "did you mean" not in mag("stats", cwd=tmp_path, stdin=subprocess.DEVNULL).stderr


def test_list_shows_what_is_on_disk_by_a_name_that_runs(model, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    assert "`mag pull" in mag("list").stderr
    (folder := tmp_path / ".cache/llama.cpp").mkdir(parents=True)
    shutil.copy(model, folder)
    (folder / "broken.gguf").write_bytes(b"GGUF")
    [found] = json.loads(mag("list", "--json").stdout)
    assert found["file_bytes"] == model.stat().st_size
    assert mag("ls").stdout.splitlines()[1].split()[:2] == [found["name"], "llama.cpp"]
    assert len(mag("list", "nothing").stdout.splitlines()) == 1
    assert mag("run", found["name"], "--max-tokens", 1, input="Hi").returncode == 0


def test_ps_and_logs_show_the_running_server(model):
    body = {"prompt": "a secret", "max_tokens": 2}
    with started("serve", model, "--no-tune") as server:
        record = record_of(server)
        port = ("--port", record.port)
        with httpx.Client(base_url=record.url, trust_env=False, timeout=PATIENCE) as http:
            http.post("/v1/completions", json=body, headers={"x-mag-agent": "first"})
            assert mag("ps", *port).stdout.splitlines()[1].split()[:2] == ["tiny-llama", "loaded"]
            assert "listening on" in (logged := mag("logs", *port).stdout)
            assert "first" in logged and "secret" not in logged
            with started("logs", "-f", "-n", 1, *port, stdout=subprocess.PIPE, text=True) as tail:
                assert "listening on" not in tail.stdout.readline()
                http.post("/v1/completions", json=body, headers={"x-mag-agent": "second"})
                assert "second" in tail.stdout.readline()


def test_without_a_server_logs_follows_the_file_also_when_it_is_replaced(own_home):
    assert "no server is running" in mag("ps").stderr
    assert "which is empty" in mag("logs").stderr
    with log.open_log() as file:
        file.write("one\ntwo \x1b[2J\n")
    with started("logs", "-f", "-n", 1, stdout=subprocess.PIPE, text=True) as tail:
        assert tail.stdout.readline() == "two ␛[2J\n"
        log.log_file().replace(own_home / "old")
        log.log_file().write_text("three, which is longer than the old file\n")
        assert tail.stdout.readline().startswith("three")
