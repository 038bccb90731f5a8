"""Flash attention over pages as they are stored.

A tile's rows are the (token, head) pairs that share a KV head, so a page is decoded once for all
of them. Where that leaves too few programs, as in decoding, the context is split among more. A
head too wide for the registers is shared too: each program then works out some of its columns.
"""

import math

import triton
import triton.language as tl

from mag.kernels.backends.triton.attention.append_kv import launch_append
from mag.kernels.backends.triton.attention.pages import (
    first_seen,
    page_arguments,
    page_at,
    pages_of,
    prefetch_head,
    read_tokens,
)
from mag.kernels.backends.triton.core.common import (
    PAGE_TOKENS,
    await_inputs,
    load_float,
    session_of,
    sigmoid,
    store_float,
)
from mag.kernels.backends.triton.core.launch import Site, cdiv, covering
from mag.kernels.ir import ops

_MOST_SPLITS = 256
NEVER = tl.constexpr(-1e30)  # a score that gets no weight, and is finite so that it gives no NaN


@triton.jit
def store_gated(
    out: tl.tensor, gate: tl.tensor, at: tl.tensor, y: tl.tensor, mask: tl.tensor
) -> None:
    if gate is not None:
        y *= sigmoid(load_float(gate + at, mask))
    store_float(out + at, y, mask)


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
def split_context(
    start: tl.tensor, count: tl.tensor, splits: tl.tensor, TILE: tl.constexpr, REACH: tl.constexpr
) -> tl.tuple:
    """The positions that a session's step reads, from and to, and the tiles in each split."""
    low, high = first_seen(start, TILE, REACH), start if REACH.sight == "past" else start + count
    return low, high, tl.cdiv(tl.cdiv(high - low, TILE), splits)


