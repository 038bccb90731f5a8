"""The Metal kernels: on a Mac themselves, and elsewhere their sources as C++, through a shim."""

import logging
import shutil
from contextlib import closing
from functools import partial

import mlx.core as mx
import pytest
import typer

from mag.cli import doctor
from mag.kernels.backends.mlx import metal
from mag.kernels.backends.mlx.backend import MlxBackend
from mag.kernels.checks import verdicts
from mag.kernels.checks.cases import CASES, harness_for
from mag.kernels.ir import ops, reference
from mag.kernels.ir.graph import Shape
from mag.kernels.runtime.step import Row, task_key
from mag.kernels.tuner.search import Tuner
from tests.kernels.mlx import shim
from tests.support.steps import GRAPHS, TEXT, errors, executor_on, read

GRAPH = GRAPHS["windowed"]
DECODE = Shape(2, 1), [[1, 1], [0, 1], [1, 1]]
VERIFY = Shape(2, 4, True, True), [[3, 2], [0, 4]]


@pytest.fixture(scope="module")
def define(tmp_path_factory):
    if mx.metal.is_available():
        return mx.fast.metal_kernel
    if not shutil.which("c++"):
        pytest.skip("needs a C++ compiler")
    return partial(shim.metal_kernel, tmp_path_factory.mktemp("metal"))


def backend_with(define):
    """The shim works on the numbers at once, so it cannot be traced."""
    return MlxBackend(dtype=mx.float32, kernels=metal.MetalKernels(define))


@pytest.mark.parametrize(
    ("name", "choice", "scripts"),
    [
        ("attention-k8v4", 1, [DECODE, VERIFY]),
        ("attention-k8v4", -1, [DECODE]),
        ("attention-wide", 1, [DECODE]),
        ("attention-k8v8", 3, [DECODE]),
        ("attention-f16", 2, [DECODE]),
        ("delta-tiled", 1, [DECODE, VERIFY]),
        ("delta-wide", -1, [DECODE]),
        ("scan", 1, [DECODE, VERIFY]),
        ("scan-wide", 2, [DECODE]),
    ],
)
def test_a_kernel_matches_its_reference(define, name, choice, scripts):
    backend, case = backend_with(define), CASES[name]
    for shape, counts in scripts:
        config = backend.candidates(case.op, shape, case.kv)[choice]
        with closing(harness_for(backend, case, shape, counts)) as harness:
            assert config and harness.error(config) < (1e-3 if "attention" in name else 1e-5)


def tuned(backend):
    """An executor with saved results that name the first Metal kernel of each op."""
    executor, shape = executor_on(backend, "k8v4", graph=GRAPH), Shape(1, 1)
    for op in executor.ops.of(shape):
        for config in backend.candidates(op, shape, "k8v4")[1:2]:
            executor.runtime.configs[task_key(op, shape, "k8v4")] = config
    return executor


def worst_of_queued_steps(executor):
    read(executor, TEXT[:61], 61)
    flights = []
    for token in TEXT[61:67]:
        executor.forward([Row(0, [token])])
        flights.append(executor.logits()[0].clone())
        executor.sample()
    want = reference.ReferenceSession("k8v4").forward(GRAPH, TEXT[:67])[61:]
    return max(errors(got, each) for got, each in zip(flights, want, strict=True))


def in_use(executor):
    return {type(op) for op in executor._built[Shape(1, 1), None].program.configs}


def test_queued_steps_run_on_the_kernels(define):
    executor = tuned(backend_with(define))
    assert worst_of_queued_steps(executor) < 5e-3
    assert in_use(executor) == {ops.Attention, ops.SelectiveScan}


def test_a_kernel_that_is_wrong_or_does_not_compile_is_never_used(define, caplog):
    def spoilt(name, source, **options):
        if name == "mag_attention":  # right until a session has a second page
            return define(name=name, source=source.replace("+ first / PAGE]", "]"), **options)

        def refuse(**arguments):
            raise RuntimeError("Unable to build metal library from source")

        return refuse

    executor = tuned(backend_with(spoilt))
    with caplog.at_level(logging.WARNING):
        assert worst_of_queued_steps(executor) < 5e-3
    assert not in_use(executor)
    assert "is off by" in caplog.text and "Unable to build" in caplog.text


def test_the_doctor_runs_every_candidate_and_names_a_wrong_one(define, monkeypatch, capsys):
    def spoilt(name, source, **options):
        kernel = define(name=name, source=source, **options)

        def call(template, **arguments):
            results = kernel(template=template, **arguments)
            return [2 * each for each in results] if ("ROWS", 8) in template else results

        return call

    backend, case = backend_with(spoilt), CASES["scan"]
    monkeypatch.setattr("mag.kernels.backends.select.open_backend", lambda *_: backend)
    monkeypatch.setattr(verdicts, "CASES", {"scan": case})
    monkeypatch.setattr(verdicts, "scripts", lambda *_: [DECODE])
    with pytest.raises(typer.Exit) as ended:
        doctor.doctor(device="mlx", activations=None)
    out, total = capsys.readouterr().out, 2 + len(metal.candidates(case.op, DECODE[0]))
    assert ended.value.exit_code == 1 and f"{total - 1} of {total} cases match" in out
    assert "scan in Metal, rows=8 simds=2: off by" in out and "mag still serves" in out


def test_the_tuner_tries_the_kernels_and_applies_a_winner(define, monkeypatch):
    backend, candidates = backend_with(define), metal.candidates
    monkeypatch.setattr(
        metal, "candidates", lambda op, shape: candidates(op, shape)[: shape == Shape(1, 1)]
    )

    def rival_wins(*_):
        yield from ()
        return 0.5, True

    monkeypatch.setattr("mag.kernels.tuner.trial.race", rival_wins)
    executor = executor_on(backend, "k8v4", graph=GRAPH)
    tuner = Tuner(executor, 1e6, afresh=True)
    while tuner.step():
        pass
    assert [task.tried for task in tuner.progress.tasks] == [2, 2]
    assert worst_of_queued_steps(executor) < 5e-3
    assert in_use(executor) == {ops.Attention, ops.SelectiveScan}
