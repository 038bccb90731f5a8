"""Whole steps, the sampler, and what the pools and traces cost."""

import functools
from dataclasses import replace

import mlx.core as mx
import pytest

from mag.errors import MagError, OutOfMemoryError
from mag.kernels.backends.mlx.pools import bucket
from mag.kernels.ir import reference
from mag.kernels.ir.control import PAGE_TOKENS, Sampling
from mag.kernels.ir.graph import Draft, Tracer
from mag.kernels.ir.ops.examples import frequencies
from mag.kernels.runtime.backend import Guest, Split
from mag.kernels.runtime.executor import Executor
from mag.kernels.runtime.loading import load_weights
from mag.kernels.runtime.step import Row
from tests.support import steps
from tests.support.mixed_steps import check_mixing
from tests.support.steps import GRAPH, GRAPHS, GREEDY, TEXT, errors, read, step


@pytest.fixture(autouse=True)
def pools_full_of_nans(monkeypatch):
    """A pool's `view` is a copy here, so filling it does nothing."""
    executor_on = steps.executor_on

    @functools.wraps(executor_on)
    def with_nans(*arguments, **options):
        executor = executor_on(*arguments, **options)
        for pool in (executor.pages, executor.states):
            with pool.writing(0, len(pool._held)) as data:
                data.fill_(0xFF)
        return executor

    monkeypatch.setattr(steps, "executor_on", with_nans)


@pytest.mark.parametrize("kv", ["f16", "k8v8", "k8v4"])
def test_a_model_matches_the_reference(backend, kv):
    graph = GRAPHS["windowed"]
    got = read(steps.executor_on(backend, kv, graph=graph), TEXT[:300], 64)
    assert errors(got, reference.ReferenceSession(kv).forward(graph, TEXT[:300])).median() < 2e-3


def test_long_and_short_steps_may_alternate(backend):
    steps.check_chunks(backend, "windowed", 2e-3)
    steps.check_chunks(backend, "hybrid", 0.01)  # its values' Q6_K is coded anew


def test_decoding_feeds_each_sampled_token_back(backend):
    steps.check_feedback(backend)


@pytest.mark.parametrize("cause", ["stop", "limit"])
def test_a_halted_session_is_left_alone(backend, cause):
    steps.check_halting(backend, cause)


@pytest.mark.parametrize("name", GRAPHS)
def test_verifying_drafts_gives_the_tokens_of_plain_steps(backend, name):
    steps.check_verifying(backend, name)


@pytest.mark.parametrize("kv", ["f16", "k8v4"])
def test_steps_that_are_queued_ahead_sample_the_same_tokens(backend, kv):
    """They cross a page's end, and one session halts on the way."""
    sampling = Sampling(temperature=2, seed=1, presence_penalty=2.0)

    def reply(wait):
        executor = steps.executor_on(backend, kv, graph=GRAPHS["windowed"])
        for slot, limit in ((0, 1000), (2, 66)):
            executor.tables.open(slot, 0, sampling, limit=limit)
            step(executor, Row(slot, TEXT[slot:60]))
        queued = []
        for _ in range(20):
            executor.forward([Row(2), Row(0)])
            queued.append(executor.sample())
            assert not queued[-1].fence.passed()
            if wait:
                queued[-1].result()
        assert queued[-2].fence.passed() == wait
        return [sampled.result() for sampled in queued], executor.tables.seen.tolist()

    assert reply(wait=False) == reply(wait=True)


@pytest.mark.parametrize("name", ["hybrid", "windowed"])  # the others gather for each session
@pytest.mark.parametrize("kv", ["f16", "k8v8"])
def test_a_common_prefix_is_read_once(backend, name, kv):
    """In steps that are queued ahead and that verify. Then all but one session lose its pages."""
    common = 2 * PAGE_TOKENS

    def logits(shared):
        executor = steps.executor_on(backend, kv, graph=GRAPHS[name])
        for slot in range(3):
            step(executor, Row(slot, TEXT[:common] + TEXT[200 + slot : 201 + 2 * slot]))
        for slot in (1, 2) if shared else ():
            executor.tables.map_pages(slot, 0, [executor.tables.pages[2, -1]] * 2)  # of NaNs
        rows = [Row(slot, shared=shared * bool(slot)) for slot in range(3)]
        for _ in range(3):
            executor.forward(rows)
            executor.sample()
        plain = executor.logits()[:3, 0].clone()
        drafts = [row._replace(tokens=[*row.tokens, 5]) for row in rows]
        executor.run(drafts, executor.shapes.verifying(3, 2))
        return plain, executor.logits()[:3, :2].clone()

    for got, want in zip(logits(common), logits(0), strict=True):
        assert errors(got, want).max() < (1e-3 if kv == "f16" else 2e-2)


