"""Sparse and latent attention, in which each key has an address of its own.

A program takes the queries of a few tokens that share a KV head, against a share of what they see.
In sparse attention that is one token, since each has chosen its own blocks.
"""

import math
from typing import Any

import triton
import triton.language as tl

from mag.kernels.backends.triton.attention.append_kv import launch_append
from mag.kernels.backends.triton.attention.flash import absorb, scores_in_slices
from mag.kernels.backends.triton.attention.pages import page_arguments, page_at, read_tokens
from mag.kernels.backends.triton.attention.work import NEVER
from mag.kernels.backends.triton.core.common import (
    PAGE_TOKENS,
    await_inputs,
    first_tile,
    is_real,
    load_float,
    session_of,
    store_gated,
    tile_of,
)
from mag.kernels.backends.triton.core.launch import Card, Site, around, cdiv, covering
from mag.kernels.backends.triton.core.registry import CANDIDATES, LOWERINGS, Configs
from mag.kernels.ir import control
from mag.kernels.ir.graph import Shape
from mag.kernels.ir.ops.latent_attention import LatentAttention
from mag.kernels.ir.ops.sparse_attention import SparseAttention
from mag.kernels.ir.weights import KvType

NOT_FINITE = tl.constexpr(control.NOT_FINITE)
_JOINED = 64  # columns a program
_MOST_SPLITS = 128


@triton.jit
def _columns(
    heads: tl.tensor,
    token: tl.tensor,
    FIRST: tl.constexpr,
    BLOCK: tl.constexpr,
    HEAD: tl.constexpr,
    PTX: tl.constexpr,
) -> tl.tensor:
    """As `read_tokens`, from a column that is no multiple of BLOCK."""
    if HEAD.bits == 16:
        column = FIRST + tl.arange(0, BLOCK)[None, :]
        rows = tl.load(heads + token * HEAD.code_stride + column, column < HEAD.dim, 0.0)
    else:
        rows = read_tokens(heads, token, FIRST, BLOCK, HEAD, PTX)
    return rows


