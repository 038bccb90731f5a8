"""Attention for long prefill steps: pages are decoded once, not once for every tile of queries.

The context is taken a window at a time, so that the float16 copy stays small. A query's result so
far is carried from window to window. Positions count from the first page that the step sees.
"""

import math
from typing import Any

import triton
import triton.language as tl

from mag.kernels.backends.triton.attention.append_kv import launch_append
from mag.kernels.backends.triton.attention.flash import absorb, head_block, value_block
from mag.kernels.backends.triton.attention.pages import (
    first_seen,
    page_arguments,
    page_at,
    pages_of,
    read_tokens,
)
from mag.kernels.backends.triton.attention.work import NEVER, sink_of
from mag.kernels.backends.triton.core.common import PAGE_TOKENS, session_of, store_gated
from mag.kernels.backends.triton.core.launch import Site, cdiv
from mag.kernels.ir import control, ops


@triton.jit
def expand_window(
    window: tl.tensor,  # [KV heads, 2, WINDOW, BLOCK]
    keys: tl.tensor,
    values: tl.tensor,
    page_table: tl.tensor,
    batch: tl.tensor,
    table_stride: tl.tensor,
    page_stride: tl.tensor,
    begin: tl.tensor,
    WINDOW: tl.constexpr,
    BLOCK: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    REACH: tl.constexpr,
    PTX: tl.constexpr,
) -> None:
    first, kv_head = tl.program_id(0) * PAGE_TOKENS, tl.program_id(1)
    slot, count, start = session_of(batch, 0)
    begin += first_seen(start, PAGE_TOKENS, REACH)
    if (begin + first < start + count) & (count > 0):
        pages = pages_of(page_table, table_stride, slot, tl.zeros_like(slot), REACH)
        offset = page_at(pages, begin + first, page_stride, REACH) + kv_head * HEAD_STRIDE
        token = tl.arange(0, PAGE_TOKENS)[:, None]
        written = tl.minimum(token, start + count - 1 - begin - first)
        rows = (
            window + (2 * kv_head * WINDOW + first + token) * BLOCK + tl.arange(0, BLOCK)[None, :]
        )
        tl.store(rows, read_tokens(keys + offset, written, 0, BLOCK, KEYS, PTX))
        v = read_tokens(values + offset, written, 0, BLOCK, VALUES, PTX)
        tl.store(rows + WINDOW * BLOCK, v)


@triton.jit
def attend_window(
    out: tl.tensor,
    carried: tl.tensor,
    log_sums: tl.tensor,  # [rows, BLOCK / BV]
    queries: tl.tensor,
    gate: tl.tensor,
    sinks: tl.tensor,
    window: tl.tensor,
    batch: tl.tensor,
    begin: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    WINDOW: tl.constexpr,
    BLOCK: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BV: tl.constexpr,
    REACH: tl.constexpr,
) -> None:
    SLICES: tl.constexpr = BLOCK // BV
    kv_head, part = tl.program_id(0) // SLICES, tl.program_id(0) % SLICES
    tile = tl.num_programs(1) - 1 - tl.program_id(1)
    _, count, start = session_of(batch, 0)
    start -= first_seen(start, PAGE_TOKENS, REACH)
    end = start + tl.minimum((tile * BM + BM - 1) // GROUP + 1, count)
    if (tile * BM < count * GROUP) & (begin < end):
        pair, d = tile * BM + tl.arange(0, BM), tl.arange(0, BLOCK)[None, :]
        token = pair // GROUP
        row = token * HEADS + kv_head * GROUP + pair % GROUP
        q = tl.load(queries + (row[:, None] * DIM + d), (token < count)[:, None] & (d < DIM), 0.0)
        j = d if SLICES == 1 else part * BV + tl.arange(0, BV)[None, :]
        at, mask = row[:, None] * DIM + j, (token < count)[:, None] & (j < DIM)
        top, total = tl.full((BM,), NEVER, tl.float32), tl.zeros((BM,), tl.float32)
        y = tl.zeros((BM, BV), tl.float32)
        newest = (start + token - begin)[:, None]
        oldest = first_seen(start + tile * BM // GROUP - begin, BN, REACH)
        for first in range(oldest, tl.minimum(end - begin, WINDOW), BN):
            position = first + tl.arange(0, BN)
            k = window + (2 * kv_head * WINDOW + position[:, None]) * BLOCK
            scores = tl.dot(q, tl.trans(tl.load(k + d)))
            visible = position[None, :] <= newest
            if REACH.window != 0:
                visible &= position[None, :] > newest - REACH.window
            shares, kept, top, total = absorb(scores, visible, scale, top, total)
            y = tl.dot(shares, tl.load(k + j + WINDOW * BLOCK), y * kept[:, None])
        sums = log_sums + row * SLICES + part
        earlier = tl.load(sums, (token < count) & (begin > 0), NEVER)
        if sinks is not None:
            earlier = tl.where(begin > 0, earlier, sink_of(sinks, kv_head * GROUP + pair % GROUP))
        new_top = tl.maximum(top, earlier)
        own, other = tl.exp2(top - new_top), tl.exp2(earlier - new_top)
        total = total * own + other
        y *= (own / total)[:, None]
        if begin > 0:
            y += tl.load(carried + at, mask, 0.0) * (other / total)[:, None]
        if end <= begin + WINDOW:
            store_gated(out, gate, at, y, mask)
        else:
            tl.debug_barrier()  # other threads hold copies of what is about to be replaced
            tl.store(carried + at, y, mask)
            tl.store(sums, new_top + tl.log2(total), token < count)


def lower(op: ops.Attention, site: Site) -> None:
    """For steps of one session, in which a row sees no later one."""
    rows, config, block = site.shape.rows * op.heads, site.config, head_block(op)
    group, token_bytes = op.heads // op.kv_heads, 4 * op.kv_heads * block
    pages = max((config["window_kib"] << 10) // (token_bytes * control.PAGE_TOKENS), 1)
    most = site.frame.tables.pages.shape[1]
    if op.kv_cache.window:
        most = site.frame.staged_rings[op.kv_cache].pages
        pages = min(pages, most)
    tokens, slices = pages * control.PAGE_TOKENS, block // value_block(op, config)
    queries = launch_append(op, site)
    shared: dict[str, Any] = {
        "window": site.temporary("fp16", tokens * token_bytes // 2),
        "WINDOW": tokens,
        **page_arguments(op, site),
    }
    carried, log_sums = (site.temporary("fp32", rows * n) for n in (op.head_dim, slices))
    for begin in range(0, most * control.PAGE_TOKENS, tokens):
        site.launch(
            expand_window,
            (pages, op.kv_heads),
            warps=8,
            begin=begin,
            BLOCK=block,
            **shared,
        )
        site.launch(
            attend_window,
            (op.kv_heads * slices, cdiv(site.shape.tokens * group, config["m"])),
            warps=config["warps"],
            stages=config["stages"],
            out=op.out,
            carried=carried,
            log_sums=log_sums,
            queries=queries,
            gate=op.gate,
            sinks=op.sinks,
            begin=begin,
            scale=op.scale * math.log2(math.e),
            HEADS=op.heads,
            GROUP=group,
            DIM=op.head_dim,
            BLOCK=block,
            BM=config["m"],
            BN=config["n"],
            BV=value_block(op, config),
            **shared,
        )