@triton.jit
def attend(
    out: tl.tensor,
    log_sums: tl.tensor,  # None unless split; then `out` takes a result for each split
    queries: tl.tensor,
    gate: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    page_table: tl.tensor,
    batch: tl.tensor,
    step_tokens: tl.tensor,
    table_stride: tl.tensor,
    page_stride: tl.tensor,
    scale: tl.tensor,  # includes log2(e)
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BV: tl.constexpr,
    PREFETCH: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    REACH: tl.constexpr,
    PTX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    tile = tl.num_programs(0) - 1 - tl.program_id(0)  # the longest first
    item, column = tl.program_id(1) // (BLOCK // BV), tl.program_id(1) % (BLOCK // BV) * BV
    session, kv_head = item // (HEADS // GROUP), item % (HEADS // GROUP)
    split, splits = tl.program_id(2), tl.num_programs(2)
    slot, count, start = session_of(batch, session)
    await_inputs(PDL)
    low, high, tiles = split_context(start, count, splits, BN, REACH)
    begin = low + split * (tiles * BN)
    if (tile * BM < count * GROUP) & (begin < high):
        pair, d = tile * BM + tl.arange(0, BM), tl.arange(0, BLOCK)[None, :]
        token = pair // GROUP
        row = (session * step_tokens + token) * HEADS + kv_head * GROUP + pair % GROUP
        q = tl.load(queries + row[:, None] * DIM + d, (token < count)[:, None] & (d < DIM), 0.0)
        if REACH.sight == "own":
            end = start + tl.minimum((tile * BM + BM - 1) // GROUP + 1, count)
            newest = tl.minimum(start + token, end - 1)[:, None]
        else:
            end, newest = high, high - 1
        stop = tl.minimum(begin + tiles * BN, end)
        if REACH.window != 0:
            begin = tl.maximum(begin, first_seen(start + tile * BM // GROUP, BN, REACH))
        pages = pages_of(page_table, table_stride, slot, session, REACH)
        if PREFETCH:
            head = keys + kv_head * HEAD_STRIDE
            prefetch_head(head + page_at(pages, begin, page_stride, REACH), HEAD_STRIDE, PTX)
        top, total = tl.full((BM,), NEVER, tl.float32), tl.zeros((BM,), tl.float32)
        y = tl.zeros((BM, BV), tl.float32)
        for first in range(begin, stop, BN):
            offset = page_at(pages, first, page_stride, REACH) + kv_head * HEAD_STRIDE
            if PREFETCH:
                ahead = page_at(
                    pages, tl.minimum(first + PAGE_TOKENS, stop - 1), page_stride, REACH
                )
                prefetch_head(head + ahead, HEAD_STRIDE, PTX)
            position = first + tl.arange(0, BN)
            written = (tl.minimum(position, end - 1) & (PAGE_TOKENS - 1))[:, None]
            scores = tl.dot(q, tl.trans(read_tokens(keys + offset, written, 0, BLOCK, KEYS, PTX)))
            visible = position[None, :] <= newest
            if REACH.window != 0:
                visible &= position[None, :] > (start + token - REACH.window)[:, None]
            shares, kept, top, total = absorb(scores, visible, scale, top, total)
            v = read_tokens(values + offset, written, column, BV, VALUES, PTX)
            y = tl.dot(shares, v, y * kept[:, None])
        total = tl.maximum(total, 1e-30)
        y *= (1.0 / total)[:, None]
        j = column + tl.arange(0, BV)[None, :]
        mask = (token < count)[:, None] & (j < DIM)
        if log_sums is None:
            store_gated(out, gate, row[:, None] * DIM + j, y, mask)
        else:
            tl.store(out + (row * splits + split)[:, None] * DIM + j, y, mask)
            tl.store(log_sums + row * splits + split, top + tl.log2(total), token < count)


@triton.jit
def join_splits(
    out: tl.tensor,
    parts: tl.tensor,
    log_sums: tl.tensor,
    gate: tl.tensor,
    batch: tl.tensor,
    step_tokens: tl.tensor,
    splits: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BN: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK: tl.constexpr,
    REACH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row, d = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    _, count, start = session_of(batch, row // HEADS // step_tokens)
    await_inputs(PDL)
    if row // HEADS % step_tokens < count:
        split = tl.arange(0, SPLITS)
        low, high, tiles = split_context(start, count, splits, BN, REACH)
        used = low + split * tiles * BN < high
        at = row * splits + split
        sums = tl.load(log_sums + at, used, -float("inf"))
        y = load_float(parts + at[:, None] * DIM + d[None, :], used[:, None] & (d < DIM)[None, :])
        shares = tl.exp2(sums - tl.max(sums, 0))
        joined = tl.sum(y * shares[:, None], 0) / tl.sum(shares, 0)
        store_gated(out, gate, row * DIM + d, joined, d < DIM)


def head_block(op: ops.Attention) -> int:
    return max(covering(op.head_dim), 64)  # narrower is miscompiled; see `delta_step.heads_of`


def value_block(op: ops.Attention, site: Site) -> int:
    """The columns of a head that one program works out."""
    return min(head_block(op), site.config.get("columns", head_block(op)))


class Splits:
    """Shares the context among enough programs to fill the card, and joins their results."""

    def __init__(
        self, op: ops.Attention, site: Site, programs: int, tile: int, least: int = 1
    ) -> None:
        self._op, self._site, self._tile = op, site, tile
        self._rows = site.shape.rows * op.heads
        wanted = site.config["waves"] * site.card.processors // programs
        if op.kv_cache.window:
            wanted = min(wanted, cdiv(op.kv_cache.window + site.shape.tokens, tile) + 1)
        self.count = min(max(wanted, least), _MOST_SPLITS)
        results = self._rows * self.count
        self.parts = site.temporary("fp32", results * op.head_dim) if self.count > 1 else None
        self.log_sums = site.temporary("fp32", results) if self.count > 1 else None

    def join(self) -> None:
        op = self._op
        block = min(max(2048 // covering(self.count), 32), covering(op.head_dim))
        self._site.launch(
            join_splits,
            (self._rows, cdiv(op.head_dim, block)),
            out=op.out,
            parts=self.parts,
            log_sums=self.log_sums,
            gate=op.gate,
            splits=self.count,
            HEADS=op.heads,
            DIM=op.head_dim,
            BN=self._tile,
            SPLITS=covering(self.count),
            BLOCK=block,
            REACH=page_arguments(op, self._site)["REACH"],
        )


def lower(op: ops.Attention, site: Site) -> None:
    shape, config, group = site.shape, site.config, op.heads // op.kv_heads
    queries = launch_append(op, site)
    slices = head_block(op) // value_block(op, site)
    grid = cdiv(shape.tokens * group, config["m"]), shape.sessions * op.kv_heads * slices
    splits = Splits(op, site, math.prod(grid), config["n"])
    site.launch(
        attend,
        (*grid, splits.count),
        warps=config["warps"],
        stages=config["stages"],
        out=splits.parts or op.out,
        log_sums=splits.log_sums,
        queries=queries,
        gate=None if splits.parts else op.gate,
        scale=op.scale * math.log2(math.e),
        HEADS=op.heads,
        GROUP=group,
        DIM=op.head_dim,
        BLOCK=head_block(op),
        BM=config["m"],
        BN=config["n"],
        BV=value_block(op, site),
        PREFETCH=bool(config.get("prefetch")),
        **page_arguments(op, site),
    )
    if splits.parts:
        splits.join()
