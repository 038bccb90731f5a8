"""The tuner on the CPU backend, with a clock that the test controls."""

import json
from dataclasses import replace

import pytest
import torch

from mag.errors import MagError
from mag.kernels.backends.cpu.backend import CpuBackend
from mag.kernels.checks.cases import harness_for
from mag.kernels.ir import ops
from mag.kernels.ir.graph import Shape
from mag.kernels.ir.weights import F32
from mag.kernels.runtime.harness import Harness
from mag.kernels.tuner import store
from mag.kernels.tuner.search import Tuner
from mag.kernels.tuner.tasks import tasks_of
from tests.support import steps

DEFAULT, SLOW, FAST, WRONG = ({"rank": rank} for rank in range(4))


class Rigged(CpuBackend):
    """Attention has four candidates of known speed, the fastest of which writes nothing."""

    session_buckets, token_buckets = (1,), (16,)
    name_of_device, release = "A device", 1

    @property
    def fingerprint(self):
        return f"{self.name_of_device}, release {self.release}"

    def candidates(self, op, shape, kv):
        return [DEFAULT, SLOW, FAST, WRONG] if isinstance(op, ops.Attention) else [{}]

    def lower(self, op, frame, config):
        real = super().lower(op, frame, super().candidates(op, frame.shape, frame.kv)[0])
        return [(None, 0.1)] if config == WRONG else [(r, self._cost(config)) for r in real]

    def _cost(self, config):
        return {1: 3.0, 2: 0.5}.get(config.get("rank"), 1.0)

    def program(self, launches):
        real = super().program([record for record, _ in launches if record is not None])

        def run():
            real()

        run.cost = sum(cost for _, cost in launches)
        return run

    def seconds(self, program):
        return program.cost * 1e-6

    def bandwidth(self):
        return 1e12


@pytest.fixture
def backend(tmp_path, monkeypatch):
    backend = Rigged("f16", threads=1)  # its kernels are compiled in the shared home
    monkeypatch.setenv("MAG_HOME", str(tmp_path))
    yield backend
    backend.close()


def tuned(backend, **options):
    executor = steps.executor_on(backend, slots=1)
    executor.build(Shape(1, 1))
    tuner = Tuner(executor, **options)
    while tuner.step():
        pass
    return executor, tuner


def choices(executor):
    return [executor.runtime.configs.get(task.key) for task in tasks_of(executor) if task.twins]


def test_the_fastest_correct_candidate_wins_and_changes_no_result(backend, caplog):
    executor, tuner = tuned(backend)
    assert choices(executor) == [FAST, FAST] and "is off by" in caplog.text
    progress = tuner.progress
    assert (progress.state, progress.done) == ("done", progress.total)
    assert all(task.tried == task.candidates for task in progress.tasks)
    plain = steps.read(steps.executor_on(backend, slots=1), steps.TEXT[:5], 1)
    assert steps.read(executor, steps.TEXT[:5], 1).equal(plain)


@pytest.mark.parametrize(("default_scale", "winner"), [(1.0, DEFAULT), (1.005, FAST)])
def test_a_candidate_may_be_a_percent_off_only_if_the_default_nearly_is(
    backend, monkeypatch, default_scale, winner
):
    lower = backend.lower

    def slightly_off(op, frame, config):
        if isinstance(op, ops.Attention) and config in (DEFAULT, FAST):
            op = replace(op, scale=op.scale * (1.01 if config == FAST else default_scale))
        return lower(op, frame, config)

    monkeypatch.setattr(backend, "lower", slightly_off)
    assert choices(tuned(backend)[0]) == [winner, winner]


def test_a_candidate_that_would_take_lasting_memory_is_never_run(backend, monkeypatch):
    compiled, run, error = [], [], Harness.error
    monkeypatch.setattr(Harness, "compile", lambda _, config: compiled.append(config) or [])
    monkeypatch.setattr(Harness, "error", lambda h, config: run.append(config) or error(h, config))
    monkeypatch.setattr(backend, "takes_lasting_memory", lambda _: compiled[-1] in (DEFAULT, FAST))
    executor, tuner = tuned(backend)
    assert choices(executor) == [DEFAULT, DEFAULT] and WRONG in run and FAST not in run
    assert all(task.tried == task.candidates for task in tuner.progress.tasks)


def test_a_fusion_that_loses_is_left_out(backend, monkeypatch):
    """Also by a result that was saved before another fusion existed."""
    lower = backend.lower

    def slow_when_fused(op, frame, config):
        extra = 50 * bool(isinstance(op, ops.GatedDeltaRule) and op.conv)
        return [*lower(op, frame, config), (None, extra)]

    monkeypatch.setattr(backend, "lower", slow_when_fused)
    executor, _ = tuned(backend)
    assert any(isinstance(op, ops.ShortConv) for op in executor.ops.of(Shape(1, 1)))
    assert not any(isinstance(op, ops.RowWise) for op in executor.ops.of(Shape(1, 1)))

    path = store.TuningStore(backend.fingerprint).path
    saved = json.loads(path.read_text())
    dropped = [result["config"].pop("top-k", None) for result in saved["tasks"].values()]
    path.write_text(json.dumps(saved))
    Tuner(later := steps.executor_on(backend, slots=1))
    assert 1 in dropped and later.ops.fusions == executor.ops.fusions


