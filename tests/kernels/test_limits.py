"""`mag doctor` catches planted mistakes: a kernel whose results are a little too large."""

import pytest
import torch

from mag.kernels.backends.cpu.backend import CpuBackend
from mag.kernels.checks import verdicts
from mag.kernels.checks.cases import CASES
from mag.kernels.checks.limits import limit
from mag.kernels.ir.graph import Shape
from mag.kernels.ir.ops import indexer
from mag.kernels.runtime.harness import Harness
from tests.support.backends import VULKAN, opened

NUMERIC = [name for name, case in CASES.items() if case.op.outputs[-1].kind != "index"]
FEW = "linear-q4k", "linear-residual", "attention-128", "norm", "swiglu", "conv"


def passed(backend, names, monkeypatch, mistake):
    """The cases that pass when each float that a kernel adds to its residual is off by a share."""
    distance = Harness._distance

    def planted(harness, held, results):
        wrong = {v: x if v.kind == "index" else x.float() * (1 + mistake) for v, x in held.items()}
        for part in (harness.op, *getattr(harness.op, "gemms", ())):
            for residual in part.epilogue.spanning if hasattr(part, "epilogue") else ():
                for i, result in enumerate(results):
                    if result:
                        given = result[residual]
                        wrong[part.out][i, : len(given)] -= mistake * given
        return distance(harness, wrong, results)

    with monkeypatch.context() as patch:
        patch.setattr(Harness, "_distance", planted)
        patch.setattr(verdicts, "CASES", {name: CASES[name] for name in names})
        patch.setattr(backend, "own_cases", dict)
        patch.setattr(verdicts, "scripts", lambda *_: [(Shape(1, 16), [[5]])])
        patch.setattr(verdicts, "_wrong_samples", lambda _: 1.0)
        found = list(verdicts.verdicts(backend))
    assert [verdict.fault for verdict in found if verdict.fault] == []
    return [verdict.name for verdict in found if verdict.passed and not verdict.rival]


@pytest.mark.parametrize(
    ("activations", "mistake"), [("auto", 0.03), ("auto", -0.03), ("f16", 0.004)]
)
def test_every_cpu_kernel_is_caught(monkeypatch, activations, mistake):
    backend = CpuBackend(activations, threads=1)
    assert passed(backend, NUMERIC, monkeypatch, 0) == NUMERIC
    assert passed(backend, NUMERIC, monkeypatch, mistake) == []


def test_in_float32_a_twentieth_of_a_percent_is_caught(monkeypatch):
    names = [name for name in NUMERIC if CASES[name].kv == "f16"]
    assert passed(CpuBackend("f16", threads=1), names, monkeypatch, 5e-4) == []


@pytest.mark.parametrize(
    "where", ["mlx", "interpreter", VULKAN, pytest.param("gpu", marks=pytest.mark.gpu)]
)
def test_in_float16_half_a_percent_is_caught(monkeypatch, where):
    backend = opened(where)
    assert backend.half == torch.float16
    assert passed(backend, FEW, monkeypatch, 0.005) == []
    exact = (case for case in CASES.values() if not backend.rounds_to_8_bits(case.op, case.kv))
    assert max(limit(backend, case) for case in exact) <= 0.004
    backend.close()


@pytest.mark.parametrize(
    ("got", "passes"),
    [([0, 2], True), ([0, 3], True), ([3, 0], False), ([0, 1], False), ([0, 4], False)],
)
def test_an_indexer_may_turn_only_a_near_tie(got, passes):
    """Block 4 ties with block 2 exactly, and then the earlier one must win."""
    op, want = CASES["indexer"].op, torch.tensor([[0, 2]])
    scores = torch.tensor([[20, 9.9, 10, 9.999, 10, -1]])
    accepted = op.accepted(op.out, torch.tensor([got]), {op.out: want, indexer._SCORES: scores})
    assert accepted.tolist() == [got if passes else [0, 2]]
