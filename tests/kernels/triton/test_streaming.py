"""Experts behind the GPU's cache give the logits of resident ones, with a cache of any size."""

from itertools import groupby, pairwise

import pytest
import torch

from mag.kernels.backends.triton.driver.compiler import Compiler
from mag.kernels.backends.triton.moe.lookahead import router_of
from mag.kernels.ir import ops
from mag.kernels.ir.control import Sampling
from mag.kernels.ir.graph import Shape, Tracer
from mag.kernels.ir.ops.examples import matrix
from mag.kernels.ir.ops.norm import random_norm
from mag.kernels.ir.reference import ReferenceSession
from mag.kernels.ir.weights import F16, F32, Q4, Q5, Q8
from mag.kernels.runtime.backend import Split
from mag.kernels.runtime.executor import Executor
from mag.kernels.runtime.loading import stand_ins
from mag.kernels.runtime.step import Row
from tests.support.triton import CARDS, TARGETS, Interpreted

EXPERTS, ACTIVE = 8, 2


def moe_graph():
    """Its layers' blobs differ in size."""
    t = Tracer()
    x = t.embed(matrix(F32, 40, 32, gain=6))
    for gate, up, down in ((Q4, Q4, Q5), (None, Q8, Q8), (None, Q4, F16), (None, Q4, Q4)):
        h = t.rms_norm(x, random_norm(32))
        routing = t.route(t.linear(h, matrix(F32, EXPERTS, 32, gain=4), wide=True), ACTIVE)
        stacks = [layout and matrix(layout, EXPERTS, 32, 32) for layout in (gate, up)]
        x = t.add(x, t.experts(h, routing, *stacks, matrix(down, EXPERTS, 32, 32)))
    return t.finish(x, random_norm(32), matrix(F32, 40, 32))


GRAPH = moe_graph()
LAYERS = [op for op in GRAPH.ops if isinstance(op, ops.Experts)]


def executor_on(backend, streamed, missed=0.0, slots=1):
    split = Split(expert_caches={0: backend.expert_cache(LAYERS, "")}) if streamed else None
    if streamed:
        split.expert_caches[0].look_ahead(GRAPH.ops, missed)
    weights = stand_ins(GRAPH)
    return Executor(backend, GRAPH, weights, kv="f16", context=128, slots=slots, split=split)


def logits(executor, tokens):
    executor.tables.open(0, 0, Sampling())
    executor.forward([Row(0, tokens, False)], every_token=True)
    return executor.logits()[0, : len(tokens)].clone()


@pytest.fixture(params=["interpreter", pytest.param("gpu", marks=pytest.mark.gpu)])
def backend(request):
    return request.getfixturevalue(request.param)


def test_any_cache_gives_the_resident_logits(backend):
    resident, streamed = executor_on(backend, False), executor_on(backend, True)
    resident.load()
    streamed.load()
    expert_cache, short, long = streamed.split.expert_caches[0], [3, 9, 30], list(range(40))
    assert expert_cache.least_slots < EXPERTS
    expected = {tuple(t): logits(resident, t) for t in ([3], [9], short, long)}

    def misses(tokens):
        before = expert_cache.counts()[1]
        assert torch.equal(logits(streamed, tokens), expected[tuple(tokens)])
        return expert_cache.counts()[1] - before

    every = len(LAYERS) * ACTIVE
    expert_cache.keep(EXPERTS)
    assert (misses([3]), misses([3])) == (every, 0)
    assert 0 < misses([9]) <= every and misses([3]) == 0
    assert misses(short) == 0  # it is not counted, and admits nothing
    expert_cache._residents[:], expert_cache._places[:] = -1, expert_cache._at_home
    expert_cache._stamps[:, : expert_cache.least_slots] = (
        1  # so that the next experts go above the stages
    )
    assert misses([3]) == every and misses(long) == 0 and misses([3]) < every
    expert_cache.keep(1)
    assert misses([9]) >= every / 2 and misses([9]) == every / 2
    expert_cache.keep(0)
    assert misses([9]) == every


