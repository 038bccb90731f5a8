"""The kernels for real, every candidate of them."""

from contextlib import closing

import pytest
import torch

from mag.kernels.backends.triton.backend import TritonBackend
from mag.kernels.checks.cases import CASES, harness_for, scripts
from mag.kernels.checks.verdicts import verdicts
from mag.kernels.ir import ops, reference
from mag.kernels.ir.graph import Shape
from mag.kernels.ir.ops import Case
from mag.kernels.ir.weights import MXFP4, Q4_K, Q5, Q5_K, Q8
from mag.kernels.memory.pool import Pool
from tests.support import sampler, sparse, steps
from tests.support.mixed_steps import check_mixing, check_sharing
from tests.support.triton import FULL_SIZE, bound_for, check_picking

pytestmark = pytest.mark.gpu

ATTENTION = [name for name, case in CASES.items() if isinstance(case.op, ops.Attention)]


def check_every_candidate(gpu, case, plan):
    trials = []
    for shape, counts in plan:
        harness = harness_for(gpu, case, shape, counts)
        trials += [(harness, config) for config in gpu.candidates(case.op, shape, case.kv)]
    for harness, config in trials:
        harness.compile(config)
    errors = [(harness.error(config), harness.shape, config) for harness, config in trials]
    assert [trial for trial in errors if not trial[0] < bound_for(case)] == []


@pytest.mark.parametrize("name", CASES)
def test_every_candidate_matches_the_reference(gpu, name):
    case = CASES[name]
    larger = [(Shape(16, 1), [[1] * 13] * 2), (Shape(1, 1024), [[700], [333]])]
    if case.op.recurrent or case.op.find(ops.KVCache):
        larger += [(Shape(1, n, True, True), [[n], [1], [n - 1]] * 8) for n in (2, 4, 8)]
        larger += [(Shape(1, 1, verify=True), [[1]] * 6)]
    check_every_candidate(gpu, case, scripts(gpu, case) + larger)


@pytest.mark.parametrize("kind", ["linear", "experts"])
def test_long_loops_on_a_full_card_match_the_reference(gpu, kind):
    """A race between decoding and the tensor cores shows only here."""
    op = (
        ops.Linear.example(Q8, 4100, 2048)
        if kind == "linear"
        else ops.Experts.example(Q4_K, Q4_K, Q5_K, 24, 8, 2048, 512, True)
    )
    check_every_candidate(gpu, Case(op), [(Shape(1, n), [[n - 3], [70]]) for n in (256, 4096)])


@pytest.mark.parametrize(
    "make",
    [
        lambda: ops.Linear.example(Q5, 10304, 2688).normed(),
        lambda: ops.Linear.example(Q4_K, 2688, 4096).normed(),
        lambda: ops.Linear.example(Q8, 2688, 3712),
        lambda: ops.Linear.example(Q8, 320, 8192),
        lambda: ops.Linear.example(Q8, 8192, 320),
        lambda: ops.Experts.example(None, Q5, Q8, 8, 6, 2688, 1856, True),
        lambda: ops.Experts.example(MXFP4, MXFP4, MXFP4, 6, 4, 2880, 2880, True).biased(),
    ],
)
def test_candidates_that_only_real_widths_get_match_the_reference(gpu, make):
    check_every_candidate(gpu, Case(make()), [(Shape(1, 1), [[1]] * 3)])


@pytest.mark.parametrize(
    "make",
    [
        lambda: ops.Linear.example(Q8, 1280, 2048).normed(),
        lambda: ops.Experts.example(Q4_K, Q4_K, Q5_K, 64, 8, 2048, 512, True),
    ],
)
def test_so_do_those_for_sixteen_sessions(gpu, make):
    check_every_candidate(gpu, Case(make()), [(Shape(16, 1), [[1] * 16, [1] * 16])])


@pytest.mark.parametrize("name", ATTENTION)
def test_decoding_attends_over_many_pages(gpu, name):
    case, shape = CASES[name], Shape(1, 1)
    harness = harness_for(gpu, case, shape, [[1]] * 300)
    config = {**gpu.candidates(case.op, shape, case.kv)[0], "waves": 0}  # so that a program loops
    assert harness.error(config) < bound_for(case)


@pytest.mark.parametrize("name", ATTENTION)
def test_verifying_attends_over_many_pages(gpu, name):
    case, shape = CASES[name], Shape(1, 16, True, True)
    harness = harness_for(gpu, case, shape, [[16], [5]] * 20)
    config = {**gpu.candidates(case.op, shape, case.kv)[0], "waves": 0}
    assert harness.error(config) < bound_for(case)


@pytest.mark.parametrize("name", FULL_SIZE)
def test_every_candidate_matches_the_reference_at_a_models_size(gpu, name):
    plan = [
        (Shape(1, 1), [[1]] * 40),
        (Shape(1, 8, True, True), [[5], [8]] * 6),
        (Shape(1, 1024), [[1024], [700], [333]]),
    ]
    check_every_candidate(gpu, FULL_SIZE[name], plan)


