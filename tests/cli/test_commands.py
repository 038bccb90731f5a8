import json
import os

import pytest

from mag import hardware
from mag.library import STARTER
from tests.support.processes import mag


def assert_one_line_failure(result, cause):
    assert result.returncode != 0 and result.stdout == ""
    assert result.stderr.startswith("mag: ") and result.stderr.count("\n") == 1
    assert cause in result.stderr


@pytest.mark.parametrize("arguments", [["--help"], ["hardware"], ["status"]])
def test_quick_commands_never_import_torch(arguments):
    imports = mag(*arguments, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    names = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    assert "typer" in names and not names & {"torch", "textual"}


def test_models_loads_no_engine_where_no_benchmark_has_run(tmp_path):
    asked = {"PYTHONPROFILEIMPORTTIME": "1", "MAG_HOME": str(tmp_path)}
    imports = mag("models", env=os.environ | asked).stderr
    names = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    assert "mag.library" in names and not names & {"torch", "mag.engine"}


@pytest.mark.parametrize(
    ("line", "word"),
    [
        ("mag doc", "doctor"),
        ("mag serve --dr", "--draft"),
        ("mag --po", "--port"),
        ("mag launch cla", "claude-code"),
        ("mag qwen3.6-35", "qwen3.6-35b-a3b"),
    ],
)
def test_a_shell_completes_commands_flags_agents_and_models(line, word):
    asked = {
        "_MAG_COMPLETE": "complete_bash",
        "COMP_WORDS": line,
        "COMP_CWORD": str(line.count(" ")),
    }
    assert mag(env=os.environ | asked).stdout.split() == [word]


def test_hardware_as_json():
    report = json.loads(mag("hardware", "--json").stdout)
    assert report["cpu"]["usable_threads"] == hardware.usable_threads()
    assert report["memory_limit_bytes"] == hardware.memory_limit()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["stauts"], "did you mean `mag status`"),
        (["missing\x1b[2J.gguf"], "there is no model"),
        (["serve", "--memory", "8"], "--memory must be a size"),
        (["serve", "--colour"], "No such option: --colour"),
        (["run", "model", " "], "the prompt is empty"),
        (["bench", "--depth", "1,x"], "--depth must be"),
        (["tune", "--seconds", "nan"], "--seconds must be"),
        (["stop"], "no server is running"),
    ],
)
def test_a_failure_is_one_line_that_names_the_cause(arguments, cause):
    result = mag(*arguments)
    assert_one_line_failure(result, cause)
    assert "\x1b" not in result.stderr


def test_a_damaged_file_is_refused_by_name(model, tmp_path):
    (tmp_path / "cut.gguf").write_bytes(model.read_bytes()[:20_000])
    assert_one_line_failure(mag("serve", tmp_path / "cut.gguf"), "cut.gguf")


def test_without_a_model_serve_goes_for_the_starter_and_bench_names_it(tmp_path, monkeypatch):
    monkeypatch.setenv("MAG_HOME", str(tmp_path))
    assert_one_line_failure(mag("bench"), STARTER)
    offline = mag("serve")
    assert offline.returncode == 1 and f"mag: cannot download {STARTER}" in offline.stderr


def test_run_prints_the_same_reply_for_an_argument_and_for_stdin(model):
    options = ("--max-tokens", 12, "--temperature", 0)
    typed, piped = mag("run", model, "Hi", *options), mag("run", model, "-", *options, input="Hi")
    assert typed.returncode == 0 and "12 out" in typed.stderr
    assert typed.stdout.strip() and piped.stdout == typed.stdout


def test_bench_prints_an_object_for_each_depth(model):
    result = mag("bench", model, "--depth", "8,40", "--sessions", 2, "--tokens", 4, "--json")
    rows = json.loads(result.stdout)
    assert [(row["depth"], row["sessions"]) for row in rows] == [(8, 2), (40, 2)]
    assert all(row["prefill_tok_s"] > 0 and row["decode_tok_s"] > 0 for row in rows)


def test_bench_refuses_a_depth_past_the_context_before_loading(model):
    assert_one_line_failure(mag("bench", model, "--depth", 99_999), "depth 99999")


def test_tune_compares_the_default_with_the_best(model):
    result = mag("tune", model, "--seconds", 2)
    assert result.returncode == 0, result.stderr
    assert "DEFAULT" in result.stdout and "beat the default" in result.stdout
