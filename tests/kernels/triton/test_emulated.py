"""The CUDA C kernels' logic, built as C++ and run on this CPU."""

import pytest
import torch

from mag.kernels.backends.triton.core.cuda_source import CudaLaunch
from mag.kernels.checks.cases import CASES, harness_for
from mag.kernels.ir import ops
from mag.kernels.ir.graph import Graph, Shape
from mag.kernels.ir.ops.examples import wide
from mag.kernels.runtime.executor import Executor
from mag.kernels.runtime.step import Row
from tests.support.emulated_cuda import run_emulated
from tests.support.mixed_steps import check_mixing, check_sharing
from tests.support.sparse import check_short_choices
from tests.support.steps import GREEDY
from tests.support.triton import Interpreted, bound_for

ONE, TWO, FEW = (Shape(1, 1), [[1]]), (Shape(2, 1), [[1, 1]]), (Shape(8, 1), [[1, 0, 1]])
FOUR = Shape(4, 1), [[1, 0, 1, 1]]
SOME, MANY = (Shape(1, 32), [[30]]), (Shape(1, 128), [[70]])
LAYOUTS = "q8 q5 q6m q4k q5k q6k iq4xs nvfp4"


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


@pytest.mark.parametrize(
    ("layout", "step"), [("q8", ONE), ("q4k", FOUR), ("q6k", TWO), ("iq4xs", ONE), ("q5", FOUR)]
)
def test_codes_are_multiplied_undecoded(emulator, layout, step):
    check(emulator, f"linear-{layout}", *step, bands=2, warps=2, runs=2)


@pytest.mark.parametrize("name", ["linear-chain", "linear-norm-groups"])
def test_each_block_works_out_a_prologue(emulator, name):
    check(emulator, name, *FOUR, norm=1, warps=2)


@pytest.mark.parametrize(
    "name", ["linear-router", "linear-beside-top-k", "experts-k", "experts-biased", "delta-wide"]
)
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
    [
        ("experts-k", Shape(16, 1), [[1] * 13]),
        ("experts-biased", Shape(1, 32), [[20]]),
        ("experts-relu2", Shape(1, 512), [[150]]),
    ],
)
def test_experts_match_their_reference(emulator, name, shape, counts):
    emulator.token_buckets = 32, 512
    check(emulator, name, shape, counts, rows=8 if shape.tokens == 1 else 64)


@pytest.mark.parametrize(
    ("name", "shape", "counts"),
    [
        ("attention-k8v4", Shape(1, 128), [[70], [128], [9]]),
        ("sinks", Shape(1, 32), [[30], [9]]),
        ("window-wide", Shape(1, 128), [[70], [3]]),
        ("sight-step", Shape(2, 8, True, True), [[5, 1], [0, 8]]),
        ("attention-wide", Shape(2, 1), [[1, 1], [0, 1]]),
        ("attention-unturned", Shape(1, 1), [[1], [1]]),
    ],
)
def test_attention_matches_its_reference(emulator, name, shape, counts):
    check(emulator, name, shape, counts)


def test_pages_past_the_room_for_expanded_ones_are_decoded(emulator):
    steps = Shape(1, 128), [[128], [75]]
    check(emulator, "attention-128", *steps, least_tiles=1, expanded_kib=3 * 64)


def test_the_delta_rule_carries_its_state_through_chunks_and_steps(emulator):
    emulator.token_buckets = 32, 256
    check(emulator, "delta-wide", Shape(1, 256), [[2], [200], [64]])


def test_chunks_of_several_sessions_share_the_kernels_for_long_steps(emulator):
    check_mixing(emulator, "wide", 2e-2, "k8v8", long=100)


def test_a_common_prefix_is_read_once(emulator):
    assert check_sharing(emulator, CASES["attention-128"]) < bound_for(CASES["attention-128"])


def test_a_radix_select_chooses_the_indexers_blocks(emulator):
    check_short_choices(emulator)


def test_a_block_reads_more_pages_than_its_lanes_have_numbers_for(emulator):
    op, depth = ops.Attention.example(2, 1, 64, 0, False), 35 * 64 + 9
    executor = Executor(emulator, Graph((op,), wide(32)), {}, kv="k8v8", context=4096, slots=1)
    executor.pages.hold(range(36))
    executor.pages.fill_with_noise(36)
    random = torch.Generator().manual_seed(0)
    given = {value: torch.randn(1, 1, value.width, generator=random) for value in op.inputs}

    def result(config):
        executor.tables.open(0, depth, GREEDY)
        executor.tables.map_pages(0, 0, range(35, -1, -1))
        probe = executor.runtime.probe([op], ONE[0], op.inputs, op.outputs, config)
        return probe.run([Row(0, [0], False)], given)[op.out].float()

    portable = result(emulator.candidates(op, ONE[0], "k8v8")[-1])
    for resident in (0, 1):  # one block, and several
        own = result({"resident": resident, "ahead": 2})
        assert (own - portable).norm() < 1e-3 * portable.norm()
