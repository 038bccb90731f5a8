import json
import subprocess
import sys
from dataclasses import replace

import pytest

import mag
from mag.bench import WORKLOADS, Benchmark, Local, history, to_markdown
from tests.support import processes


@pytest.fixture
def job(engine):
    speed = WORKLOADS["speed"]
    return Benchmark(speed, speed.parse({"depth": 16, "tokens": 4}), Local(engine))


def test_a_stored_run_comes_back_with_its_hardware_versions_and_settings(job):
    run = job.run()
    assert history() == history("speed") == [run] and history("prose") == []
    assert run.parameters == {"depth": [16], "sessions": 1, "tokens": 4}
    assert run.setup.hardware["cpu"]["name"] in run.setup.device
    assert run.setup.versions["mag"] == mag.__version__ and "torch" in run.setup.versions
    assert run.setup.settings["kv"] == "k8v8"


def test_damaged_and_newer_files_are_passed_over_and_kept(job, results):
    run = job.run()
    others = ["{", "[]", '{"version": 1}', json.dumps(run.to_json() | {"version": 2})]
    for number, content in enumerate(others):
        (results / f"{number}.json").write_text(content)
    assert history() == [run] and len(list(results.iterdir())) == 5


def test_figures_outlive_a_folder_that_cannot_be_written(job, results):
    results.touch()
    run = job.run()
    assert run.rows and "not stored" in run.notes[-1]


def test_names_stay_text_in_markdown(job):
    run = job.run()
    named = replace(run, setup=replace(run.setup, model="Q4_K|<b>\n\x1b[a](b)"))
    heading, _, titles, *_ = to_markdown([named]).splitlines()
    assert heading == r"## speed: Q4_K\|\<b\>  \[a\](b)"
    assert titles == "| Depth | Sessions | Prefill tok/s | Decode tok/s |"


def test_the_interface_does_not_import_torch():
    code = "import sys, mag.bench as b; b.to_markdown(b.history()); print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


def test_the_command_prints_rows_exports_the_record_and_remembers_it(model, tmp_path):
    report = tmp_path / "report.json"
    sizes = "--depth", 16, "--tokens", 4, "--device", "cpu"
    rows = json.loads(processes.mag("bench", model, *sizes, "--json", "--export", report).stdout)
    assert [list(row) for row in rows] == [["depth", "sessions", "prefill_tok_s", "decode_tok_s"]]
    (record,) = json.loads(report.read_text())
    assert record["version"] == 1 and record["rows"] == rows
    assert record in json.loads(processes.mag("bench", "--history", "--json").stdout)
    assert "name must end in" in processes.mag("bench", model, "--export", "report.txt").stderr
