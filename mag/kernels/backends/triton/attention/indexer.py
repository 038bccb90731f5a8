"""The indexer: one kernel scores a session's blocks for a tile of tokens, and one chooses.

A row's scores take room for the longest context, so a long step's tiles take turns.
"""

from typing import Any

import triton
import triton.language as tl

from mag.kernels.backends.triton.attention.append_kv import launch_append
from mag.kernels.backends.triton.attention.pages import page_arguments, page_at
from mag.kernels.backends.triton.core.common import (
    PAGE_TOKENS,
    await_inputs,
    first_tile,
    session_of,
    tile_of,
)
from mag.kernels.backends.triton.core.launch import Site, cdiv, covering
from mag.kernels.backends.triton.core.registry import LOWERINGS
from mag.kernels.ir import control
from mag.kernels.ir.ops.indexer import Indexer

NOTHING, NOT_FINITE = tl.constexpr(control.NOTHING), tl.constexpr(control.NOT_FINITE)
_SCORE_BYTES = 64 << 20
_SCORED, _HELD = 64, 8192  # blocks: at a time, and in a choosing program's registers


@triton.jit
def score_blocks(
    scores: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    page_table: tl.tensor,
    batch: tl.tensor,
    step_tokens: tl.tensor,
    table_stride: tl.tensor,
    page_stride: tl.tensor,
    capacity: tl.tensor,
    skipped: tl.tensor,  # tiles
    COUNT: tl.constexpr,
    SIZE: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BT: tl.constexpr,
    BH: tl.constexpr,
    BN: tl.constexpr,
    BLOCK: tl.constexpr,
    KEPT: tl.constexpr,  # rows of `scores` to a tile
    REACH: tl.constexpr,
    PACKED: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    session, tile = tile_of(batch, skipped + tl.program_id(0), step_tokens, BT, PACKED)
    slot, count, start = session_of(batch, session)
    top_row = first_tile(batch, session, step_tokens, 1, PACKED)
    whole = (start + tl.minimum(tile * BT + BT, count)) // SIZE
    await_inputs(PDL)
    if (tile * BT < count) & (whole > COUNT):
        pair, d = tl.arange(0, BT * BH)[:, None], tl.arange(0, BLOCK)[None, :]
        token, i = tile * BT + pair // BH, tl.arange(0, BT)[:, None]
        real = (token < count) & (pair % BH < HEADS) & (d < DIM)
        q = tl.load(queries + ((top_row + token) * HEADS + pair % BH) * DIM + d, real, 0.0)
        own = scores + (tl.program_id(0) * KEPT + i) * capacity
        for first in range(tl.program_id(1) * BN, whole, tl.num_programs(1) * BN):
            block = first + tl.arange(0, BN)
            position = tl.minimum(block, whole - 1) * SIZE
            offset = page_at(page_table + slot * table_stride, position, page_stride, REACH)
            offset += position % PAGE_TOKENS // SIZE * DIM
            each = tl.dot(q, tl.trans(tl.load(keys + offset[:, None] + d, d < DIM, 0.0)))
            summed = tl.sum(tl.reshape(tl.maximum(each, 0.0) + each * 0.0, BT, BH, BN), 1)
            tl.store(own + block[None, :], summed, (tile * BT + i < count) & (block < whole)[None])


@triton.jit
def _bits(scores: tl.tensor, block: tl.tensor, whole: tl.tensor) -> tl.tensor:
    """No score is negative, so their bits sort as they do. Those past the end are -1."""
    bits = tl.load(scores + block, block < whole, 0.0).to(tl.int32, bitcast=True)
    return tl.where(block < whole, bits & 0x7FFFFFFF, -1)


@triton.jit
def _reaching(bar: tl.tensor, held: tl.tensor, scores: tl.tensor, whole: tl.tensor) -> tl.tensor:
    """How many of the scores' bits do. The first ones are `held`."""
    HELD: tl.constexpr = held.shape[0]
    counts = (held >= bar).to(tl.int32)
    for first in range(HELD, whole, HELD):
        counts += (_bits(scores, first + tl.arange(0, HELD), whole) >= bar).to(tl.int32)
    return tl.sum(counts, 0)


@triton.jit
def choose_blocks(
    out: tl.tensor,
    scores: tl.tensor,
    batch: tl.tensor,
    step_tokens: tl.tensor,
    capacity: tl.tensor,
    skipped: tl.tensor,
    COUNT: tl.constexpr,
    SIZE: tl.constexpr,
    BT: tl.constexpr,
    KEPT: tl.constexpr,
    HELD: tl.constexpr,
    PACKED: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Finds the bar that COUNT scores reach, a bit at a time, and then lists those."""
    session, tile = tile_of(batch, skipped + tl.program_id(0) // KEPT, step_tokens, BT, PACKED)
    _, count, start = session_of(batch, session)
    token, i = tile * BT + tl.program_id(0) % KEPT, tl.arange(0, HELD)
    chosen = out + (first_tile(batch, session, step_tokens, 1, PACKED) + token) * COUNT
    own, whole = scores + tl.program_id(0) * capacity, (start + token + 1) // SIZE
    await_inputs(PDL)
    if (token < count) & (whole <= COUNT):
        for first in range(0, COUNT, HELD):
            tl.store(
                chosen + first + i,
                tl.where(first + i < whole, first + i, NOTHING),
                first + i < COUNT,
            )
    elif token < count:
        held, bar, bit, reached = _bits(own, i, whole), whole * 0, whole * 0 + (1 << 30), whole
        while (bit > 0) & (reached != COUNT):
            reaching = _reaching(bar | bit, held, own, whole)
            bar = tl.where(reaching >= COUNT, bar | bit, bar)
            reached = tl.where(reaching >= COUNT, reaching, reached)
            bit = bit >> 1
        broken = _reaching(0x7F800000, held, own, whole) > 0
        bar = tl.where(broken, 0, bar)
        tied, above_before, tied_before = COUNT - _reaching(bar + 1, held, own, whole), 0, 0
        for first in range(0, whole, HELD):
            bits = _bits(own, first + i, whole)
            both = (bits > bar).to(tl.int32) + ((bits == bar).to(tl.int32) << 16)
            earlier = tl.cumsum(both, 0) - both
            level = tied_before + (earlier >> 16)
            place = above_before + (earlier & 0xFFFF) + tl.minimum(level, tied)
            taken = (bits > bar) | ((bits == bar) & (level < tied))
            place, taken = tl.where(broken, first + i, place), broken | taken
            tl.store(
                chosen + place, tl.where(broken, NOT_FINITE, first + i), taken & (place < COUNT)
            )
            above_before += tl.sum(both, 0) & 0xFFFF
            tied_before += tl.sum(both, 0) >> 16


@LOWERINGS.register(Indexer)
def lower(op: Indexer, site: Site) -> None:
    dim, size, heads = op.kv_cache.head_dim, op.kv_cache.pooled, covering(op.heads)
    tokens = max((64 if site.shape.tokens > control.VERIFY_TOKENS else 16) // heads, 1)
    kept, tiles = min(tokens, site.shape.tokens), site.tiles(tokens)
    tiles = site.shape.rows if tokens == 1 else tiles
    capacity = site.frame.tables.pages.shape[1] * control.PAGE_TOKENS // size
    together = min(max(_SCORE_BYTES // (4 * capacity * kept), 1), tiles)
    splits = min(cdiv(2 * site.card.processors, together), cdiv(capacity, _SCORED))
    queries, pages = launch_append(op.queries, site), page_arguments(op.queries, site)
    shared: dict[str, Any] = {
        "scores": site.temporary("fp32", together * kept * capacity),
        "capacity": capacity,
        "COUNT": op.out.width,
        "SIZE": size,
        "BT": tokens,
        "KEPT": kept,
    }
    for skipped in range(0, tiles, together):
        count = min(together, tiles - skipped)
        site.launch(
            score_blocks,
            (count, splits),
            stages=2,
            queries=queries,
            skipped=skipped,
            HEADS=op.heads,
            DIM=dim,
            BH=heads,
            BN=_SCORED,
            BLOCK=max(covering(dim), 64),
            **shared,
            **pages,
        )
        held = min(covering(capacity), _HELD)
        site.launch(
            choose_blocks,
            (count * kept,),
            warps=8,
            out=op.out,
            skipped=skipped,
            HELD=held,
            **shared,
        )