@pytest.mark.parametrize("name", ["attention-wide", "window-wide", "window-shared"])
def test_attention_carries_its_result_from_window_to_window(gpu, name):
    case = CASES[name]
    config = {"m": 64, "n": 32, "warps": 4, "stages": 2, "window_kib": 256}
    assert harness_for(gpu, case, Shape(1, 1024), [[700], [333]]).error(config) < bound_for(case)


def test_pages_past_the_room_for_expanded_ones_are_decoded(gpu):
    case, config = FULL_SIZE["qwen-attention"], {"consumers": 2, "expanded_kib": 2500}
    harness = harness_for(gpu, case, Shape(1, 1024), [[1024], [700], [333]])
    assert harness.error(config) < bound_for(case)


@pytest.mark.parametrize("name", sampler.SETTINGS)
def test_samples_match_the_reference(gpu, name):
    sampler.check_samples(gpu, name)


@pytest.mark.parametrize("name", sampler.SETTINGS)
def test_verified_samples_match_the_reference(gpu, name):
    sampler.check_verified_samples(gpu, name)


def test_picking_breaks_ties_and_passes_over_nan(gpu):
    check_picking(gpu, 262_144)


@pytest.mark.parametrize("fill", [torch.nan, torch.inf, -torch.inf])
def test_logits_that_are_not_finite_halt_their_session(gpu, fill):
    sampler.check_broken_logits(gpu, fill)


@pytest.mark.parametrize(("kv", "bound"), [("f16", 5e-3), ("k8v8", 2e-2)])
@pytest.mark.parametrize("chunk", [1, 20, 300])
@pytest.mark.parametrize("fused", [True, False])
def test_a_model_matches_the_reference(gpu, kv, bound, chunk, fused):
    executor = steps.executor_on(gpu, kv)
    if not fused:
        executor.ops.fusions[executor.shapes.holding(1, chunk, True)] = frozenset()
    got = steps.read(executor, steps.TEXT[:600], chunk)
    want = reference.ReferenceSession(kv).forward(steps.GRAPH, steps.TEXT[:600])
    # The median, since rounding may send a token to another expert.
    assert got.isfinite().all() and steps.errors(got, want).median() < bound


@pytest.mark.parametrize("name", steps.GRAPHS)
def test_long_and_short_steps_take_turns(gpu, name):
    steps.check_chunks(gpu, name, 5e-3)


@pytest.mark.parametrize("name", steps.GRAPHS)
def test_verifying_samples_what_plain_steps_do(gpu, name):
    steps.check_verifying(gpu, name)


def test_a_drafter_goes_on_at_later_positions(gpu):
    steps.check_drafting_ahead(gpu, 5e-3)


def test_decoding_feeds_each_sampled_token_back(gpu):
    steps.check_feedback(gpu)


@pytest.mark.parametrize("cause", ["stop", "limit"])
def test_a_halted_session_is_left_alone(gpu, cause):
    steps.check_halting(gpu, cause)


def test_dropped_items_go_back_to_the_driver(gpu):
    arena = gpu.arena(1 << 36)
    pool = Pool(arena, 3 << 20, 1 << 14)
    pool.hold(range(5000, 5100))
    assert pool.view(5000, 100).fill_(7).eq(7).all()

    def used():
        return gpu.process_bytes() or -gpu.free_bytes()

    holding = used()
    pool.clear()
    assert arena.backed_bytes == 0 and holding - used() >= 300 << 20


def test_the_portable_kernels_that_amd_gets_match_the_reference():
    with closing(TritonBackend(0, ptx=False)) as portable:
        assert [verdict for verdict in verdicts(portable) if not verdict.passed] == []


@pytest.mark.parametrize("name", [*steps.GRAPHS, "wide"])
@pytest.mark.parametrize(("kv", "bound"), [("f16", 5e-3), ("k8v8", 2e-2)])
def test_chunks_decoding_and_drafts_share_a_step(gpu, name, kv, bound):
    check_mixing(gpu, name, bound, kv, long=300)


@pytest.mark.parametrize(
    "name", ["attention-f16", "attention-wide", "attention-128", "attention-512"]
)
def test_a_common_prefix_is_read_once(gpu, name, monkeypatch):
    monkeypatch.setattr(gpu, "least_saving", 1)
    assert check_sharing(gpu, CASES[name], pages=40) < bound_for(CASES[name])


@pytest.mark.parametrize("spoilt", [False, True])
def test_the_indexer_chooses_among_more_blocks_than_a_program_holds(gpu, spoilt):
    sparse.check_choices(gpu, spoilt, further=270)


@pytest.mark.parametrize("further", [0, 700])
def test_the_indexer_chooses_in_short_steps(gpu, further):
    sparse.check_short_choices(gpu, further)