def rightly_guessed(token):
    """By the references: the layers that choose what their router makes of the input before."""
    session = ReferenceSession()
    values, right = session.step(GRAPH.ops, {}, [token]), 0
    for before, layer in pairwise(LAYERS):
        router = router_of(layer, GRAPH.ops)
        guess = router.reference(session, {layer.x: values[before.x]})[router.route.out_ids]
        right += int(guess) in values[layer.ids]
    return right


def test_experts_fetched_on_a_guess_change_no_logit_and_count_as_misses(backend):
    resident, streamed = executor_on(backend, False), executor_on(backend, True, missed=1.0)
    resident.load()
    streamed.load()
    expert_cache, tokens = streamed.split.expert_caches[0], [3, 9, 30]
    expected = {token: logits(resident, [token]) for token in tokens}
    right = [rightly_guessed(token) for token in tokens]
    assert 0 < sum(right) < len(tokens) * (len(LAYERS) - 1)
    expert_cache.keep(ACTIVE + 1)
    for token, count in zip(tokens, right, strict=True):
        expert_cache.empty()
        assert torch.equal(logits(streamed, [token]), expected[token])
        assert expert_cache.counts() == (0, len(LAYERS) * ACTIVE)
        assert expert_cache.fetched_ahead() == count
    for slots in ACTIVE, 1, 0:  # guesses now evict, and a wrong one's slot is filled again at once
        expert_cache.keep(slots)
        for token in tokens[: slots + 1]:
            assert torch.equal(logits(streamed, [token]), expected[token])


def streams_of(executor, shape):
    by_op = [executor.runtime.home.lower([op], shape, op.inputs)[0][0] for op in LAYERS]
    return [[launch for launch in launches if not callable(launch)] for launches in by_op]


@pytest.mark.parametrize("target", TARGETS)
def test_a_guess_is_made_beside_a_fetch_and_its_own_is_awaited_by_the_next(target):
    card = CARDS[target]
    first, second, _, last = streams_of(executor_on(Interpreted(card), True, 1.0), Shape(1, 1))
    for launches in first, second:
        runs = [(aside, [*run]) for aside, run in groupby(launches, lambda launch: launch.aside)]
        assert [(aside, run[-1].variant.name) for aside, run in runs[:4]] == [
            *((0, "admit"), (1, "admit"), (0, "fetch_blobs"), (1, "fetch_blobs"))
        ]
    assert [launch.aside for launch in last[:3]] == [0, -1, 0]
    compiler = Compiler(card.target, 1, lambda _, binary: binary.shared_bytes)
    for launch in [launch for launch in first if launch.aside][-2:]:
        assert not launch.early and compiler.submit(launch.variant).result() <= card.shared_bytes
    compiler.close()


@pytest.mark.parametrize(("missed", "sessions"), [(0.4, 1), (1.0, 8)])
def test_nothing_is_guessed_for_few_misses_or_many_rows(missed, sessions):
    executor = executor_on(Interpreted(CARDS["sm_90"]), True, missed, sessions)
    assert not any(each.aside for op in streams_of(executor, Shape(sessions, 1)) for each in op)


@pytest.mark.parametrize("target", TARGETS)
def test_its_kernels_compile_and_a_long_step_fetches_one_layer_ahead(target):
    card = CARDS[target]
    executor = executor_on(Interpreted(card), True)
    compiler = Compiler(card.target, 1, lambda _, binary: binary.shared_bytes)
    for shape in (Shape(1, 1), Shape(1, 128)):
        by_op = streams_of(executor, shape)
        for launch in by_op[1][:2]:
            assert compiler.submit(launch.variant).result() <= card.shared_bytes
    compiler.close()
    ahead = [[launch.aside for launch in launches[:2]] for launches in by_op]
    assert ahead == [[0, 1], [1, 0], [1, 0], [-1, 0]]
