"""Flash attention over pages as they are stored.

A program takes an item of `work.py`, so a page is decoded once for a whole tile of queries. A head
too wide for the registers is shared too: each program then works out some of its columns.
"""

import math
from collections.abc import Mapping

import triton
import triton.language as tl

from mag.kernels.backends.triton.attention.pages import (
    first_seen,
    page_arguments,
    page_at,
    pages_of,
    prefetch_head,
    read_tokens,
)
from mag.kernels.backends.triton.attention.work import NEVER, Work, in_parts, item_of, sink_of
from mag.kernels.backends.triton.core.common import (
    COUNT,
    FIRST,
    MEMBERS,
    PAGE_TOKENS,
    ROW_FIELDS,
    await_inputs,
    session_of,
    store_gated,
)
from mag.kernels.backends.triton.core.launch import Pointer, Site, covering
from mag.kernels.ir import ops


@triton.jit
def absorb(
    scores: tl.tensor, visible: tl.tensor, scale: tl.tensor, top: tl.tensor, total: tl.tensor
) -> tl.tuple:
    """One step of the running softmax along the last axis: the new scores' shares, the factor for
    what came before, and the new `top` and `total`.
    """
    scores = tl.where(visible, scores, -float("inf"))
    new_top = tl.maximum(top, tl.max(scores, -1) * scale)
    shares, kept = tl.exp2(scores * scale - tl.expand_dims(new_top, -1)), tl.exp2(top - new_top)
    return shares.to(tl.float16), kept, new_top, total * kept + tl.sum(shares, -1)


@triton.jit
def queries_of(
    batch: tl.tensor,
    span: tl.tensor,
    kv_head: tl.tensor,
    pair: tl.tensor,
    step_tokens: tl.tensor,
    S: tl.constexpr,
) -> tl.tuple:
    """The places of a span's pairs among the step's heads, and which of them are real."""
    entry, token = batch + span * ROW_FIELDS, pair // S.group
    if S.common:
        member = token // step_tokens
        counts = tl.load(entry + member * ROW_FIELDS + COUNT, member < tl.load(entry + MEMBERS), 0)
        real = token % step_tokens < counts
    else:
        real = token < tl.load(entry + COUNT)
    row = tl.load(entry + FIRST) + token
    return (row * S.kv_heads + kv_head) * S.group + pair % S.group, real


@triton.jit
def scores_in_slices(
    queries: tl.tensor,
    real: tl.tensor,
    keys: tl.tensor,
    tokens: tl.tensor,
    width: tl.tensor,
    BK: tl.constexpr,
    KEYS: tl.constexpr,
    PTX: tl.constexpr,
) -> tl.tensor:
    """Reads the queries again for each tile of keys, BK columns at a time, to save registers.

    `width` is the head's. Were it a constant, LLVM would unroll the loop and keep them all.
    """
    scores = tl.zeros((queries.shape[0], tokens.shape[0]), tl.float32)
    for column in range(0, width, BK):
        d = column + tl.arange(0, BK)[None, :]
        q = tl.load(queries + d, real[:, None] & (d < KEYS.dim), 0.0)
        scores = tl.dot(q, tl.trans(read_tokens(keys, tokens, column, BK, KEYS, PTX)), scores)
    return scores


