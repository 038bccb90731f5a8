"""What precedes attention: queries and keys are rotated, and keys and values go to their pages."""

import math

import triton
import triton.language as tl

from mag.kernels.backends.triton.attention.pages import page_arguments, page_at, pages_of
from mag.kernels.backends.triton.core.common import (
    PAGE_TOKENS,
    SESSION_FIELDS,
    await_inputs,
    load_float,
    session_of,
    store_float,
    tile_of,
)
from mag.kernels.backends.triton.core.launch import Pointer, Site, cdiv, covering
from mag.kernels.backends.triton.core.registry import LOWERINGS
from mag.kernels.ir import control, ops

_SHIFT = tl.constexpr(int(control.SessionField.SHIFT))
_CIRCLE = tl.constexpr(math.tau)
_COPIED = 4096  # words a program
_MOST_TURNED = 16384  # numbers a program


@triton.jit
def _rotated(
    x: tl.tensor,
    gain: tl.tensor,
    frequencies: tl.tensor,
    position: tl.tensor,
    given: tl.tensor,
    row: tl.tensor,
    eps: tl.tensor,
    head: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PAIRS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> tl.tensor:
    """Some of a token's heads, a row each, normalised if there is a gain, and rotated."""
    d = tl.arange(0, BLOCK)[None, :]
    partner = tl.where(d < PAIRS, d + PAIRS, d - PAIRS)
    if frequencies is None:
        own, other = tl.full(d.shape, 1.0, tl.float32), tl.zeros(d.shape, tl.float32)
    else:
        if given is None:
            turns = position.to(tl.float32)
        else:  # the host wrote them before the step
            turns = load_float(given + row * PAIRS + d % PAIRS, d < 2 * PAIRS)
        angle = turns * load_float(frequencies + d % PAIRS, d < 2 * PAIRS)
        # Past about 100,000, a GPU's sine takes microseconds to do this itself.
        circles = (angle * (1 / _CIRCLE)).to(tl.int32).to(tl.float64)
        angle = (angle.to(tl.float64) - circles * tl.full((), _CIRCLE, tl.float64)).to(tl.float32)
        own, other = tl.cos(angle), tl.where(d < PAIRS, -1.0, 1.0) * tl.sin(angle)
    if gain is not None:
        own *= load_float(gain + d, d < DIM)
        other *= load_float(gain + partner, d < DIM)
    await_inputs(PDL)
    mask = (head < HEADS) & (d < DIM)
    values = load_float(x + head * DIM + d, mask)
    turned = values * own + load_float(x + head * DIM + partner, mask) * other
    if gain is not None:
        turned *= tl.rsqrt(tl.sum(values * values, 1) / DIM + eps)[:, None]
    return turned


@triton.jit
def _write(
    heads: tl.tensor, token: tl.tensor, x: tl.tensor, mask: tl.tensor, HEAD: tl.constexpr
) -> None:
    """Encode x [heads, BLOCK] as `quantise` does, at each head's address."""
    ROWS: tl.constexpr = x.shape[0]
    BLOCK: tl.constexpr = x.shape[1]
    row = heads + token * HEAD.code_stride
    if HEAD.bits != 16:
        BITS: tl.constexpr = HEAD.bits
        TOP: tl.constexpr = (1 << BITS) - 1
        groups = tl.reshape(x, ROWS, BLOCK // 32, 32)
        low = tl.min(groups, 2)
        span = tl.max(groups, 2) - low + tl.sum(groups * 0.0, 2)  # the sum keeps a NaN
        minimum, scale = (-low).to(tl.float16), tl.div_rn(span, TOP * 1.0).to(tl.float16)
        step = tl.maximum(scale.to(tl.float32), 1e-30)[:, :, None]
        exact = tl.div_rn(groups + minimum.to(tl.float32)[:, :, None], step)
        nearest = tl.minimum(tl.maximum(exact, 0.0), TOP) + 8388608.0  # has no bits for a fraction
        codes = nearest.to(tl.int32, bitcast=True) & TOP
        place = tl.arange(0, 32 // BITS)[None, None, :]
        codes = tl.reshape(codes, ROWS, BLOCK * BITS // 32, 32 // BITS)
        word = tl.arange(0, BLOCK * BITS // 32)[None, :]
        words = tl.sum(codes << (place // 2 * BITS + place % 2 * 16), 2)
        tl.store(row + word, words, mask & (word < HEAD.code_stride))
        group = tl.arange(0, BLOCK // 32)[None, :]
        both = scale.to(tl.uint16, bitcast=True).to(tl.int32)
        both |= minimum.to(tl.uint16, bitcast=True).to(tl.int32) << 16
        scales = heads + HEAD.scales_at + token * HEAD.scale_stride
        tl.store(scales + group, both, mask & (group < HEAD.scale_stride))
    else:
        d = tl.arange(0, BLOCK)[None, :]
        store_float(row + d, x, mask & (d < HEAD.code_stride))


@triton.jit
def append(
    queries: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    q_gain: tl.tensor,
    k_gain: tl.tensor,
    frequencies: tl.tensor,
    positions: tl.tensor,
    sessions: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    page_table: tl.tensor,
    batch: tl.tensor,
    step_tokens: tl.tensor,
    table_stride: tl.tensor,
    page_stride: tl.tensor,
    eps: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PAIRS: tl.constexpr,
    POOLED: tl.constexpr,  # 1 where each token has a key
    Q_ROWS: tl.constexpr,
    KV_ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    REACH: tl.constexpr,
    PACKED: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program for each run of heads of a token's queries, keys and values, if the op has them."""
    Q_JOBS: tl.constexpr = 0 if q is None else (HEADS + Q_ROWS - 1) // Q_ROWS
    KV_JOBS: tl.constexpr = (KV_HEADS + KV_ROWS - 1) // KV_ROWS
    row, job, d = tl.program_id(0), tl.program_id(1) - Q_JOBS, tl.arange(0, BLOCK)[None, :]
    session, place = tile_of(batch, row, step_tokens, 1, PACKED)
    slot, count, start = session_of(batch, session)
    position = start + place
    shift = tl.load(sessions + slot * SESSION_FIELDS + _SHIFT, place < count, 0)
    if place >= count:
        await_inputs(PDL)
    elif job < 0:
        if q is not None:
            own, q_head = row * HEADS * DIM, (job + Q_JOBS) * Q_ROWS + tl.arange(0, Q_ROWS)[:, None]
            turned = _rotated(
                q + own, q_gain, frequencies, position + shift, positions, row, eps, q_head, HEADS,
                DIM, PAIRS, BLOCK, PDL,
            )  # fmt: skip
            store_float(queries + own + q_head * DIM + d, turned, (q_head < HEADS) & (d < DIM))
    elif k is not None:
        pages = pages_of(page_table, table_stride, slot, session, REACH)
        head, at = job % KV_JOBS * KV_ROWS + tl.arange(0, KV_ROWS)[:, None], row * KV_HEADS * DIM
        offset = page_at(pages, position, page_stride, REACH) + head * HEAD_STRIDE
        token = position % PAGE_TOKENS
        if job < KV_JOBS:
            turn, stored = position, head < KV_HEADS
            if POOLED > 1:
                turn, token = position - position % POOLED, token // POOLED
                stored &= position % POOLED == POOLED - 1
            x = _rotated(
                k + at, k_gain, frequencies, turn + shift, positions, row, eps, head, KV_HEADS,
                DIM, PAIRS, BLOCK, PDL,
            )  # fmt: skip
            _write(keys + offset, token, x, stored, KEYS)
        elif v is not None:
            await_inputs(PDL)
            x = load_float(v + at + head * DIM + d, (head < KV_HEADS) & (d < DIM))
            _write(values + offset, token, x, head < KV_HEADS, VALUES)


@triton.jit
def copy_window(
    rings: tl.tensor,
    staging: tl.tensor,
    batch: tl.tensor,
    ring_stride: tl.tensor,
    stage_stride: tl.tensor,
    WINDOW: tl.constexpr,
    RING: tl.constexpr,
    STAGE: tl.constexpr,
    WORDS: tl.constexpr,
    BLOCK: tl.constexpr,
    BACK: tl.constexpr,
) -> None:
    """The old window's pages to the stage, or BACK, those of the new one that the step wrote."""
    session, word = tl.program_id(2), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    slot, count, start = session_of(batch, session)
    end = start + count if BACK else start
    page = tl.maximum(end - WINDOW, start if BACK else 0) // PAGE_TOKENS + tl.program_id(1)
    if (count > 0) & (page * PAGE_TOKENS < end):
        ring = rings + slot.to(tl.int64) * ring_stride + page % RING * WORDS + word
        stage = staging + session.to(tl.int64) * stage_stride + page % STAGE * WORDS + word
        words = tl.load(stage if BACK else ring, word < WORDS)
        tl.store(ring if BACK else stage, words, word < WORDS)


def _launch_copy(kv_cache: ops.KVCache, site: Site, *, back: bool) -> None:
    ring, stage = site.frame.rings[kv_cache], site.frame.staged_rings[kv_cache]
    words, pages = ring.page_bytes // 4, cdiv(kv_cache.window, control.PAGE_TOKENS) + 1
    site.launch(
        copy_window,
        (cdiv(words, _COPIED), pages, site.shape.sessions),
        rings=Pointer(ring.address, "i32"),
        staging=Pointer(stage.address, "i32"),
        ring_stride=ring.stride // 4,
        stage_stride=stage.stride // 4,
        WINDOW=kv_cache.window,
        RING=ring.pages,
        STAGE=stage.pages,
        WORDS=words,
        BLOCK=_COPIED,
        BACK=back,
    )


@LOWERINGS.register(ops.AppendKV)
def launch_append(op: ops.Attention | ops.AppendKV, site: Site) -> Pointer | None:
    """Returns the rotated queries."""
    kv_cache = op.kv_cache
    q, q_norm = (op.q, op.q_norm) if isinstance(op, ops.Attention) else (None, None)
    queries = site.temporary("fp16", site.shape.rows * q.width) if q else None
    heads, block = (q or kv_cache).width // kv_cache.head_dim, covering(kv_cache.head_dim)
    norm, staged = q_norm or op.k_norm, op.k and kv_cache in site.frame.staged_rings
    if staged:
        _launch_copy(kv_cache, site, back=False)
    q_rows, kv_rows = min(covering(heads), _MOST_TURNED // block), covering(kv_cache.heads)
    warps = 4 if q_rows * block <= 8192 else 8
    if site.shape.rows * (heads + 2 * kv_cache.heads) <= site.card.processors:
        q_rows, kv_rows, warps = 1, 1, max(block // 128, 1)  # bound by latency
    jobs = bool(q) * cdiv(heads, q_rows) + (bool(op.k) + bool(op.v)) * cdiv(kv_cache.heads, kv_rows)
    site.launch(
        append,
        (site.shape.rows, jobs),
        warps=warps,
        eager=not site.launches,  # see `Work`
        queries=queries,
        q=q,
        k=op.k,
        v=op.v,
        q_gain=q_norm.weight if q_norm else None,
        k_gain=op.k_norm.weight if op.k_norm else None,
        frequencies=op.frequencies,
        positions=op.positions,
        sessions=site.frame.tables.sessions,
        eps=float(norm.eps) if norm else 0.0,
        HEADS=heads,
        KV_HEADS=kv_cache.heads,
        DIM=kv_cache.head_dim,
        PAIRS=op.frequencies.size if op.frequencies else 0,
        POOLED=kv_cache.pooled or 1,
        Q_ROWS=q_rows,
        KV_ROWS=kv_rows,
        BLOCK=block,
        **page_arguments(op, site),
    )
    if staged:
        _launch_copy(kv_cache, site, back=True)
    return queries
