"""Attention for long prefill steps: pages are decoded once, not once for every tile of queries.

The context is taken a window at a time, so that the float16 copy stays small. A query's result so
far is carried from window to window.
"""

import math
from typing import Any

import triton
import triton.language as tl

from mag.kernels import control, ops
from mag.kernels.triton.attention import NEVER, absorb, head_block, store_gated
from mag.kernels.triton.common import PAGE_TOKENS, session_of
from mag.kernels.triton.launch import Site, cdiv
from mag.kernels.triton.pages import launch_append, page_arguments, read_tokens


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
    PTX: tl.constexpr,
) -> None:
    first, kv_head = tl.program_id(0) * PAGE_TOKENS, tl.program_id(1)
    slot, count, start = session_of(batch, 0)
    if (begin + first < start + count) & (count > 0):
        page = tl.load(page_table + slot * table_stride + (begin + first) // PAGE_TOKENS)
        offset = page.to(tl.int64) * page_stride + kv_head * HEAD_STRIDE
        token = tl.arange(0, PAGE_TOKENS)[:, None]
        written = tl.minimum(token, start + count - 1 - begin - first)
        rows = (
            window + (2 * kv_head * WINDOW + first + token) * BLOCK + tl.arange(0, BLOCK)[None, :]
        )
        tl.store(rows, read_tokens(keys + offset, written, BLOCK, KEYS, PTX))
        tl.store(rows + WINDOW * BLOCK, read_tokens(values + offset, written, BLOCK, VALUES, PTX))


@triton.jit
def attend_window(
    out: tl.tensor,
    carried: tl.tensor,
    log_sums: tl.tensor,
    queries: tl.tensor,
    gate: tl.tensor,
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
) -> None:
    kv_head, tile = tl.program_id(0), tl.num_programs(1) - 1 - tl.program_id(1)
    _, count, start = session_of(batch, 0)
    end = start + tl.minimum((tile * BM + BM - 1) // GROUP + 1, count)
    if (tile * BM < count * GROUP) & (begin < end):
        pair, d = tile * BM + tl.arange(0, BM), tl.arange(0, BLOCK)[None, :]
        token = pair // GROUP
        row = token * HEADS + kv_head * GROUP + pair % GROUP
        at, mask = row[:, None] * DIM + d, (token < count)[:, None] & (d < DIM)
        q = tl.load(queries + at, mask, 0.0)
        top, total = tl.full((BM,), NEVER, tl.float32), tl.zeros((BM,), tl.float32)
        y = tl.zeros((BM, BLOCK), tl.float32)
        newest = (start + token - begin)[:, None]
        for first in range(0, tl.minimum(end - begin, WINDOW), BN):
            position = first + tl.arange(0, BN)
            k = window + (2 * kv_head * WINDOW + position[:, None]) * BLOCK + d
            scores = tl.dot(q, tl.trans(tl.load(k)))
            shares, kept, top, total = absorb(
                scores, position[None, :] <= newest, scale, top, total
            )
            y = tl.dot(shares, tl.load(k + WINDOW * BLOCK), y * kept[:, None])
        earlier = tl.load(log_sums + row, (token < count) & (begin > 0), NEVER)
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
            tl.store(log_sums + row, new_top + tl.log2(total), token < count)


def lower(op: ops.Attention, site: Site) -> None:
    """For steps of one session."""
    rows, config, block = site.shape.rows * op.heads, site.config, head_block(op)
    group, token_bytes = op.heads // op.kv_heads, 4 * op.kv_heads * block
    pages = max((config["window_kib"] << 10) // (token_bytes * control.PAGE_TOKENS), 1)
    tokens = pages * control.PAGE_TOKENS
    queries = launch_append(op, site)
    shared: dict[str, Any] = {
        "window": site.temporary("fp16", tokens * token_bytes // 2),
        "WINDOW": tokens,
    }
    carried, log_sums = site.temporary("fp32", rows * op.head_dim), site.temporary("fp32", rows)
    for begin in range(0, site.frame.tables.pages.shape[1] * control.PAGE_TOKENS, tokens):
        site.launch(
            expand_window,
            (pages, op.kv_heads),
            warps=8,
            begin=begin,
            BLOCK=block,
            **shared,
            **page_arguments(op, site),
        )
        site.launch(
            attend_window,
            (op.kv_heads, cdiv(site.shape.tokens * group, config["m"])),
            warps=config["warps"],
            stages=config["stages"],
            out=op.out,
            carried=carried,
            log_sums=log_sums,
            queries=queries,
            gate=op.gate,
            begin=begin,
            scale=op.scale * math.log2(math.e),
            HEADS=op.heads,
            GROUP=group,
            DIM=op.head_dim,
            BLOCK=block,
            BM=config["m"],
            BN=config["n"],
            **shared,
        )
