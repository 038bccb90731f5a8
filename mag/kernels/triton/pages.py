"""An attention op's part of a KV page, and how it is written and read.

For each KV head a page holds [key codes | key scales | value codes | value scales], each with a
row a token. In a word of codes, members 2i and 2i + 1 sit 16 bits apart. A word of scales is a
group's float16 scale and minimum.
"""

from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl

from mag.kernels import control, ops
from mag.kernels.triton.common import PAGE_TOKENS, await_inputs, load_float, session_of, store_float
from mag.kernels.triton.halves import decode, halves_of, load_runs, sixteen, words_of
from mag.kernels.triton.launch import Pointer, Site, covering
from mag.kernels.triton.tiles import read_columns
from mag.kernels.weights import KV_LAYOUTS, KvType, Layout


@dataclass(frozen=True)
class Plane:
    """Keys or values. Strides and offsets count words, or float16 elements."""

    bits: int
    dim: int
    code_stride: int
    scale_stride: int
    scales_at: int
    size: int  # bytes

    def __repr__(self) -> str:
        return f"{self.bits}x{self.dim}"


def _plane(layout: Layout, dim: int) -> Plane:
    tokens = control.PAGE_TOKENS
    if not layout.quantised:
        return Plane(16, dim, dim, 0, 0, tokens * dim * 2)
    codes, scales = dim * layout.bits // 32, dim // layout.group
    return Plane(layout.bits, dim, codes, scales, tokens * codes, tokens * (codes + scales) * 4)


def page_bytes(store: ops.Store, kv: KvType) -> int:
    return store.heads * sum(_plane(layout, store.head_dim).size for layout in KV_LAYOUTS[kv])


def page_arguments(op: ops.Attention, site: Site) -> dict[str, Any]:
    """What a kernel needs to find a token's keys and values."""
    frame = site.frame
    keys, values = (_plane(layout, op.head_dim) for layout in KV_LAYOUTS[frame.kv])
    element_bytes = 2 if keys.bits == 16 else 4
    element = "fp16" if keys.bits == 16 else "i32"
    return {
        "keys": Pointer(frame.pages[op.store], element),
        "values": Pointer(frame.pages[op.store] + keys.size, element),
        "page_table": frame.tables.pages,
        "table_stride": frame.tables.pages.shape[1],
        "page_stride": frame.page_bytes // element_bytes,
        "HEAD_STRIDE": (keys.size + values.size) // element_bytes,
        "KEYS": keys,
        "VALUES": values,
    }