def test_a_drafter_reads_the_past_and_runs_ahead(backend):
    t, graph, picks = Tracer(), GRAPHS["windowed"], []
    table, turns, own = graph.ops[0].table, frequencies(16), graph.kv_caches[1]
    x = t.embed(table)
    for ahead in (0, 1, 2):
        if ahead:
            t.begin(ahead)
            x = t.add(x, t.embed(table, ids=picks[-1]))
        for kv_cache in graph.kv_caches[: 1 if ahead else 2]:
            options = {"kv_cache": kv_cache, "scale": 0.2, "frequencies": turns, "sight": "past"}
            x = t.add(x, t.attention(t.columns(x, 0, 64), None, None, **options))
        q, k, v = t.columns(x, 0, 64), t.columns(x, 0, 32), t.columns(x, 32, 32)
        x = t.add(x, t.attention(q, k, v, kv_cache=own, scale=0.2, frequencies=turns))
        picks.append(t.argmax(x))
    draft = Draft(tuple(t.ops), (7,), tuple(picks))
    executor = steps.executor_on(backend, graph=replace(graph, drafts=(draft,)))
    oracle = reference.ReferenceSession()
    read(executor, TEXT[:127], 127, slot=1)
    oracle.forward(graph, TEXT[:127])
    want = oracle.step(t.ops, {}, [7], verify=True)
    assert executor.draft([1], draft) == [[int(want[pick]) for pick in picks]]
    probe = executor.runtime.probe(t.ops, executor.shapes.drafting(1, draft), [], [x])
    assert errors(probe.run([Row(1, [7], False)], {})[x][0], want[x]).max() < 1e-3


def roomy(backend, pages):
    executor = Executor(
        backend, GRAPH, load_weights(backend, GRAPH), kv="k8v4", context=1024, slots=1, pages=pages
    )
    executor.states.hold([0])
    executor.tables.open(0, 0, GREEDY)
    return executor


def test_a_step_allocates_nothing_of_the_pool_s_size(backend):
    executor = roomy(backend, 8192)
    executor.pages.hold(range(8192))
    step(executor, Row(0, TEXT[:5]))
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    for _ in range(5):
        executor.forward([Row(0)])
        sampled = executor.sample()
    sampled.result()
    assert mx.get_peak_memory() - before < executor.pages.backed_bytes / 20


def test_dropped_pages_are_given_back_and_the_others_keep_their_content(backend):
    pages, kept = roomy(backend, 8192).pages, [5, 4001, 7000]
    before = mx.get_active_memory() + mx.get_cache_memory()
    cost = pages.cost(range(7001))
    pages.hold(range(7001))
    assert 7001 * pages.item_bytes <= pages.backed_bytes == cost <= 1.125 * 7001 * pages.item_bytes
    for item in kept:
        with pages.writing(item, 1) as data:
            data.fill_(item % 256)
    pages.drop(set(range(7001)) - set(kept))
    assert [pages.read(item, 1).unique().tolist() for item in kept] == [[5], [161], [88]]
    assert pages.backed_bytes == 4 * pages.item_bytes
    assert mx.get_active_memory() + mx.get_cache_memory() - before < cost / 100


def test_a_refusal_of_memory_leaves_the_pool_as_it_was(backend, monkeypatch):
    pages = roomy(backend, 64).pages
    pages.hold([9])
    with pages.writing(9, 1) as data:
        data.random_()
    content, backed = pages.read(9, 1), pages.backed_bytes

    def refuse(*arguments):
        raise RuntimeError("[malloc] Unable to allocate")

    monkeypatch.setattr(mx, "zeros", refuse)
    with pytest.raises(OutOfMemoryError):
        pages.hold(range(64))
    assert (pages._held, pages.backed_bytes) == ({9}, backed) and pages.read(9, 1).equal(content)


def test_a_long_context_takes_few_traces():
    depths = {bucket(pages, 4) for pages in range(1, 262144 // PAGE_TOKENS + 1)}
    assert len(depths) <= 40 and all(bucket(n, 4) <= max(n + 3, 1.25 * n) for n in range(4097))


def test_decoding_is_traced_once_for_a_depth(backend, monkeypatch):
    executor, traced, compile = steps.executor_on(backend), [], mx.compile
    step(executor, Row(0, TEXT[:20]))
    monkeypatch.setattr(mx, "compile", lambda f: compile(lambda *a: traced.append(f) or f(*a)))
    for _ in range(50):
        executor.forward([Row(0)])
        executor.sample()
    assert len(traced) == 2  # the forward pass and the sample


def test_a_split_is_refused(backend):
    with pytest.raises(MagError, match="cannot split"):
        weights, split = load_weights(backend, GRAPH), Split([Guest(backend)])
        Executor(backend, GRAPH, weights, kv="f16", context=64, slots=1, split=split)


@pytest.mark.parametrize("name", GRAPHS)
def test_chunks_decoding_and_drafts_share_a_step(backend, name):
    check_mixing(backend, name, 2e-3)
