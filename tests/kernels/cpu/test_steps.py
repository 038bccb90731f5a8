"""Whole steps through the executor."""

import pytest
import torch

from mag.kernels import reference
from mag.kernels.control import NOTHING, PAGE_TOKENS, Sampling, SessionField
from mag.kernels.executor import Executor, Row, load_weights
from mag.kernels.graph import Shape
from tests.support.kernels import hybrid_graph

GRAPH = hybrid_graph()
CONTEXT = 1024
TEXT = torch.randint(300, (CONTEXT,), generator=torch.Generator().manual_seed(1)).tolist()
GREEDY = Sampling(temperature=0)


def executor_on(backend, kv="f16", slots=3):
    """With every slot open, and its pages and state full of NaNs."""
    weights = load_weights(backend, GRAPH)
    executor = Executor(backend, GRAPH, weights, kv=kv, context=CONTEXT, slots=slots)
    each = CONTEXT // PAGE_TOKENS
    for pool, count in ((executor.pages, slots * each), (executor.states, slots)):
        pool.hold(range(count))
        pool.view(0, count).fill_(0xFF)
    for slot in range(slots):
        executor.tables.open(slot, 0, GREEDY)
        executor.tables.map_pages(slot, 0, range(slot, slots * each, slots))
    return executor


def read(executor, tokens, chunk, slot=0):
    """Logits for every token."""
    parts = []
    for at in range(0, len(tokens), chunk):
        row = Row(slot, tokens[at : at + chunk], False)
        executor.forward([row], every_token=True)
        parts.append(executor.logits()[0, : len(row.tokens)].clone())
        executor.sample()
    return torch.cat(parts)


def step(executor, *rows):
    executor.forward(rows)
    return executor.sample().result()


def errors(got, want):
    return (got - want).norm(dim=-1) / want.norm(dim=-1)


@pytest.mark.parametrize("kv", ["f16", "k8v8", "k8v4"])
@pytest.mark.parametrize(("activations", "bound"), [("f16", 2e-3), ("auto", 0.05)])
def test_a_model_matches_the_reference(backends, kv, activations, bound):
    got = read(executor_on(backends(activations=activations), kv), TEXT[:150], 64)
    want = reference.Session(kv).forward(GRAPH, TEXT[:150])
    # The median, since rounding may send a token to another expert.
    assert got.isfinite().all() and errors(got, want).median() < bound


def test_fusion_changes_no_result(backends):
    fused, plain = (executor_on(backends(activations="f16")) for _ in range(2))
    plain.fusions[Shape(1, 64, True)] = frozenset()
    assert errors(read(plain, TEXT[:50], 50), read(fused, TEXT[:50], 50)).max() < 1e-3


@pytest.mark.parametrize("kv", ["f16", "k8v4"])
@pytest.mark.parametrize(("chunk", "threads"), [(1, 5), (3, 4), (100, 2)])
def test_chunk_size_and_threads_change_no_result(backends, kv, chunk, threads):
    """Long enough for short steps to split attention over the context."""
    whole = read(executor_on(backends(None, "f16", 1), kv), TEXT[:900], 256)
    parts = read(executor_on(backends(None, "f16", threads), kv), TEXT[:900], chunk)
    assert errors(parts, whole)[600:].quantile(0.95) < 1e-3


def test_a_session_is_not_affected_by_the_rest_of_its_batch(backends):
    alone, together = (executor_on(backends(activations="f16"), "k8v4") for _ in range(2))
    lengths = (700, 5, 70)
    for executor in (alone, together):
        for slot, length in enumerate(lengths):
            read(executor, TEXT[slot : slot + length], 256, slot)
    for rows in (
        [Row(2, [7]), Row(0, [8]), Row(1, [9])],
        [Row(1, TEXT[:9]), Row(0), Row(2, TEXT[:2])],
    ):
        together.forward(rows)
        logits = together.logits()[:, 0].clone()
        tokens = together.sample().result()
        for row, got, token in zip(rows, logits, tokens, strict=True):
            alone.forward([row])
            assert errors(got, alone.logits()[0, 0]) < 1e-3
            assert alone.sample().result() == [token]


def test_decoding_feeds_each_drawn_token_back(backends):
    executor, oracle = executor_on(backends(activations="f16")), reference.Session()
    assert step(executor, Row(1, TEXT[:10], False)) == [NOTHING]
    drawn = step(executor, Row(1, TEXT[10:20]))
    for _ in range(8):
        drawn += step(executor, Row(1))
    assert drawn == oracle.forward(GRAPH, TEXT[:20] + drawn[:-1])[19:].argmax(-1).tolist()


@pytest.mark.parametrize("cause", ["stop", "limit"])
def test_a_halted_session_is_left_alone(backends, cause):
    executor = executor_on(backends())
    free = step(executor, Row(0, TEXT[:20])) + step(executor, Row(0))
    assert free[0] != free[1]
    executor.tables.open(
        1, 0, GREEDY, **({"stops": free[1:]} if cause == "stop" else {"limit": 21})
    )
    assert step(executor, Row(1, TEXT[:20])) + step(executor, Row(1)) == free

    state, page = executor.states.view(1).clone(), executor.pages.view(1).clone()
    assert step(executor, Row(1)) == [NOTHING]
    halted, running = step(executor, Row(1), Row(0))
    assert halted == NOTHING != running
    assert executor.tables.sessions[1, SessionField.LENGTH] == 21
    assert executor.states.view(1).equal(state) and executor.pages.view(1).equal(page)


def test_a_closed_backend_starts_its_threads_again(backends):
    executor = executor_on(backends())
    before = read(executor, TEXT[:20], 20, slot=0)
    backends().close()
    assert read(executor, TEXT[:20], 20, slot=1).equal(before)