def test_results_are_saved_and_not_measured_again(backend):
    tuned(backend)
    executor = steps.executor_on(backend, slots=1)
    tuner = Tuner(executor)
    assert choices(executor) == [FAST, FAST] and not tuner.step()
    tuner.restart()
    assert tuner.step() and tuner.progress.done == 0
    tuner.close()


def test_saved_results_can_be_ignored(backend):
    tuned(backend)
    executor = steps.executor_on(backend, slots=1)
    assert Tuner(executor, afresh=True).progress.done == 0 and choices(executor) == [None, None]


def test_a_pause_gives_the_trial_up_and_tuning_goes_on_later(backend, monkeypatch):
    closed = []
    monkeypatch.setattr(Harness, "close", lambda harness: closed.append(harness))
    executor = steps.executor_on(backend, slots=1)
    tuner = Tuner(executor)
    while not any(task.tried for task in tuner.progress.tasks):
        tuner.step()
    tuner.pause()
    assert len(closed) == 1 and tuner.progress.done == 0
    while tuner.step():
        pass
    assert choices(executor) == [FAST, FAST]


def test_a_spent_budget_ends_tuning_for_good(backend):
    _, tuner = tuned(backend, seconds=1e-9)
    assert (tuner.progress.state, tuner.progress.done) == ("done", 0)
    assert not Tuner(steps.executor_on(backend, slots=1)).step()


def test_an_older_release_gives_starting_points_to_the_same_device_only(backend):
    tuned(backend)
    backend.release = 2
    executor = steps.executor_on(backend, slots=1)
    assert Tuner(executor).progress.state == "waiting" and choices(executor) == [FAST, FAST]
    backend.name_of_device = "Another device"
    executor = steps.executor_on(backend, slots=1)
    assert Tuner(executor).progress.done == 0 and choices(executor) == [None, None]


@pytest.mark.parametrize("damage", [b"", b"{", b'{"version": 3}', b"\xff" * 9])
def test_a_damaged_file_is_tuned_again(backend, damage):
    tuned(backend)
    store.TuningStore(backend.fingerprint).path.write_bytes(damage)
    assert choices(tuned(backend)[0]) == [FAST, FAST]


def test_exported_results_serve_another_home(backend, tmp_path, monkeypatch):
    tuned(backend)
    count = store.export_to(tmp_path / "shared.json")
    monkeypatch.setenv("MAG_HOME", str(tmp_path / "other"))
    assert store.import_from(tmp_path / "shared.json") == count == 3
    executor = steps.executor_on(backend, slots=1)
    assert not Tuner(executor).step() and choices(executor) == [FAST, FAST]


def test_an_imported_config_that_is_no_candidate_is_ignored(backend, tmp_path):
    tuned(backend)
    store.export_to(path := tmp_path / "shared.json")
    shared = json.loads(path.read_text())
    for result in shared["results"][0]["tasks"].values():
        result["config"] = {"rank": 10**9}
    path.write_text(json.dumps(shared))
    store.import_from(path)
    executor = steps.executor_on(backend, slots=1)
    assert Tuner(executor).progress.done == 0 and choices(executor) == [None, None]


@pytest.mark.parametrize(
    ("content", "cause"), [("[1", "JSON"), ('{"version": 9, "results": []}', "version")]
)
def test_a_bad_import_names_the_cause(tmp_path, content, cause):
    (tmp_path / "bad.json").write_text(content)
    with pytest.raises(MagError, match=f"bad.json is not a file from .*{cause}"):
        store.import_from(tmp_path / "bad.json")


def test_a_close_second_that_is_quicker_in_a_whole_step_wins_on_a_gpu(backend, monkeypatch):
    def cost(config):
        return {1: 0.6, 2: 0.5}.get(config.get("rank"), 1.0)

    def program(launches, plain=backend.program):
        run = plain(launches)
        hindering = [cost for _, cost in launches].count(0.5) * (len(launches) > 12)
        run.cost += hindering
        return run

    monkeypatch.setattr(backend, "_cost", cost)
    monkeypatch.setattr(backend, "program", program)
    assert choices(tuned(backend)[0]) == [FAST, FAST]
    monkeypatch.setattr(backend, "kind", "gpu")
    executor, _ = tuned(backend, afresh=True)
    assert sorted(choices(executor), key=str) == [SLOW, FAST]  # the prefill step has no run-off
    Tuner(later := steps.executor_on(backend, slots=1))
    assert choices(later) == choices(executor)


def test_an_output_of_one_number_is_judged_against_its_usual_size(backend):
    """Or the error of a gate that happens to be near zero would rule a good kernel out."""
    case = ops.Case(ops.Linear.example(F32, 1, 64))
    harness = harness_for(backend, case, Shape(1, 1), [[1]] * 300)
    op, wanted = case.op, [results for _, results in harness._script]
    nearest = min(wanted, key=lambda results: results[0][op.result].abs())
    usual = torch.cat([results[0][op.result] for results in wanted]).square().mean().sqrt()
    assert nearest[0][op.result].abs() < usual / 50
    for off in (0.001, 0.1):
        held = {op.result: nearest[0][op.result][None] + off * usual}
        assert harness._distance(held, nearest) == pytest.approx(off, rel=0.01)
