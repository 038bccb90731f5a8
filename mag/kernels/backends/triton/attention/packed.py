"""Block-diagonal flash attention over packed inputs. A tile reads only its own inputs' keys."""

import math

import triton
import triton.language as tl

from mag.kernels.backends.triton.core.common import await_inputs, session_of, store_float
from mag.kernels.backends.triton.core.launch import Site, cdiv, covering
from mag.kernels.backends.triton.core.registry import LOWERINGS
from mag.kernels.ir.ops.packed_attention import PackedAttention


@triton.jit
def _starts(positions: tl.tensor, row: tl.tensor, count: tl.tensor) -> tl.tensor:
    """The first row of each row's input. A row of padding is an input by itself."""
    return tl.maximum(row - tl.load(positions + row, row < count, 0), 0)


@triton.jit
def attend_packed(
    out: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    positions: tl.tensor,
    batch: tl.tensor,
    step_tokens: tl.tensor,
    scale: tl.tensor,  # for powers of two
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    CAUSAL: tl.constexpr,
    BLOCK: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    first, head, base = tl.program_id(0) * BM, tl.program_id(1), tl.program_id(2) * step_tokens
    _, count, _ = session_of(batch, tl.program_id(2))
    if first < count:
        row, d = first + tl.arange(0, BM), tl.arange(0, BLOCK)[None, :]
        own, end = _starts(positions + base, row, count), tl.minimum(first + BM, count)
        if not CAUSAL:  # on to the end of the last row's input
            latest = _starts(positions + base, end - 1, count)
            while _starts(positions + base, end, count) == latest:
                end = tl.minimum(end + BN, count)
        at, mask = (
            ((base + row[:, None]) * HEADS + head) * DIM + d,
            (row < count)[:, None] & (d < DIM),
        )
        queries = tl.load(q + at, mask, 0.0).to(tl.float16)
        top, total = tl.full((BM,), -1e30, tl.float32), tl.zeros((BM,), tl.float32)
        y = tl.zeros((BM, BLOCK), tl.float32)
        for block in range(tl.min(own, 0), end, BN):
            key = block + tl.arange(0, BN)
            place = ((base + key[:, None]) * KV_HEADS + head // (HEADS // KV_HEADS)) * DIM + d
            real = (key < end)[:, None] & (d < DIM)
            scores = tl.dot(queries, tl.trans(tl.load(k + place, real, 0.0).to(tl.float16)))
            visible = own[:, None] == _starts(positions + base, key, count)[None, :]
            if CAUSAL:
                visible &= key[None, :] <= row[:, None]
            scores = tl.where(visible, scores * scale, float("-inf"))
            new_top = tl.maximum(top, tl.max(scores, 1))
            shares, kept = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
            top, total = new_top, total * kept + tl.sum(shares, 1)
            values = tl.load(v + place, real, 0.0).to(tl.float16)
            y = tl.dot(shares.to(tl.float16), values, y * kept[:, None])
        store_float(out + at, y / tl.where(row < count, total, 1.0)[:, None], mask)


@LOWERINGS.register(PackedAttention)
def lower(op: PackedAttention, site: Site) -> None:
    rows = 64
    site.launch(
        attend_packed,
        (cdiv(site.shape.tokens, rows), op.heads, site.shape.sessions),
        stages=2,
        out=op.out,
        q=op.q,
        k=op.k,
        v=op.v,
        positions=op.positions,
        scale=op.scale * math.log2(math.e),
        HEADS=op.heads,
        KV_HEADS=op.kv_heads,
        DIM=op.head_dim,
        CAUSAL=op.causal,
        BLOCK=max(16, covering(op.head_dim)),
        BM=rows,
        BN=64 if op.head_dim <= 64 else 32,
    )