@triton.jit
def attend(
    out: tl.tensor,
    work: tl.tensor,
    parts: tl.tensor,
    log_sums: tl.tensor,
    queries: tl.tensor,
    gate: tl.tensor,
    sinks: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    page_table: tl.tensor,
    batch: tl.tensor,
    step_tokens: tl.tensor,
    table_stride: tl.tensor,
    page_stride: tl.tensor,
    scale: tl.tensor,  # includes log2(e)
    width: tl.tensor,  # of a head, if it is read in slices
    S: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    BV: tl.constexpr,
    PREFETCH: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    REACH: tl.constexpr,
    PTX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    BM: tl.constexpr = S.pairs
    busy, span, kv_head, tile, begin, end, splits = item_of(work, S)
    column = tl.program_id(1) * BV
    slot, _, start = session_of(batch, span)
    await_inputs(PDL)
    if busy:
        pair, d = tile * BM + tl.arange(0, BM), tl.arange(0, BLOCK)[None, :]
        row, real = queries_of(batch, span, kv_head, pair, step_tokens, S)
        if width is None:
            q = tl.load(queries + row[:, None] * DIM + d, real[:, None] & (d < DIM), 0.0)
        own = (start + pair // S.group)[:, None]
        if REACH.sight == "own" and not S.common:
            end = tl.minimum(end, start + (tile * BM + BM - 1) // S.group + 1)
            newest = tl.minimum(own, end - 1)
        else:
            newest = end - 1
        if REACH.window != 0:
            begin = tl.maximum(begin, first_seen(start + tile * BM // S.group, BN, REACH))
        pages = pages_of(page_table, table_stride, slot, span, REACH)
        if PREFETCH:
            head = keys + kv_head * HEAD_STRIDE
            prefetch_head(head + page_at(pages, begin, page_stride, REACH), HEAD_STRIDE, PTX)
        top, total = tl.full((BM,), NEVER, tl.float32), tl.zeros((BM,), tl.float32)
        y = tl.zeros((BM, BV), tl.float32)
        for first in range(begin, end, BN):
            offset = page_at(pages, first, page_stride, REACH) + kv_head * HEAD_STRIDE
            if PREFETCH:
                ahead = page_at(pages, tl.minimum(first + PAGE_TOKENS, end - 1), page_stride, REACH)
                prefetch_head(head + ahead, HEAD_STRIDE, PTX)
            position = first + tl.arange(0, BN)
            written = (tl.minimum(position, end - 1) & (PAGE_TOKENS - 1))[:, None]
            at = keys + offset
            if width is None:
                scores = tl.dot(q, tl.trans(read_tokens(at, written, 0, BLOCK, KEYS, PTX)))
            else:
                rows = queries + row[:, None] * DIM
                scores = scores_in_slices(rows, real, at, written, width, BK, KEYS, PTX)
            visible = position[None, :] <= newest
            if REACH.window != 0:
                visible &= position[None, :] > own - REACH.window
            shares, kept, top, total = absorb(scores, visible, scale, top, total)
            v = read_tokens(values + offset, written, column, BV, VALUES, PTX)
            y = tl.dot(shares, v, y * kept[:, None])
        total = tl.maximum(total, 1e-30)
        y *= (1.0 / total)[:, None]
        j = column + tl.arange(0, BV)[None, :]
        mask = real[:, None] & (j < DIM)
        if not S.direct or in_parts(batch, span, splits, S):
            part = tl.program_id(0) * BM + tl.arange(0, BM)
            tl.store(parts + part[:, None] * DIM + j, y, mask)
            tl.store(log_sums + part, top + tl.log2(total), real)
        else:
            if sinks is not None:
                sunk = tl.exp2(sink_of(sinks, kv_head * S.group + pair % S.group) - top)
                y *= (total / (total + sunk))[:, None]
            store_gated(out, gate, row[:, None] * DIM + j, y, mask)


def head_block(op: ops.Attention) -> int:
    return max(covering(op.head_dim), 64)  # narrower is miscompiled; see `delta_step.heads_of`


def value_block(op: ops.Attention, config: Mapping[str, int]) -> int:
    """The columns of a head that one program works out."""
    return min(head_block(op), config.get("columns", head_block(op)))


def plan(op: ops.Attention, site: Site, config: Mapping[str, int], common: bool) -> Work:
    at_once = config["waves"] * site.card.processors * value_block(op, config) // head_block(op)
    pairs, tile = config["m"], config["n"]
    return Work(op, site, pairs=pairs, tile=tile, at_once=at_once, starting=1, common=common)


def launch(
    op: ops.Attention, site: Site, config: Mapping[str, int], work: Work, queries: Pointer
) -> None:
    site.launch(
        attend,
        (work.items, head_block(op) // value_block(op, config)),
        warps=config["warps"],
        stages=config["stages"],
        out=op.out,
        queries=queries,
        gate=op.gate,
        sinks=op.sinks,
        scale=op.scale * math.log2(math.e),
        width=op.head_dim if "slice" in config else None,
        S=work.spans,
        DIM=op.head_dim,
        BLOCK=head_block(op),
        BN=config["n"],
        BK=config.get("slice"),
        BV=value_block(op, config),
        PREFETCH=bool(config.get("prefetch")),
        **work.arguments,
        **page_arguments(op, site),
    )
