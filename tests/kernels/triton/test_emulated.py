"""The CUDA C kernels' logic, built as C++ and run on this CPU."""

import pytest

from mag.kernels.backends.triton.core.cuda_source import CudaLaunch
from mag.kernels.checks.cases import CASES, harness_for
from mag.kernels.ir.graph import Shape
from tests.support.emulated_cuda import run_emulated
from tests.support.mixed_steps import check_sharing
from tests.support.triton import Interpreted, bound_for

ONE, TWO, FEW = (Shape(1, 1), [[1]]), (Shape(2, 1), [[1, 1]]), (Shape(8, 1), [[1, 0, 1]])
SOME, MANY = (Shape(1, 32), [[30]]), (Shape(1, 128), [[70]])
LAYOUTS = "q8 q5 q6m q3k q4k q5k q6k iq4xs nvfp4"


@pytest.fixture
def emulator(interpreter, monkeypatch):
    """It fails a test that launches none of those kernels."""
    launched: list[CudaLaunch] = []
    monkeypatch.setattr(
        "tests.support.triton.run_emulated", lambda it: (launched.append(it), run_emulated(it))
    )
    yield Interpreted(cuda_c=True)
    assert launched


def check(emulator, name, shape, counts, **changes):
    case = CASES[name]
    config = next(c for c in emulator.candidates(case.op, shape, case.kv) if "depth" not in c)
    assert harness_for(emulator, case, shape, counts).error(config | changes) < bound_for(case)


@pytest.mark.parametrize("layout", LAYOUTS.split())
def test_every_kind_of_layout_is_decoded(emulator, layout):
    check(emulator, f"linear-{layout}", *FEW, split=1, kib=30)


@pytest.mark.parametrize("layout", ["q8", "q4k", "q6k", "iq4xs"])
def test_codes_are_multiplied_undecoded(emulator, layout):
    check(emulator, f"linear-{layout}", *ONE)


@pytest.mark.parametrize("name", ["linear-merged", "linear-residual", "experts-k", "delta-wide"])
def test_a_token_of_each_session_matches_its_reference(emulator, name):
    check(emulator, name, *TWO)


@pytest.mark.parametrize(
    ("name", "step", "split"),
    [
        ("linear-merged", SOME, 1),
        ("linear-activated", FEW, 2),
        ("linear-bias", MANY, 1),
        ("linear-residual", MANY, 2),
        ("linear-q4k", MANY, 1),
    ],
)
def test_products_match_their_reference(emulator, name, step, split):
    check(emulator, name, *step, split=split)


@pytest.mark.parametrize(
    ("name", "shape", "counts"),
    [("experts-k", Shape(16, 1), [[1] * 13]), ("experts-relu2", Shape(1, 512), [[150]])],
)
def test_experts_match_their_reference(emulator, name, shape, counts):
    emulator.token_buckets = 32, 512
    check(emulator, name, shape, counts, rows=8 if shape.tokens == 1 else 64)


@pytest.mark.parametrize(
    ("name", "shape", "counts"),
    [
        ("attention-k8v4", Shape(1, 128), [[70], [128], [9]]),
        ("window-wide", Shape(1, 128), [[70], [3]]),
        ("sight-step", Shape(2, 8, True, True), [[5, 1], [0, 8]]),
    ],
)
def test_attention_matches_its_reference(emulator, name, shape, counts):
    check(emulator, name, shape, counts)


def test_a_common_prefix_is_read_once(emulator):
    assert check_sharing(emulator, CASES["attention-128"]) < bound_for(CASES["attention-128"])
