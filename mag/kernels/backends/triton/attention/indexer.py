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
_SCORED = 64  # blocks at a time
_HELD, _WARP_RUN = 4, 128  # runs of scores in a choosing program's registers; a warp's part of one
_SELECTING_BYTES = 4 * (2048 + 68)  # see `cuda/select_blocks.cu`
_INFINITY = tl.constexpr(0x7F800000)
_QUARTER = tl.constexpr(2 << 23)  # what a float's bits lose when it is divided by four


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
    """How many of the scores' bits do. The first ones are `held`, in runs."""
    RUN: tl.constexpr = held.shape[1]
    counts = tl.sum((held >= bar).to(tl.int32), 0)
    for first in range(held.numel, whole, RUN):
        counts += (_bits(scores, first + tl.arange(0, RUN), whole) >= bar).to(tl.int32)
    return tl.sum(counts, 0)


@triton.jit
def _highest(held: tl.tensor, scores: tl.tensor, whole: tl.tensor) -> tl.tensor:
    RUN: tl.constexpr = held.shape[1]
    tops = tl.max(held, 0)
    for first in range(held.numel, whole, RUN):
        tops = tl.maximum(tops, _bits(scores, first + tl.arange(0, RUN), whole))
    return tl.max(tops, 0)


@triton.jit
def _list_best(
    chosen: tl.tensor,
    held: tl.tensor,
    scores: tl.tensor,
    whole: tl.tensor,
    top: tl.tensor,
    COUNT: tl.constexpr,
) -> None:
    RUN: tl.constexpr = held.shape[1]
    bar, reached, above, trial = top * 0, whole, top * 0, tl.maximum(top - _QUARTER, 1)
    while (bar < top) & (reached != COUNT):
        reaching = _reaching(trial, held, scores, whole)
        if reaching >= COUNT:
            bar, reached = trial, reaching
        else:
            top, above = trial - 1, reaching
        trial = top - (top - bar) // 2
    tied, above_before, tied_before = COUNT - above, 0, 0
    for first in range(0, whole, RUN):
        block = first + tl.arange(0, RUN)
        bits = _bits(scores, block, whole)
        both = (bits > bar).to(tl.int32) + ((bits == bar).to(tl.int32) << 16)
        earlier, sums = tl.cumsum(both, 0) - both, tl.sum(both, 0)
        level = tied_before + (earlier >> 16)
        place = above_before + (earlier & 0xFFFF) + tl.minimum(level, tied)
        tl.store(chosen + place, block, (bits > bar) | ((bits == bar) & (level < tied)))
        above_before, tied_before = above_before + (sums & 0xFFFF), tied_before + (sums >> 16)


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
    HELD: tl.constexpr,  # runs
    RUN: tl.constexpr,
    PACKED: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Finds the bar that COUNT scores reach by bisection, and then lists those."""
    session, tile = tile_of(batch, skipped + tl.program_id(0) // KEPT, step_tokens, BT, PACKED)
    _, count, start = session_of(batch, session)
    token, i = tile * BT + tl.program_id(0) % KEPT, tl.arange(0, RUN)
    chosen = out + (first_tile(batch, session, step_tokens, 1, PACKED) + token) * COUNT
    own, whole = scores + tl.program_id(0) * capacity, (start + token + 1) // SIZE
    await_inputs(PDL)
    if token < count:
        broken = whole < 0
        if whole > COUNT:
            held = _bits(own, tl.arange(0, HELD)[:, None] * RUN + i[None, :], whole)
            top = _highest(held, own, whole)
            broken = top >= _INFINITY
            if top < _INFINITY:
                _list_best(chosen, held, own, whole, top, COUNT)
        if broken | (whole <= COUNT):
            for first in range(0, COUNT, RUN):
                every = tl.where(first + i < whole, first + i, NOTHING)
                tl.store(chosen + first + i, tl.where(broken, NOT_FINITE, every), first + i < COUNT)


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
        _launch_choice(site, count * kept, out=op.out, skipped=skipped, **shared)


def _launch_choice(site: Site, rows: int, **arguments: Any) -> None:
    alone = rows <= site.card.processors and not site.card.gfx
    if site.card.cuda_c and site.shape.tokens <= control.VERIFY_TOKENS and not site.shape.packed:
        site.launch_cuda(
            "select_blocks",
            (rows,),
            warps=32 if alone else 16,
            shared_bytes=_SELECTING_BYTES,
            registers=40,
            tokens=site.shape.tokens,
            NOTHING=control.NOTHING,
            NOT_FINITE=control.NOT_FINITE,
            **arguments,
        )
        return
    warps = min(cdiv(covering(arguments["capacity"]), _WARP_RUN * _HELD), 32 if alone else 16)
    site.launch(choose_blocks, (rows,), warps=warps, HELD=_HELD, RUN=_WARP_RUN * warps, **arguments)