@triton.jit
def fetch_runs(
    codes: tl.tensor, scales: tl.tensor, token: tl.tensor, run: tl.tensor, PLANE: tl.constexpr
) -> tl.tuple:
    """Runs of 16 codes in tokens' rows, and their scales."""
    WORDS: tl.constexpr = PLANE.bits // 2
    words = load_runs(codes + (token * PLANE.code_stride + run * WORDS), WORDS)
    return words, load_runs(scales + (token * PLANE.scale_stride + run // 2), 1)


@triton.jit
def decode_runs(
    codes: tl.tensor, scales: tl.tensor, PLANE: tl.constexpr, PTX: tl.constexpr
) -> tl.tensor:
    words = words_of(codes)
    scale, minimum = halves_of(scales)
    w = ()
    for pair in tl.static_range(8):
        w += decode(words, words, pair, PLANE.bits, 0, (scale, scale), -minimum, PTX)
    return sixteen(w)


@triton.jit
def read_tokens(
    plane: tl.tensor, token: tl.tensor, BLOCK: tl.constexpr, PLANE: tl.constexpr, PTX: tl.constexpr
) -> tl.tensor:
    """The rows of tokens [N, 1], as float16 [N, BLOCK]. Past the head's end come finite numbers."""
    if PLANE.bits == 16:
        rows = read_columns(plane + token * PLANE.code_stride, 0, BLOCK, PLANE.dim)
    else:
        run = tl.minimum(tl.arange(0, BLOCK // 16), PLANE.dim // 16 - 1)[None, :]
        codes, scales = fetch_runs(plane, plane + PLANE.scales_at, token, run, PLANE)
        rows = tl.reshape(decode_runs(codes, scales, PLANE, PTX), token.shape[0], BLOCK)
    return rows


@triton.jit
def _rotated(
    x: tl.tensor,
    gain: tl.tensor,
    frequencies: tl.tensor,
    position: tl.tensor,
    eps: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PAIRS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> tl.tensor:
    """A token's heads [ROWS, BLOCK], normalised if there is a gain, and rotated."""
    head, d = tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    partner = tl.where(d < PAIRS, d + PAIRS, d - PAIRS)
    angle = position.to(tl.float32) * load_float(frequencies + d % PAIRS, d < 2 * PAIRS)
    own, other = tl.cos(angle), tl.where(d < PAIRS, -1.0, 1.0) * tl.sin(angle)
    if gain is not None:
        own *= load_float(gain + d, d < DIM)
        other *= load_float(gain + partner, d < DIM)
    await_inputs(EARLY)
    mask = (head < HEADS) & (d < DIM)
    values = load_float(x + head * DIM + d, mask)
    turned = values * own + load_float(x + head * DIM + partner, mask) * other
    if gain is not None:
        turned *= tl.rsqrt(tl.sum(values * values, 1) / DIM + eps)[:, None]
    return turned


@triton.jit
def _write(
    heads: tl.tensor, token: tl.tensor, x: tl.tensor, mask: tl.tensor, PLANE: tl.constexpr
) -> None:
    """Encode x [heads, BLOCK] as `planes.quantise` does, into each head's plane [heads, 1]."""
    ROWS: tl.constexpr = x.shape[0]
    BLOCK: tl.constexpr = x.shape[1]
    row = heads + token * PLANE.code_stride
    if PLANE.bits != 16:
        BITS: tl.constexpr = PLANE.bits
        TOP: tl.constexpr = (1 << BITS) - 1
        groups = tl.reshape(x, ROWS, BLOCK // 32, 32)
        low = tl.min(groups, 2)
        minimum, scale = (-low).to(tl.float16), ((tl.max(groups, 2) - low) / TOP).to(tl.float16)
        step = tl.maximum(scale.to(tl.float32), 1e-30)[:, :, None]
        exact = (groups + minimum.to(tl.float32)[:, :, None]) / step
        codes = (tl.minimum(tl.maximum(exact, 0.0), TOP) + 0.5).to(tl.int32)
        place = tl.arange(0, 32 // BITS)[None, None, :]
        codes = tl.reshape(codes, ROWS, BLOCK * BITS // 32, 32 // BITS)
        word = tl.arange(0, BLOCK * BITS // 32)[None, :]
        words = tl.sum(codes << (place // 2 * BITS + place % 2 * 16), 2)
        tl.store(row + word, words, mask & (word < PLANE.code_stride))
        group = tl.arange(0, BLOCK // 32)[None, :]
        both = scale.to(tl.uint16, bitcast=True).to(tl.int32)
        both |= minimum.to(tl.uint16, bitcast=True).to(tl.int32) << 16
        scales = heads + PLANE.scales_at + token * PLANE.scale_stride
        tl.store(scales + group, both, mask & (group < PLANE.scale_stride))
    else:
        d = tl.arange(0, BLOCK)[None, :]
        store_float(row + d, x, mask & (d < PLANE.code_stride))


@triton.jit
def append(
    queries: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    q_gain: tl.tensor,
    k_gain: tl.tensor,
    frequencies: tl.tensor,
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
    Q_ROWS: tl.constexpr,
    KV_ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Three programs a token: its queries go to `queries`, and its keys and values to its page."""
    row, job, d = tl.program_id(0), tl.program_id(1), tl.arange(0, BLOCK)[None, :]
    slot, count, start = session_of(batch, row // step_tokens)
    position = start + row % step_tokens
    if row % step_tokens >= count:
        await_inputs(EARLY)
    elif job == 0:
        at = row * HEADS * DIM
        turned = _rotated(
            q + at, q_gain, frequencies, position, eps, HEADS, DIM, PAIRS, Q_ROWS, BLOCK, EARLY
        )
        q_head = tl.arange(0, Q_ROWS)[:, None]
        store_float(queries + at + q_head * DIM + d, turned, (q_head < HEADS) & (d < DIM))
    else:
        page = tl.load(page_table + slot * table_stride + position // PAGE_TOKENS)
        head, at = tl.arange(0, KV_ROWS)[:, None], row * KV_HEADS * DIM
        offset, token = page.to(tl.int64) * page_stride + head * HEAD_STRIDE, position % PAGE_TOKENS
        if job == 1:
            x = _rotated(
                k + at,
                k_gain,
                frequencies,
                position,
                eps,
                KV_HEADS,
                DIM,
                PAIRS,
                KV_ROWS,
                BLOCK,
                EARLY,
            )
            _write(keys + offset, token, x, head < KV_HEADS, KEYS)
        else:
            await_inputs(EARLY)
            x = load_float(v + at + head * DIM + d, (head < KV_HEADS) & (d < DIM))
            _write(values + offset, token, x, head < KV_HEADS, VALUES)


def launch_append(op: ops.Attention, site: Site) -> Pointer:
    """Returns the rotated queries."""
    queries = site.temporary("fp16", site.shape.rows * op.q.width)
    scaling = op.q_scaling or op.k_scaling
    site.launch(
        append,
        (site.shape.rows, 3),
        queries=queries,
        q=op.q,
        k=op.k,
        v=op.v,
        q_gain=op.q_scaling.weight if op.q_scaling else None,
        k_gain=op.k_scaling.weight if op.k_scaling else None,
        frequencies=op.frequencies,
        eps=float(scaling.eps) if scaling else 0.0,
        HEADS=op.heads,
        KV_HEADS=op.kv_heads,
        DIM=op.head_dim,
        PAIRS=op.frequencies.size,
        Q_ROWS=covering(op.heads),
        KV_ROWS=covering(op.kv_heads),
        BLOCK=covering(op.head_dim),
        **page_arguments(op, site),
    )
    return queries
