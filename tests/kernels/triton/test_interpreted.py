"""The kernels' logic, in Triton's interpreter."""

import pytest
import torch

from mag.kernels.backends.triton.attention import indexer
from mag.kernels.checks.cases import CASES, harness_for, scripts
from mag.kernels.ir import ops, reference
from mag.kernels.ir.graph import Shape
from tests.support import sampler, sparse, steps
from tests.support.mixed_steps import check_mixing, check_sharing
from tests.support.triton import bound_for, check_picking, check_rolling_back


def check(interpreter, name, shape, counts, config=None):
    case = CASES[name]
    config = config or interpreter.candidates(case.op, shape, case.kv)[0]
    assert harness_for(interpreter, case, shape, counts).error(config) < bound_for(case), shape


def short_scripts(interpreter, case):
    """Ops with state cost the interpreter dearly for each token. A GPU runs all of `scripts`."""
    if isinstance(case.op, ops.Embedding):  # a program for each token, which decodes a whole band
        whole = scripts(interpreter, case)
        return [(shape, [[min(n, 19) for n in step] for step in counts]) for shape, counts in whole]
    if not (case.op.recurrent or case.op.find(ops.KVCache)):
        return scripts(interpreter, case)
    long = [[70], [1], [2], [77]] if case.op.recurrent else [[9], [3]]
    return [
        (Shape(2, 8, True, True), [[5, 1], [0, 2]]),
        (Shape(4, 1), [[1, 0, 1], [1, 1, 0], [1, 0, 0]]),
        (Shape(1, 128), long),
        (Shape(2, 32), [[3, 2], [0, 2]]),
    ]


@pytest.mark.parametrize("name", CASES)
def test_a_kernel_matches_its_reference(interpreter, name):
    for shape, counts in short_scripts(interpreter, CASES[name]):
        check(interpreter, name, shape, counts)


@pytest.mark.parametrize("name", ["attention-f16", "attention-k8v4"])
def test_attention_crosses_pages(interpreter, name):
    check(interpreter, name, Shape(1, 128), [[70], [1]])


def test_a_window_goes_round_its_ring_and_its_stage(interpreter):
    check(interpreter, "window-f16", Shape(2, 64), [[64, 1], [63, 0], [2, 2], [64, 0], [1, 1]])


@pytest.mark.parametrize("name", ["window-wide", "sight-step-window"])
def test_short_steps_leave_a_windows_past_behind(interpreter, name):
    check(interpreter, name, Shape(1, 16, True, True), [[16], [15], [16]])


def test_decoding_reads_only_the_window(interpreter):
    check(interpreter, "window-wide", Shape(1, 1), [[1]] * 48, {"warps": 1, "waves": 0})


def test_a_convolution_and_a_scan_carry_on_from_token_to_token(interpreter):
    check(interpreter, "scan-wide", Shape(1, 1), [[1]] * 6)


@pytest.mark.parametrize(
    ("name", "counts", "columns"),
    [
        ("attention-k8v4", [70, 90], 64),
        ("window-shared", [128, 9, 3], 64),
        ("attention-512", [66], 256),
    ],
)
def test_attention_carries_its_result_from_window_to_window(interpreter, name, counts, columns):
    config = {"m": 128, "n": 64, "warps": 4, "stages": 1, "window_kib": 32, "columns": columns}
    check(interpreter, name, Shape(1, 128), [[n] for n in counts], config)  # a page a window


@pytest.mark.parametrize("name", ["attention-wide", "attention-512"])
def test_decoding_attends_over_several_steps_and_splits(interpreter, name):
    warps = CASES[name].op.head_dim // 256  # so that a tile has 16 tokens
    check(interpreter, name, Shape(1, 1), [[1]] * 35, {"warps": warps, "waves": 0})


def test_picking_breaks_ties_and_passes_over_nan(interpreter):
    check_picking(interpreter, 5000)


@pytest.mark.parametrize("name", sampler.SETTINGS)
def test_samples_match_the_reference(interpreter, name):
    sampler.check_samples(interpreter, name, turns=3)


@pytest.mark.parametrize("fill", [torch.nan, torch.inf, -torch.inf])
def test_logits_that_are_not_finite_halt_their_session(interpreter, fill):
    sampler.check_broken_logits(interpreter, fill)


def test_a_model_matches_the_reference(interpreter):
    executor = steps.executor_on(interpreter, "k8v8")
    prefilled = steps.read(executor, steps.TEXT[:20], 20)
    got = torch.cat([prefilled, steps.read(executor, steps.TEXT[20:21], 1)])
    errors = steps.errors(
        got, reference.ReferenceSession("k8v8").forward(steps.GRAPH, steps.TEXT[:21])
    )
    assert errors.median() < 5e-3 and errors[-1] < 5e-3


@pytest.mark.parametrize(("name", "turns"), [("all", 1), ("greedy-penalties", 8), ("plain", 3)])
def test_verified_samples_match_the_reference(interpreter, name, turns):
    sampler.check_verified_samples(interpreter, name, turns)


def test_verifying_rolls_back_every_kind_of_state(interpreter):
    check_rolling_back(interpreter)


def test_a_drafter_goes_on_at_later_positions(interpreter):
    steps.check_drafting_ahead(interpreter, 5e-3)


@pytest.mark.parametrize("name", ["linear-q4k", "attention-k8v4", "delta-wide", "route"])
def test_the_interpreters_shortcuts_change_no_result(interpreter, monkeypatch, name):
    def error():
        config = interpreter.candidates(case.op, shape, case.kv)[0]
        return harness_for(interpreter, case, shape, [[1], [1]]).error(config)

    case, shape = CASES[name], Shape(1, 1)
    quick = error()
    monkeypatch.setattr("tests.support.interpreter._SHORTCUTS", ())
    assert error() == quick


@pytest.mark.parametrize("name", steps.GRAPHS)
def test_chunks_decoding_and_drafts_share_a_step(interpreter, name):
    check_mixing(interpreter, name, 5e-3, long=17)


def test_a_common_prefix_is_read_once(interpreter):
    assert check_sharing(interpreter, CASES["attention-128"]) < bound_for(CASES["attention-128"])


@pytest.mark.parametrize("spoilt", [False, True])
def test_the_indexer_breaks_ties_and_hands_on_a_nan(interpreter, monkeypatch, spoilt):
    monkeypatch.setattr(indexer, "_WARP_RUN", 2)  # so that 128 of 144 blocks are held
    monkeypatch.setattr(indexer, "_SCORE_BYTES", 200_000)  # for three tiles at a time
    sparse.check_choices(interpreter, spoilt)


def test_sparse_attention_reads_only_what_was_chosen(interpreter):
    sparse.check_reading_only_the_chosen(interpreter)


@pytest.mark.parametrize("name", ["sparse-k8v8", "latent-wide"])
def test_attention_by_token_crosses_pages_with_and_without_splits(interpreter, name):
    check(interpreter, name, Shape(1, 128), [[70]])
    config = {"m": 32, "n": 16, "warps": 4, "waves": 64}
    check(interpreter, name, Shape(1, 16), [[16], [16], [5]], config)
