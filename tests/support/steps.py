"""Whole steps through the executor, and checks that hold on every backend."""

from dataclasses import replace

import numpy as np
import torch

from mag.formats.tensor import computed
from mag.kernels.ir import ops, reference
from mag.kernels.ir.control import NOTHING, PAGE_TOKENS, PREVIOUS, Sampling, SessionField
from mag.kernels.ir.graph import Shape, Tracer
from mag.kernels.ir.ops.examples import array, frequencies, matrix, reseed
from mag.kernels.ir.ops.head_linear import HeadLinear
from mag.kernels.ir.ops.indexer import Indexer
from mag.kernels.ir.ops.latent_attention import LatentAttention
from mag.kernels.ir.ops.ngram_embedding import NgramEmbedding
from mag.kernels.ir.ops.norm import random_norm
from mag.kernels.ir.ops.sparse_attention import SparseAttention
from mag.kernels.ir.ops.token_ids import TokenIds
from mag.kernels.ir.weights import F32, Q8, RowTable
from mag.kernels.runtime.executor import Executor
from mag.kernels.runtime.loading import load_weights
from mag.kernels.runtime.step import Row, StepPlan
from tests.support.kernels import hybrid_graph

GRAPH = hybrid_graph()
CONTEXT = 1024
TEXT = torch.randint(300, (CONTEXT,), generator=torch.Generator().manual_seed(1)).tolist()
GREEDY = Sampling(temperature=0)


def windowed_graph(width=64):
    """The other kinds of state: a window that a second layer shares, a scan and a convolution."""
    reseed("windowed")
    t, turns, window = Tracer(), frequencies(16), ops.KVCache(1, 32, 24)

    def project(x, rows=width, **options):
        return t.linear(x, matrix(F32, rows, x.width), **options)

    def attend(x, *kv, kv_cache):
        mixed = t.attention(project(x), *kv, kv_cache=kv_cache, scale=0.2, frequencies=turns)
        return t.add(
            x, t.rms_norm(project(mixed), random_norm(width)), gain=array(1, mean=1, spread=0)
        )

    x = t.embed(matrix(Q8, 300, width, gain=width**0.5))
    x = attend(x, project(x, 32), project(x, 32), kv_cache=window)
    x = attend(x, project(x, 32), project(x, 32), kv_cache=ops.KVCache(1, 32))
    x = attend(x, None, None, kv_cache=window)
    h = t.rms_norm(x, random_norm(width))
    xbc = t.conv(project(h, 128), ops.CausalConv1d(array(128, 4, spread=0.5), array(128)))
    decay, bias = array(2, mean=-0.5, spread=0.1), array(2, mean=-2.0)
    steps = project(h, 2, wide=True)
    y = t.scan(xbc, project(h), steps, decay=decay, bias=bias, skip=array(2), groups=1)
    x = t.add(x, project(t.rms_norm(y, replace(random_norm(width), group=32))))
    h = t.rms_norm(x, random_norm(width))
    conv = ops.CausalConv1d(array(width, 3, spread=0.5), activation="linear")
    x = t.add(x, t.conv(t.activate(project(h), "linear", project(h)), conv, project(h)))
    return t.finish(x, random_norm(width), matrix(F32, 300, width, gain=3.0), softcap=30.0)


def wide_graph(width=64):
    """Heads as wide, and as many to a key head, as Hopper's kernels for long steps take."""
    reseed("wide")
    t = Tracer()

    def project(x, rows=width, **options):
        return t.linear(x, matrix(F32, rows, x.width), **options)

    x = t.embed(matrix(Q8, 300, width, gain=width**0.5))
    qkv = t.conv(project(x, 512), ops.CausalConv1d(array(512, 4, spread=0.5)))
    gates = project(x, 256), project(x, 2, wide=True), project(x, 2, wide=True)
    rates = {"decay": array(2, mean=-0.5, spread=0.1), "bias": array(2, mean=-2.0)}
    mixed = t.delta(qkv, *gates, **rates, norm=random_norm(128), key_heads=1, tiled=False)
    x = t.add(x, project(mixed))
    q, k, v = project(x, 1024), project(x), project(x)
    mixed = t.attention(q, k, v, kv_cache=ops.KVCache(1, 64), scale=0.1, frequencies=None)
    return t.finish(t.add(x, project(mixed)), random_norm(width), matrix(F32, 300, width, gain=3.0))


def sparse_graph(width=64):
    """Tokens that the host looks up, a dilated convolution, an indexer and a latent cache."""
    reseed("sparse")
    t, turns, keys = Tracer(), frequencies(16), ops.KVCache(1, 32, pooled=4)

    def project(x, rows=width, **options):
        return t.linear(x, matrix(F32, rows, x.width), **options)

    x = t.embed(matrix(Q8, 300, width, gain=width**0.5))
    delays = computed("delays", (2, 2), lambda: np.eye(2)[::-1])
    ids = t.record(TokenIds.of(2, 7))
    ids = t.conv(ids, ops.CausalConv1d(delays, activation="linear"), wide=True)
    table = RowTable.of(matrix(Q8, 40, 32, gain=5))
    rows = t.record(NgramEmbedding.of(ids, table, 7, (2**40 + 1, 2**41 + 5), (0, 17), (17, 23)))
    x = t.add(x, t.conv(rows, ops.CausalConv1d(array(width, 4, spread=0.5), dilation=3)))
    h = t.rms_norm(x, random_norm(width))
    pooled = t.conv(project(h, 32), ops.CausalConv1d(array(32, 4), activation="linear"))
    t.ops.append(ops.AppendKV(pooled, None, keys, turns))
    chosen = t.record(Indexer.of(project(h, 256), keys, 3, turns))
    own = {"kv_cache": ops.KVCache(1, 32), "scale": 0.2, "frequencies": turns}
    dense = ops.Attention.of(project(h), project(h, 32), project(h, 32), **own)
    x = t.add(x, project(t.record(SparseAttention.within(dense, chosen, 4))))
    h = t.rms_norm(x, random_norm(width))
    q = t.record(HeadLinear.of(project(h, 128), matrix(F32, 2, 32, 32)))
    x = t.add(x, project(t.record(LatentAttention.over(q, project(h), 0.2, turns))))
    return t.finish(x, random_norm(width), matrix(F32, 300, width, gain=3.0))


