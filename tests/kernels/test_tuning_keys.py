"""Saved tunings outlive renames. The files in tuning_v1 were written by the first release."""

import json
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

import pytest

from mag.formats import open_checkpoint
from mag.formats.encodings import ENCODINGS
from mag.kernels.backends.cpu.backend import CpuBackend
from mag.kernels.checks.cases import CASES
from mag.kernels.ir import ops
from mag.kernels.ir.registry import op_types
from mag.kernels.planning.fusion import FUSIONS
from mag.kernels.runtime.executor import Executor
from mag.kernels.runtime.loading import stand_ins
from mag.kernels.tuner import store
from mag.kernels.tuner.migration import from_v1, with_aliases
from mag.kernels.tuner.search import Tuner, usable
from mag.kernels.tuner.tasks import tasks_of
from mag.library import catalog, stand_in
from mag.models import trace
from tests.support.models import tiny_model

V1 = Path(__file__).with_name("tuning_v1")
SAVED = {json.loads(path.read_text())["fingerprint"]: path for path in V1.glob("v1-*.json")}
CARD = "Described card, release 1"  # its results are for these families, on sm_90
FAMILIES = "qwen35moe", "gemma4", "nemotron_h_moe", "lfm2"
[CPU] = SAVED.keys() - {CARD}  # from `mag tune` on the first of them


def executor_of(backend, graph, context, slots):
    return Executor(backend, graph, stand_ins(graph), kv="k8v4", context=context, slots=slots)


def described_card():
    """The old results name Triton's kernels, few of which compete where there is CUDA C."""
    pytest.importorskip("triton")
    from tests.support.triton import CARDS, Interpreted

    return Interpreted(CARDS["sm_90"]._replace(cuda_c=False))


def unused(results, tasks):
    """The keys of kernels' results that no task takes up. The old fusions exist no more."""
    kernels = (key for key in results if " fusions " not in key)
    return [
        key
        for key in kernels
        if not any(usable(with_aliases({key: results[key]}), t) for t in tasks)
    ]


@pytest.fixture(scope="module")
def graphs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return [trace(open_checkpoint(tiny_model(folder, family))).graph for family in FAMILIES]


@pytest.fixture(scope="module")
def cpu():
    backend = CpuBackend(threads=1)
    yield backend
    backend.close()


@pytest.fixture(params=["in the data folder", "imported"])
def old_results(request, cpu, tmp_path, monkeypatch):
    monkeypatch.setenv("MAG_HOME", str(tmp_path))
    if request.param == "imported":
        assert store.import_from(V1 / "export.json") == 119
    else:
        shutil.copytree(V1, store.TuningStore(CARD).path.parent)


def test_every_old_key_finds_its_task(old_results, graphs):
    tasks = [t for graph in graphs for t in tasks_of(executor_of(described_card(), graph, 32, 1))]
    results = store.TuningStore(CARD).load().tasks
    assert len(results) == len(json.loads(SAVED[CARD].read_text())["tasks"]) > 50
    assert unused(results, tasks) == []


def test_an_old_tuning_is_applied_and_not_measured_again(old_results, graphs, cpu, monkeypatch):
    monkeypatch.setattr(CpuBackend, "fingerprint", CPU)
    executor = executor_of(cpu, graphs[0], 64, 16)
    progress = Tuner(executor).progress
    saved = json.loads(SAVED[CPU].read_text())["tasks"]
    old = [result for key, result in saved.items() if " fusions " not in key]
    assert (progress.done, progress.total) == (len(old), len(saved))
    assert sorted(map(repr, executor.runtime.configs.values())) == sorted(
        repr(r["config"]) for r in old
    )


def test_old_results_are_starting_points_for_a_later_release(old_results):
    later = store.TuningStore("Described card, release 2")
    assert later.starting_points() == store.TuningStore(CARD).load().tasks != {}


def test_old_files_are_kept_as_they_are_and_exported_once(tmp_path, monkeypatch):
    monkeypatch.setenv("MAG_HOME", str(tmp_path))
    saved = store.TuningStore(CARD)
    shutil.copytree(V1, saved.path.parent)
    old = saved.load().tasks
    saved.add({"new": next(iter(old.values()))})
    assert saved.load().tasks.keys() == {*old, "new"} and saved.path.name.startswith("v2-")
    assert all(p.read_bytes() == (saved.path.parent / p.name).read_bytes() for p in V1.iterdir())
    assert store.export_to(tmp_path / "all.json") == 119 + 1


def test_old_results_from_a_gpu_find_their_tasks():
    [old] = store.TuningExport.model_validate_json((V1 / "h100.json").read_bytes()).results
    assert len(old.tasks) == 17
    entry = catalog.entries()["qwen3.6-35b-a3b"]
    graph = trace(stand_in._outline(entry, ENCODINGS["Q4_K"], "none")).graph
    backend = described_card()
    backend.token_buckets = 32, 256, 1024, 4096
    assert unused(old.tasks, tasks_of(executor_of(backend, graph, 4096, 16))) == []


@pytest.mark.parametrize("key", ["", "1x1 Later(x=h4)", "1x1 Linear(later=h4)", "))", "a=b"])
def test_a_key_that_cannot_be_translated_is_kept(key):
    assert from_v1(key) == key


def test_a_key_survives_a_rename_and_a_new_field_with_a_default():
    @dataclass(frozen=True, eq=False)
    class Renamed(ops.Op):
        output: ops.Value
        hidden: ops.Value
        place: int
        later: int = 0

        tag = "gather-row"

    op = replace(CASES["last"].op, row=2)
    renamed = Renamed(op.out, op.x, op.row)
    assert renamed.tuning_key("f16") == op.tuning_key("f16") == "gather-row(0=f96s 1=f96 2=2)"
    assert replace(renamed, later=1).tuning_key("f16") != op.tuning_key("f16")


def test_tags_are_distinct_and_fusions_keep_the_names_that_files_hold():
    tags = [kind.tag for kind in (*op_types(), *ops.OpPart.__subclasses__())]
    assert len(set(tags)) == len(tags)
    assert {"epilogue", "merge", "chain", "prologue", "conv", "top-k"} <= set(FUSIONS)