@triton.jit
def attend_by_token(
    out: tl.tensor,
    parts: tl.tensor,  # [rows, heads, splits, WIDTH], if there are several splits
    log_sums: tl.tensor,
    queries: tl.tensor,
    gate: tl.tensor,
    chosen: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    page_table: tl.tensor,
    batch: tl.tensor,
    step_tokens: tl.tensor,
    table_stride: tl.tensor,
    page_stride: tl.tensor,
    scale: tl.tensor,  # includes log2(e)
    key_width: tl.tensor,  # if keys are read in slices
    GROUP: tl.constexpr,
    COUNT: tl.constexpr,  # of chosen blocks
    SIZE: tl.constexpr,  # of each
    WIDTH: tl.constexpr,  # of a value
    BT: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    BLOCK: tl.constexpr,
    TURNED: tl.constexpr,  # covers the columns of a key that are no part of its value
    HEAD_STRIDE: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    REACH: tl.constexpr,
    PACKED: tl.constexpr,
    PTX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    LEAD: tl.constexpr = KEYS.dim - WIDTH
    kv_head, split, splits = tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    session, tile = tile_of(batch, tl.program_id(0), step_tokens, BT, PACKED)
    slot, count, start = session_of(batch, session)
    top_row = first_tile(batch, session, step_tokens, 1, PACKED)
    await_inputs(PDL)
    if tile * BT < count:
        pair, d = tl.arange(0, BM), tl.arange(0, BLOCK)[None, :]
        token = tile * BT + pair // GROUP
        real = (pair < BT * GROUP) & (token < count)
        head = ((top_row + token) * tl.num_programs(1) + kv_head) * GROUP + pair % GROUP
        own = queries + head[:, None] * KEYS.dim
        if key_width is None:
            q = tl.load(own + LEAD + d, real[:, None] & (d < WIDTH), 0.0)
            if LEAD != 0:
                turned = tl.arange(0, TURNED)[None, :]
                q_turned = tl.load(own + turned, real[:, None] & (turned < LEAD), 0.0)
        length = start + tl.minimum(tile * BT + BT, count)
        if chosen is None:
            runs = tl.cdiv(length, BN)
        else:
            blocks, whole = chosen + (top_row + tile) * COUNT, length // SIZE
            runs = tl.cdiv((COUNT + 1) * SIZE, BN)
        top, total = tl.full((BM,), NEVER, tl.float32), tl.zeros((BM,), tl.float32)
        y = tl.zeros((BM, BLOCK), tl.float32)
        for run in range(runs * split // splits, runs * (split + 1) // splits):
            position = run * BN + tl.arange(0, BN)
            if chosen is not None:  # the last block is the one that is not whole
                entry = position // SIZE
                block = tl.load(blocks + entry, entry < COUNT, -1)
                block = tl.where(entry == COUNT, whole, tl.where(block < whole, block, -1))
                position = tl.where(block < 0, length, block * SIZE + position % SIZE)
            visible = position[None, :] < tl.minimum(start + token + 1, length)[:, None]
            position = tl.where(position < length, position, 0)
            offset = page_at(page_table + slot * table_stride, position, page_stride, REACH)
            offset, place = (offset + kv_head * HEAD_STRIDE)[:, None], position % PAGE_TOKENS
            k = _columns(keys + offset, place[:, None], LEAD, BLOCK, KEYS, PTX)
            if key_width is None:
                scores = tl.dot(q, tl.trans(k))
                if LEAD != 0:
                    k_turned = _columns(keys + offset, place[:, None], 0, TURNED, KEYS, PTX)
                    scores = tl.dot(q_turned, tl.trans(k_turned), scores)
            else:
                at = keys + offset
                scores = scores_in_slices(own, real, at, place[:, None], key_width, BK, KEYS, PTX)
            shares, kept, top, total = absorb(scores, visible, scale, top, total)
            if LEAD == 0:
                k = _columns(values + offset, place[:, None], 0, BLOCK, VALUES, PTX)
            y = tl.dot(shares, k, y * kept[:, None])
        total = tl.maximum(total, 1e-30)
        y *= (1.0 / total)[:, None]
        if chosen is not None:
            y += tl.where(tl.load(blocks) == NOT_FINITE, float("nan"), 0.0)
        mask = real[:, None] & (d < WIDTH)
        if parts is None:
            store_gated(out, gate, head[:, None] * WIDTH + d, y, mask)
        else:
            tl.store(parts + (head * splits + split)[:, None] * WIDTH + d, y, mask)
            tl.store(log_sums + head * splits + split, top + tl.log2(total), real)


@triton.jit
def join_splits(
    out: tl.tensor,
    parts: tl.tensor,
    log_sums: tl.tensor,
    gate: tl.tensor,
    batch: tl.tensor,
    step_tokens: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    SPLITS: tl.constexpr,
    ROOM: tl.constexpr,
    BLOCK: tl.constexpr,
    PACKED: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    head, d = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    real, split = is_real(batch, head // HEADS, step_tokens, PACKED), tl.arange(0, ROOM)
    await_inputs(PDL)
    if real:
        logs = tl.load(log_sums + head * SPLITS + split, split < SPLITS, -float("inf"))
        at = (head * SPLITS + split)[:, None] * WIDTH + d[None, :]
        own = load_float(parts + at, (split < SPLITS)[:, None] & (d < WIDTH)[None, :])
        weights = tl.exp2(logs - tl.max(logs, 0))
        y = tl.sum(own * weights[:, None], 0) / tl.sum(weights, 0)
        store_gated(out, gate, head * WIDTH + d, y, d < WIDTH)


@CANDIDATES.register(SparseAttention, LatentAttention)
def candidates(
    op: SparseAttention | LatentAttention, shape: Shape, kv: KvType, card: Card
) -> Configs:
    least = max(covering(op.heads // op.kv_heads), 16)
    if card.gfx:  # whole heads would spill, as `choice._on_amd` explains
        warps = 8 if op.head_dim > 256 else 4
        return around({"m": least, "n": 32, "slice": 64, "warps": warps, "waves": 2}, {"waves": 1})
    if isinstance(op, SparseAttention):
        default = {"m": least, "n": 64 if card.roomy else 32, "warps": 4, "waves": 2}
        return around(default, {"n": 32}, {"n": 32, "waves": 4}, {"warps": 8})
    default = {"m": least, "n": 32 if card.roomy else 16, "warps": 8, "waves": 1}
    taller = [{"m": max(least, 64)}] * (shape.tokens > 1 and card.roomy)
    return around(default, *taller, {"n": 16, "waves": 2})


@LOWERINGS.register(SparseAttention, LatentAttention)
def lower(op: SparseAttention | LatentAttention, site: Site) -> None:
    config, group, width = site.config, op.heads // op.kv_heads, op.out.width // op.heads
    choice: dict[str, Any] = {"chosen": None, "COUNT": 0, "SIZE": 0}
    tokens, most = config["m"] // group, _MOST_SPLITS
    if isinstance(op, SparseAttention):
        choice = {"chosen": op.chosen, "COUNT": op.chosen.width, "SIZE": op.block}
        tokens, most = 1, min(cdiv(op.most_seen, config["n"]), most)
    tiles = site.shape.rows if tokens == 1 else site.tiles(tokens)
    splits = min(max(config["waves"] * site.card.processors // (tiles * op.kv_heads), 1), most)
    heads = site.shape.rows * op.heads
    shared: dict[str, Any] = {
        "out": op.out,
        "gate": op.gate,
        "parts": site.temporary("fp32", heads * splits * width) if splits > 1 else None,
        "log_sums": site.temporary("fp32", heads * splits) if splits > 1 else None,
        "WIDTH": width,
    }
    site.launch(
        attend_by_token,
        (tiles, op.kv_heads, splits),
        warps=config["warps"],
        queries=launch_append(op, site),
        scale=op.scale * math.log2(math.e),
        key_width=op.head_dim if "slice" in config else None,
        GROUP=group,
        BT=tokens,
        BM=config["m"],
        BN=config["n"],
        BK=config.get("slice"),
        BLOCK=max(covering(width), 64),  # as of `flash.head_block`
        TURNED=max(covering(max(op.head_dim - width, 1)), 64),
        **shared,
        **choice,
        **page_arguments(op, site),
    )
    if splits > 1:
        sizes: dict[str, Any] = {"HEADS": op.heads, "SPLITS": splits, "ROOM": covering(splits)}
        grid = heads, cdiv(width, _JOINED)
        site.launch(join_splits, grid, eager=True, BLOCK=_JOINED, **sizes, **shared)
