"""Experts behind the GPU's cache give the logits of resident ones, with a cache of any size."""

import pytest
import torch

from mag.kernels.backends.triton.driver.compiler import Compiler
from mag.kernels.ir import ops
from mag.kernels.ir.control import Sampling
from mag.kernels.ir.graph import Shape, Tracer
from mag.kernels.ir.ops.examples import matrix
from mag.kernels.ir.ops.norm import random_norm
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


def executor_on(backend, streamed):
    split = Split(expert_caches={0: backend.expert_cache(LAYERS, "")}) if streamed else None
    return Executor(backend, GRAPH, stand_ins(GRAPH), kv="f16", context=128, slots=1, split=split)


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


@pytest.mark.parametrize("target", TARGETS)
def test_its_kernels_compile_and_a_long_step_fetches_one_layer_ahead(target):
    card = CARDS[target]
    executor = executor_on(Interpreted(card), True)
    compiler = Compiler(card.target, 1, lambda _, binary: binary.shared_bytes)
    for shape in (Shape(1, 1), Shape(1, 128)):
        by_op = [executor.runtime.home.lower([op], shape, op.inputs)[0][0] for op in LAYERS]
        for launch in by_op[1][:2]:
            assert compiler.submit(launch.variant).result() <= card.shared_bytes
    compiler.close()
    ahead = [
        [launch.aside for launch in launches if not callable(launch)][:2] for launches in by_op
    ]
    assert ahead == [[0, 1], [1, 0], [1, 0], [-1, 0]]
