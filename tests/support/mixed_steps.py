"""Checks of mixed steps and of prefixes that are read together, which hold on every backend."""

import numpy as np
import torch

from mag.kernels.ir import reference
from mag.kernels.ir.control import MIXED_CHUNKS, NOTHING, PAGE_TOKENS, PREVIOUS
from mag.kernels.ir.graph import Graph, Shape
from mag.kernels.ir.ops.examples import wide
from mag.kernels.runtime.executor import Executor
from mag.kernels.runtime.loading import load_weights
from mag.kernels.runtime.step import Row
from tests.support.steps import GRAPHS, GREEDY, TEXT, errors, executor_on, step, wide_graph

EMPTY = Row(0, (), False)


def mix(executor, chunks, decoding, verify=None, masks=None):
    """Its samples and logits."""
    shape = executor.shapes.mixing(len(decoding), sum(len(row.tokens) for row in chunks), verify)
    executor.run([*chunks, *[EMPTY] * (MIXED_CHUNKS - len(chunks)), *decoding], shape)
    logits = executor.logits()[:, 0].cpu().clone()
    return executor.sample(masks).result(), logits


def check_mixing(backend, name, bound, kv="f16", long=70):
    """Chunks beside a halted session, beside drafts and alone. Each session then goes on."""
    graph = wide_graph() if name == "wide" else GRAPHS[name]
    executor = executor_on(backend, kv, slots=5, graph=graph)
    texts = [TEXT[100 * slot : 100 * slot + n] for slot, n in enumerate((3, 2, 4, long + 5, 9))]
    executor.tables.open(1, 0, GREEDY, limit=2)

    def follow(slot, token, logits):
        want = reference.ReferenceSession(kv).forward(graph, texts[slot])[-1]
        assert errors(logits, want) < bound and token == logits.argmax()
        texts[slot] = [*texts[slot], token]

    sampled, logits = mix(executor, [Row(slot, texts[slot]) for slot in range(3)], [])
    for slot in range(3):
        follow(slot, sampled[slot], logits[slot])

    chunks = [Row(4, texts[4][:6], False), Row(3, texts[3][:long], False)]
    sampled, logits = mix(executor, chunks, [Row(2), Row(1), Row(0)])
    assert [*sampled[:MIXED_CHUNKS], sampled[MIXED_CHUNKS + 1]] == [NOTHING] * (MIXED_CHUNKS + 1)
    for slot, at in ((2, MIXED_CHUNKS), (0, MIXED_CHUNKS + 2)):
        follow(slot, sampled[at], logits[at])

    right = int(reference.ReferenceSession(kv).forward(graph, texts[0])[-1].argmax())
    wrong = int(reference.ReferenceSession(kv).forward(graph, [*texts[0], right])[-1].argmin())
    verify, only_7 = executor.shapes.verifying(2, 3), np.eye(1, 10, dtype=np.int32)[0] << 7
    chunks = [Row(3, texts[3][long:]), Row(4, texts[4][6:])]
    decoding = [Row(2), Row(0, [PREVIOUS, right, wrong])]
    sampled, logits = mix(executor, chunks, decoding, verify, {1: only_7, MIXED_CHUNKS: only_7})
    drafts = MIXED_CHUNKS + verify.tokens
    assert sampled[1] == sampled[MIXED_CHUNKS] == 7 and sampled[drafts + 2] == NOTHING
    texts[4], texts[2] = [*texts[4], 7], [*texts[2], 7]
    for slot, at in ((3, 0), (0, drafts), (0, drafts + 1)):
        follow(slot, sampled[at], logits[at])

    slots = 0, 2, 3, 4
    for row, token in enumerate(step(executor, *map(Row, slots))):
        follow(slots[row], token, executor.logits()[row, 0].cpu())


def check_sharing(backend, case, pages=2):
    """Two groups, one with a halted leader, and a session by itself. Gives the worst error.

    A group's last session lacks the common pages, and would get NaNs if it read them for itself.
    """
    op, each, random = case.op, pages + 2, torch.Generator().manual_seed(0)
    graph = Graph((op,), wide(32))
    weights, context = load_weights(backend, graph), each * PAGE_TOKENS
    executor = Executor(backend, graph, weights, kv=case.kv, context=context, slots=6)
    executor.pages.hold(range(6 * each))
    executor.pages.view(0, 6 * each).fill_(0xFF)
    oracles = [reference.ReferenceSession(case.kv) for _ in range(6)]

    def run(steps, shape, rows):
        size = shape.sessions, shape.tokens
        given = {v: torch.randn(*size, v.width, generator=random).half().float() for v in op.inputs}
        wanted = []
        for i, row in enumerate(rows):
            executor.tables.open(row.slot, oracles[row.slot].length, GREEDY)
            executor.tables.map_pages(row.slot, 0, range(row.slot * each, (row.slot + 1) * each))
            executor.tables.map_pages(1, 0, range(pages))
            own = {value: tensor[i, : len(row.tokens)] for value, tensor in given.items()}
            wanted.append(row.tokens and oracles[row.slot].step([op], own, row.tokens)[op.out])
        got = executor.runtime.probe(steps, shape, op.inputs, op.outputs).run(rows, given)
        return got[op.out].float().cpu(), wanted

    shared = [0, pages * PAGE_TOKENS, pages * PAGE_TOKENS, 0, 0, PAGE_TOKENS]
    for leader, members in ((0, 3), (4, 2)):
        for _ in range(shared[leader + 1] // PAGE_TOKENS):
            run([op.append], Shape(1, PAGE_TOKENS), [Row(leader, [0] * PAGE_TOKENS)])
        for slot in range(leader + 1, leader + members):
            oracles[slot].length = oracles[leader].length
            oracles[slot].tensors = dict(oracles[leader].tensors)
    worst = 0.0
    for shape, counts in (
        (Shape(8, 4, True, True), [0, 4, 1, 3, 2, 4]),
        (Shape(8, 1), [1, 1, 0, 1, 1, 1]),
    ):
        rows = [Row(slot, [0] * n, False, shared[slot]) for slot, n in enumerate(counts)]
        got, wanted = run([op], shape, rows)
        for i in (i for i, count in enumerate(counts) if count):
            error = (got[i, : counts[i]] - wanted[i]).norm() / wanted[i].norm()
            worst = max(worst, float(error.nan_to_num(torch.inf)))
    executor.close()
    return worst
