"""Flash attention over pages as they are stored.

A tile's rows are the (token, head) pairs that share a KV head, so a page is decoded once for all
of them. Where that leaves too few programs, as in decoding, the context is split among more.
"""

import math
from collections.abc import Mapping

import triton
import triton.language as tl

from mag.kernels import ops
from mag.kernels.graph import Shape
from mag.kernels.triton.codes import read_tile
from mag.kernels.triton.common import (
    PAGE_TOKENS,
    await_inputs,
    load_float,
    session_of,
    sigmoid,
    store_float,
)
from mag.kernels.triton.launch import Card, Site, around, cdiv, covering
from mag.kernels.triton.pages import launch_append, page_arguments

_MOST_SPLITS = 256
NEVER = tl.constexpr(-1e30)  # a score that gets no weight, and is finite so that it gives no NaN


@triton.jit
def _page_tile(
    plane: tl.tensor, token: tl.tensor, BLOCK: tl.constexpr, PLANE: tl.constexpr, PTX: tl.constexpr
) -> tl.tensor:
    ROW: tl.constexpr = PLANE.row
    scales = plane + PLANE.scales_at + token * PLANE.scale_stride
    return read_tile(plane + token * PLANE.code_stride, scales, 0, BLOCK, ROW, PTX)


@triton.jit
def _store_gated(
    out: tl.tensor, gate: tl.tensor, at: tl.tensor, y: tl.tensor, mask: tl.tensor
) -> None:
    if gate is not None:
        y *= sigmoid(load_float(gate + at, mask))
    store_float(out + at, y, mask)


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
    HEAD_STRIDE: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    PTX: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    tile = tl.num_programs(0) - 1 - tl.program_id(0)  # the longest first
    session, kv_head = tl.program_id(1) // (HEADS // GROUP), tl.program_id(1) % (HEADS // GROUP)
    split, splits = tl.program_id(2), tl.num_programs(2)
    slot, count, start = session_of(batch, session)
    await_inputs(EARLY)
    each = tl.cdiv(tl.cdiv(start + count, BN), splits) * BN
    if (tile * BM < count * GROUP) & (split * each < start + count):
        pair, d = tile * BM + tl.arange(0, BM), tl.arange(0, BLOCK)[None, :]
        token = pair // GROUP
        row = (session * step_tokens + token) * HEADS + kv_head * GROUP + pair % GROUP
        mask = (token < count)[:, None] & (d < DIM)
        q = tl.load(queries + row[:, None] * DIM + d, mask, 0.0)
        end = start + tl.minimum((tile * BM + BM - 1) // GROUP + 1, count)
        newest = tl.minimum(start + token, end - 1)[:, None]
        top, total = tl.full((BM,), NEVER, tl.float32), tl.zeros((BM,), tl.float32)
        y = tl.zeros((BM, BLOCK), tl.float32)
        for first in range(split * each, tl.minimum(split * each + each, end), BN):
            page = tl.load(page_table + slot * table_stride + first // PAGE_TOKENS)
            offset = page.to(tl.int64) * page_stride + kv_head * HEAD_STRIDE
            position = first + tl.arange(0, BN)
            written = (tl.minimum(position, end - 1) & (PAGE_TOKENS - 1))[:, None]
            scores = tl.dot(q, tl.trans(_page_tile(keys + offset, written, BLOCK, KEYS, PTX)))
            scores = tl.where(position[None, :] <= newest, scores, -float("inf"))
            new_top = tl.maximum(top, tl.max(scores, 1) * scale)
            shares, kept = tl.exp2(scores * scale - new_top[:, None]), tl.exp2(top - new_top)
            top, total = new_top, total * kept + tl.sum(shares, 1)
            v = _page_tile(values + offset, written, BLOCK, VALUES, PTX)
            y = tl.dot(shares.to(tl.float16), v, y * kept[:, None])
        total = tl.maximum(total, 1e-30)
        y *= (1.0 / total)[:, None]
        if log_sums is None:
            _store_gated(out, gate, row[:, None] * DIM + d, y, mask)
        else:
            tl.store(out + (row * splits + split)[:, None] * DIM + d, y, mask)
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
    EARLY: tl.constexpr,
) -> None:
    row, d = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    _, count, start = session_of(batch, row // HEADS // step_tokens)
    await_inputs(EARLY)
    if row // HEADS % step_tokens < count:
        split = tl.arange(0, SPLITS)
        used = split * tl.cdiv(tl.cdiv(start + count, BN), splits) * BN < start + count
        at = row * splits + split
        sums = tl.load(log_sums + at, used, -float("inf"))
        y = load_float(parts + at[:, None] * DIM + d[None, :], used[:, None] & (d < DIM)[None, :])
        shares = tl.exp2(sums - tl.max(sums, 0))
        joined = tl.sum(y * shares[:, None], 0) / tl.sum(shares, 0)
        _store_gated(out, gate, row * DIM + d, joined, d < DIM)


def candidates(op: ops.Attention, shape: Shape, card: Card) -> list[Mapping[str, int]]:
    wide = op.head_dim > 128
    n = 32 if wide and not card.roomy else 64
    if shape.tokens == 1:
        return around(
            {"m": 16, "n": n, "warps": 4, "stages": 3 if card.roomy else 2, "waves": 2},
            {"n": 32, "waves": 4},
            {"n": 32},
            {"waves": 1, "warps": 8},
            {"stages": 1},
            {"n": 32, "warps": 2, "waves": 4},
        )
    if not card.roomy:
        return around({"m": 64, "n": n, "warps": 4, "stages": 1, "waves": 2}, {"stages": 2})
    return around(
        {"m": 128, "n": n, "warps": 8, "stages": 3, "waves": 1},
        {"n": 32},
        {"m": 64, "warps": 4, "n": 32, "waves": 2},
        {"stages": 2},
    )


def lower(op: ops.Attention, site: Site) -> None:
    shape, config, group = site.shape, site.config, op.heads // op.kv_heads
    queries = launch_append(op, site)
    grid = cdiv(shape.tokens * group, config["m"]), shape.sessions * op.kv_heads
    wanted = config["waves"] * site.card.processors // math.prod(grid)
    splits, rows = min(max(wanted, 1), _MOST_SPLITS), shape.rows * op.heads
    parts = site.temporary("fp32", rows * splits * op.head_dim) if splits > 1 else None
    log_sums = site.temporary("fp32", rows * splits) if splits > 1 else None
    site.launch(
        attend,
        (*grid, splits),
        warps=config["warps"],
        stages=config["stages"],
        out=parts or op.out,
        log_sums=log_sums,
        queries=queries,
        gate=None if parts else op.gate,
        scale=op.scale * math.log2(math.e),
        HEADS=op.heads,
        GROUP=group,
        DIM=op.head_dim,
        BLOCK=covering(op.head_dim),
        BM=config["m"],
        BN=config["n"],
        **page_arguments(op, site),
    )
    if parts:
        block = min(max(2048 // covering(splits), 32), covering(op.head_dim))
        site.launch(
            join_splits,
            (rows, cdiv(op.head_dim, block)),
            out=op.out,
            parts=parts,
            log_sums=log_sums,
            gate=op.gate,
            splits=splits,
            HEADS=op.heads,
            DIM=op.head_dim,
            BN=config["n"],
            SPLITS=covering(splits),
            BLOCK=block,
        )
