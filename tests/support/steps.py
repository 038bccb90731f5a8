"""Whole steps through the executor, and checks that hold on every backend."""

import torch

from mag.kernels import reference
from mag.kernels.control import NOTHING, PAGE_TOKENS, Sampling, SessionField
from mag.kernels.executor import Executor, Row, load_weights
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
        parts.append(executor.logits()[0, : len(row.tokens)].cpu().clone())
        executor.sample()
    return torch.cat(parts)


def step(executor, *rows):
    executor.forward(rows)
    return executor.sample().result()


def errors(got, want):
    return (got - want).norm(dim=-1) / want.norm(dim=-1)


def check_feedback(backend, steps=8):
    executor, oracle = executor_on(backend), reference.Session()
    assert step(executor, Row(1, TEXT[:10], False)) == [NOTHING]
    drawn = step(executor, Row(1, TEXT[10:20]))
    for _ in range(steps):
        drawn += step(executor, Row(1))
    assert drawn == oracle.forward(GRAPH, TEXT[:20] + drawn[:-1])[19:].argmax(-1).tolist()


def check_halting(backend, cause):
    executor = executor_on(backend)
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