GRAPHS = {"hybrid": GRAPH, "windowed": windowed_graph(), "sparse": sparse_graph()}


def executor_on(backend, kv="f16", slots=3, graph=GRAPH):
    """With every slot open, and its pages and state full of NaNs."""
    weights = load_weights(backend, graph)
    executor = Executor(backend, graph, weights, kv=kv, context=CONTEXT, slots=slots)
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
    executor, oracle = executor_on(backend), reference.ReferenceSession()
    assert step(executor, Row(1, TEXT[:10], False)) == [NOTHING]
    sampled = step(executor, Row(1, TEXT[10:20]))
    for _ in range(steps):
        sampled += step(executor, Row(1))
    assert sampled == oracle.forward(GRAPH, TEXT[:20] + sampled[:-1])[19:].argmax(-1).tolist()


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


def check_chunks(backend, name, bound):
    """Long and short steps in turn, so that windows pass through their stage and their ring."""
    executor, sizes = executor_on(backend, graph=GRAPHS[name]), (100, 1, 7, 128, 1, 30, 40)
    starts = [sum(sizes[:i]) for i in range(len(sizes))]
    got = [read(executor, TEXT[at : at + n], n) for at, n in zip(starts, sizes, strict=True)]
    want = reference.ReferenceSession().forward(GRAPHS[name], TEXT[: sum(sizes)])
    assert errors(torch.cat(got), want).median() < bound


def check_verifying(backend, name, drafts=3):
    """A rejection at every position, then none, beside a session that has no drafts."""
    executor = executor_on(backend, graph=GRAPHS[name])
    total = sum(range(1, drafts + 2)) + 2
    sampling = Sampling(temperature=2, seed=5, presence_penalty=1.0)
    for slot in range(3):
        executor.tables.open(slot, 0, sampling, prompt=TEXT[:58])
        plain = step(executor, Row(slot, TEXT[:58]))
    for _ in range(total - 1):
        plain += step(executor, Row(2))
    want, shape, done = executor.logits().cpu().clone(), executor.shapes.verifying(2, drafts + 1), 1
    for right in range(drafts + 1):
        guess = plain[done : done + drafts]
        if right < drafts:
            guess[right] = (guess[right] + 1) % 300
        executor.run([Row(1, [PREVIOUS, *guess]), Row(0)], shape)
        sampled = executor.sample().result()
        rest = [NOTHING] * shape.tokens
        assert sampled[: shape.tokens] == (plain[done : done + right + 1] + rest)[: shape.tokens]
        assert sampled[shape.tokens :] == [plain[1 + right], *rest[1:]]
        done += right + 1
    assert step(executor, Row(1)) == plain[done:]
    assert errors(executor.logits().cpu(), want).max() < 0.02


def check_drafting_ahead(backend, bound):
    """A drafter's kind of step: it reads only the past, and goes on at a later position."""
    t, graph = Tracer(), GRAPHS["windowed"]
    table, turns, own = graph.ops[0].table, frequencies(16), graph.kv_caches[1]
    x = t.embed(table)
    for kv_cache in graph.kv_caches:
        options = {"kv_cache": kv_cache, "scale": 0.2, "frequencies": turns, "sight": "past"}
        x = t.add(x, t.attention(t.columns(x, 0, 64), None, None, **options))
    for ahead in (0, 1):
        if ahead:
            t.begin(ahead)
            x = t.add(x, t.embed(table, ids=t.argmax(x)))
        q, k, v = t.columns(x, 0, 64), t.columns(x, 0, 32), t.columns(x, 32, 32)
        x = t.add(x, t.attention(q, k, v, kv_cache=own, scale=0.2, frequencies=turns))
    assert _drafting_error(backend, t, x, 127, [7]) < bound


def check_block_sees_the_past(backend, bound):
    """Each row's window begins at its own place, in a ring that has wrapped, and all end alike."""
    t, graph = Tracer(), GRAPHS["windowed"]
    x = t.embed(graph.ops[0].table)
    options = {"kv_cache": graph.kv_caches[0], "scale": 0.2, "frequencies": frequencies(16)}
    x = t.add(x, t.attention(t.columns(x, 0, 64), None, None, sight="past", **options))
    assert _drafting_error(backend, t, x, 211, TEXT[:8]) < bound


def _drafting_error(backend, t, x, start, tokens):
    """Of `x` in a verify step of `t`'s ops, once the windowed model has prefilled up to `start`."""
    graph = GRAPHS["windowed"]
    executor, oracle = executor_on(backend, graph=graph), reference.ReferenceSession()
    read(executor, TEXT[:start], 128, slot=1)
    oracle.forward(graph, TEXT[:start])
    executor.runtime.weights.update(load_weights(backend, replace(graph, ops=t.ops)))
    shape = Shape(1, len(tokens), verify=True)
    step = executor.runtime.step(StepPlan(shape, t.ops, [x], slice(None), samples=False))
    step.build()
    step.forward([Row(1, tokens)])
    got = step.results()[0][0].cpu()
    return errors(got, oracle.step(t.ops, {}, tokens, verify=True)[x]).max()
