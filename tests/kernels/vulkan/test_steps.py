"""Whole steps through the executor."""

import pytest
import torch

from mag.kernels.ir import reference
from mag.kernels.ir.graph import Shape
from tests.kernels.triton.test_streaming import ACTIVE, EXPERTS, LAYERS, executor_on, logits
from tests.support import not_finite, steps
from tests.support.backends import VULKAN_WHOLE
from tests.support.mixed_steps import check_mixing

pytestmark = pytest.mark.vulkan
BOUND = 1e-2
GRAPHS = [
    pytest.param(name, marks=() if name in ("hybrid", "windowed") else VULKAN_WHOLE)
    for name in steps.GRAPHS
]


@pytest.mark.parametrize("kv", ["f16", "k8v8"])
def test_a_model_matches_the_reference(backend, kv):
    got = steps.read(steps.executor_on(backend, kv), steps.TEXT[:150], 32)
    want = reference.ReferenceSession(kv).forward(steps.GRAPH, steps.TEXT[:150])
    # The median, since rounding may send a token to another expert.
    assert got.isfinite().all() and steps.errors(got, want).median() < BOUND


def test_decoding_feeds_each_sampled_token_back(backend):
    steps.check_feedback(backend)


@pytest.mark.parametrize("cause", ["stop", "limit"])
def test_a_halted_session_is_left_alone(backend, cause):
    steps.check_halting(backend, cause)


@pytest.mark.parametrize("name", GRAPHS)
def test_verifying_drafts_gives_the_tokens_of_plain_steps(backend, name):
    steps.check_verifying(backend, name)


@pytest.mark.parametrize("name", GRAPHS)
def test_long_and_short_steps_may_alternate(backend, name):
    steps.check_chunks(backend, name, BOUND)


@pytest.mark.parametrize("name", GRAPHS)
def test_chunks_decoding_and_drafts_share_a_step(backend, name):
    check_mixing(backend, name, BOUND)


def test_a_drafter_reads_the_past_and_runs_ahead(backend):
    steps.check_drafting_ahead(backend, BOUND)
    steps.check_block_sees_the_past(backend, BOUND)


def test_a_spoilt_session_ends_alone_and_leaves_nothing_behind(backend):
    not_finite.check_sessions(backend, "hybrid")


def test_a_step_is_one_command_buffer_unless_it_could_pass_for_a_hang(backend, monkeypatch):
    def submitted():
        executor = steps.executor_on(backend)
        found = steps.read(executor, steps.TEXT[:20], 20)
        forward = executor._built[Shape(1, 32, True), None]._programs[0]
        return len(forward._buffers), found

    count, whole = submitted()
    monkeypatch.setattr("mag.kernels.backends.vulkan.program._MOST_FLOPS", 1e6)
    more, cut = submitted()
    assert count == 1 < more and torch.equal(cut, whole)


def test_any_cache_of_experts_gives_the_resident_logits(backend):
    resident, offloaded = executor_on(backend, False), executor_on(backend, True)
    resident.load()
    offloaded.load()
    cache, long = offloaded.split.expert_caches[0], list(range(30))
    expected = {tuple(tokens): logits(resident, tokens) for tokens in ([3], [9], long)}

    def misses(tokens):
        before = cache.counts()[1]
        assert torch.equal(logits(offloaded, tokens), expected[tuple(tokens)])
        return cache.counts()[1] - before

    every = len(LAYERS) * ACTIVE
    assert misses([3]) == misses([3]) == every
    cache.keep(EXPERTS)
    assert (misses([3]), misses([3]), misses(long)) == (every, 0, 0)
    assert 0 < misses([9]) <= every and misses([3]) == 0
    cache.keep(1)
    assert misses([9]) >= every / 2 and misses([9]) == every / 2
    cache.keep(0)
    assert misses([9]) == every and cache.cache_bytes == 0
