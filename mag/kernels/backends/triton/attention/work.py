"""Shares attention among programs by what each session really holds, and joins their results.

A *span* is some queries and the positions that they read. Each session has one of its own. Sessions
with a common prefix have one more between them, which is the leader's, and their own ones begin
where that ends. An *item* is a program's work: a tile of a span's queries for one KV head, against
one split of its positions. A tile's rows are the (token, head) pairs that share that KV head.

`plan_work` runs once a step, and writes a row of `WorkField` for each span.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import triton
import triton.language as tl

from mag.kernels.backends.triton.attention.pages import Reach, first_seen, reach_of
from mag.kernels.backends.triton.core.common import (
    BEHIND,
    MEMBERS,
    ROW_FIELDS,
    SHARED,
    await_inputs,
    load_float,
    session_of,
    store_gated,
    tile_of,
)
from mag.kernels.backends.triton.core.launch import Pointer, Site, cdiv, covering
from mag.kernels.ir import control, ops


class WorkField(IntEnum):
    """The columns of a table of spans."""

    FIRST = 0  # of its items, which count through KV heads, then tiles backwards, then splits
    END = 1
    TILES = 2
    SPLITS = 3
    LOW = 4  # of its positions
    HIGH = 5
    STEP = 6  # positions in a split


WORK_FIELDS = 8
FIELDS = tl.constexpr(WORK_FIELDS)
FIRST, END, TILES, SPLITS, LOW, HIGH, STEP = (tl.constexpr(int(field)) for field in WorkField)
NEVER = tl.constexpr(-1e30)  # a score that gets no weight, and is finite so that it gives no NaN
_MOST_SPLITS, _MOST_WAVES = 256, 3
MOST_SPLITS = tl.constexpr(_MOST_SPLITS)


@dataclass(frozen=True)
class Spans:
    """What a kernel knows of a table of spans when it is compiled."""

    count: int  # rows of the table
    kv_heads: int
    group: int  # query heads to a KV head
    pairs: int  # in a tile
    common: bool  # they are the common prefixes, and not the sessions' own
    sharing: bool  # the step has both kinds
    direct: bool  # an item that has all of its queries' positions writes their results itself

    def __repr__(self) -> str:
        return "_".join(str(int(value)) for value in vars(self).values())


@triton.jit
def plan_work(
    work: tl.tensor,
    batch: tl.tensor,
    step_tokens: tl.tensor,
    SESSIONS: tl.constexpr,
    S: tl.constexpr,
    TILE: tl.constexpr,
    AT_ONCE: tl.constexpr,
    WAVES: tl.constexpr,
    STARTING: tl.constexpr,
    REACH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Of the splits that fill one to WAVES waves of AT_ONCE programs, take the quickest.

    Lengths count TILE positions, and an item takes as long to start as to read STARTING of them.
    """
    await_inputs(PDL)
    span = tl.arange(0, S.count)
    row = tl.minimum(span, SESSIONS - 1)
    _, count, start = session_of(batch, row)
    shared = tl.load(batch + row * ROW_FIELDS + SHARED) if S.sharing else tl.zeros_like(row)
    if S.common:
        count = tl.load(batch + row * ROW_FIELDS + MEMBERS) * step_tokens
        low, high = tl.zeros_like(row), shared
    else:
        low = tl.maximum(first_seen(start, TILE, REACH), shared)
        high = start if REACH.sight == "past" else start + count
    tiles = tl.where(span < SESSIONS, tl.cdiv(count * S.group, S.pairs), 0)
    length = tl.where(tiles > 0, tl.maximum(tl.cdiv(high - low, TILE), 1), 1)
    unsplit, whole = tl.sum(tiles, 0) * S.kv_heads, tl.sum(tiles * length, 0) * S.kv_heads
    step = length
    best = tl.cdiv(unsplit, AT_ONCE) * (tl.max(length, 0) + STARTING)
    for waves in tl.static_range(1, WAVES + 1):
        room = waves * AT_ONCE - unsplit
        longest = tl.maximum(tl.cdiv(whole, tl.maximum(room, 1)), 1)
        even = tl.cdiv(length, tl.minimum(tl.cdiv(length, longest), MOST_SPLITS))
        items = tl.sum(tiles * tl.cdiv(length, even), 0) * S.kv_heads
        time = tl.cdiv(items, AT_ONCE) * (tl.max(even, 0) + STARTING)
        better = (room > 0) & (time + STARTING < best)  # the join takes time too
        step, best = tl.where(better, even, step), tl.where(better, time, best)
    splits = tl.cdiv(length, step)
    end = tl.cumsum(tiles * splits, 0) * S.kv_heads
    own = work + span * FIELDS
    tl.store(own + FIRST, end - tiles * splits * S.kv_heads)
    tl.store(own + END, end)
    tl.store(own + TILES, tl.maximum(tiles, 1))
    tl.store(own + SPLITS, splits)
    tl.store(own + LOW, low)
    tl.store(own + HIGH, high)
    tl.store(own + STEP, step * TILE)


@triton.jit
def item_of(work: tl.tensor, S: tl.constexpr) -> tl.tuple:
    """Whether this program has an item, and its span, KV head, tile, positions and splits."""
    item, span = tl.program_id(0), tl.zeros((), tl.int32)
    if S.count > 1:
        passed = tl.sum((tl.load(work + tl.arange(0, S.count) * FIELDS + END) <= item) * 1, 0)
        span = tl.where(passed < S.count, passed, 0)
    own = work + span * FIELDS
    busy, tiles = item < tl.load(own + END), tl.load(own + TILES)
    item -= tl.load(own + FIRST)
    tile, step = tiles - 1 - item // S.kv_heads % tiles, tl.load(own + STEP)
    begin = tl.load(own + LOW) + item // S.kv_heads // tiles * step
    end = tl.minimum(begin + step, tl.load(own + HIGH))
    return busy, span, item % S.kv_heads, tile, begin, end, tl.load(own + SPLITS)


@triton.jit
def in_parts(batch: tl.tensor, session: tl.tensor, splits: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Whether a session's results are left to `join_parts`."""
    parted = (splits > 1) | (not S.direct)
    if S.sharing:
        parted |= tl.load(batch + session * ROW_FIELDS + SHARED) > 0
    return parted


@triton.jit
def sink_of(sinks: tl.tensor, head: tl.tensor) -> tl.tensor:
    """As the log sum of a part whose values are zero."""
    return tl.load(sinks + head) * 1.4426950408889634


@triton.jit
def _parts_of(
    work: tl.tensor, span: tl.tensor, kv_head: tl.tensor, pair: tl.tensor, S: tl.constexpr
) -> tl.tuple:
    """The first of some pairs' partial results, the distance to the next, and their number."""
    own = work + span * FIELDS
    tiles = tl.load(own + TILES)
    item = tl.load(own + FIRST) + (tiles - 1 - pair // S.pairs) * S.kv_heads + kv_head
    return item * S.pairs + pair % S.pairs, tiles * S.kv_heads * S.pairs, tl.load(own + SPLITS)


@triton.jit
def _absorb_parts(
    sums: tl.tuple,
    table: tl.tuple,
    places: tl.tuple,
    count: tl.tensor,
    d: tl.tensor,
    DIM: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> tl.tuple:
    y, top, total = sums
    for first in range(0, count, AT_ONCE):
        split = first + tl.arange(0, AT_ONCE)[:, None]
        at = places[0][None, :] + split * places[1]
        log_sums = tl.load(table[2] + at, split < count, -float("inf"))
        parts = load_float(
            table[1] + at[:, :, None] * DIM + d, (split < count)[:, :, None] & (d < DIM)
        )
        new_top = tl.maximum(top, tl.max(log_sums, 0))
        shares, kept = tl.exp2(log_sums - new_top[None, :]), tl.exp2(top - new_top)
        y = y * kept[:, None] + tl.sum(parts * shares[:, :, None], 0)
        top, total = new_top, total * kept + tl.sum(shares, 0)
    return y, top, total


@triton.jit
def join_parts(
    out: tl.tensor,
    gate: tl.tensor,
    sinks: tl.tensor,
    own: tl.tuple,  # the table of spans, the parts and their log sums
    common: tl.tuple,
    batch: tl.tensor,
    step_tokens: tl.tensor,
    OWN: tl.constexpr,
    COMMON: tl.constexpr,
    DIM: tl.constexpr,
    HEADS: tl.constexpr,  # of a program, from one KV head's
    BLOCK: tl.constexpr,
    AT_ONCE: tl.constexpr,
    PACKED: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    GROUP: tl.constexpr = OWN.group
    TURNS: tl.constexpr = (GROUP + HEADS - 1) // HEADS
    row, kv_head = tl.program_id(0), tl.program_id(1) // TURNS
    head = tl.program_id(1) % TURNS * HEADS + tl.arange(0, HEADS)
    d = tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)
    session, token = tile_of(batch, row, step_tokens, 1, PACKED)
    _, count, _ = session_of(batch, session)
    pair = token * GROUP + tl.minimum(head, GROUP - 1)
    places = _parts_of(own[0], session, kv_head, pair, OWN)
    needed = (token < count) & in_parts(batch, session, places[2], OWN)
    if COMMON is not None:
        entry = batch + session * ROW_FIELDS
        behind, shares = tl.load(entry + BEHIND), tl.load(entry + SHARED) > 0
        pair += behind * step_tokens * GROUP
        others = _parts_of(common[0], session - behind, kv_head, pair, COMMON)
    await_inputs(PDL)
    if needed:
        zeros = tl.zeros((HEADS,), tl.float32)
        sums = tl.zeros((HEADS, BLOCK), tl.float32), zeros + NEVER, zeros
        if sinks is not None:
            sums = sums[0], sink_of(sinks, kv_head * GROUP + tl.minimum(head, GROUP - 1)), zeros + 1
        sums = _absorb_parts(sums, own, places, places[2], d[None, None, :], DIM, AT_ONCE)
        if COMMON is not None:
            splits = tl.where(shares, others[2], 0)
            sums = _absorb_parts(sums, common, others, splits, d[None, None, :], DIM, AT_ONCE)
        at = ((row * OWN.kv_heads + kv_head) * GROUP + head[:, None]) * DIM + d[None, :]
        mask = (head < GROUP)[:, None] & (d < DIM)[None, :]
        store_gated(out, gate, at, sums[0] / sums[2][:, None], mask)


def shares_prefixes(op: ops.Attention, site: Site) -> bool:
    short = site.shape.sessions > 1 and site.shape.tokens <= control.VERIFY_TOKENS
    return short and op.sight == "own" and not op.kv_cache.window


class Work:
    """One launch's items, and room for their partial results. Make it before `append` is launched.

    After `plan_work` that launch is not eager, so later ones may read the table before their turn.
    """

    def __init__(
        self,
        op: ops.Attention,
        site: Site,
        *,
        pairs: int,
        tile: int,
        at_once: int,
        starting: int,
        common: bool = False,
        direct: bool = True,
    ) -> None:
        """A program takes `pairs` queries, and `tile` positions a turn. See `plan_work`."""
        shape, group, reach = site.shape, op.heads // op.kv_heads, reach_of(op, site)
        count = 1 if shape.sessions == 1 else max(covering(shape.sessions), 32)
        sharing, direct = shares_prefixes(op, site), direct and not common
        self.spans = Spans(count, op.kv_heads, group, pairs, common, sharing, direct)
        unsplit = op.kv_heads * site.tiles(pairs, group)
        at_once = max(at_once, 1)
        long = shape.tokens > control.VERIFY_TOKENS
        waves = _MOST_WAVES if long else min(cdiv(2 * unsplit, at_once), _MOST_WAVES)
        split = min(waves * at_once, unsplit * _most_splits(reach, site, tile))
        self.items, self.usual_splits = max(split, unsplit), cdiv(at_once, unsplit)
        parted = split if direct and not sharing else self.items
        self.parts = site.temporary("fp32", parted * pairs * op.head_dim)
        self.log_sums = site.temporary("fp32", parted * pairs)
        constants: dict[str, Any] = {
            "S": self.spans,
            "TILE": tile,
            "AT_ONCE": at_once,
            "WAVES": waves,
        }
        constants |= {"STARTING": starting, "REACH": reach, "SESSIONS": shape.sessions}
        address, fresh = site.frame.once(tuple(constants.values()), 4 * WORK_FIELDS * count)
        self.table = Pointer(address, "i32")
        if fresh:
            site.launch(plan_work, (1,), warps=1, work=self.table, **constants)

    @property
    def arguments(self) -> dict[str, Any]:
        return {"work": self.table, "parts": self.parts, "log_sums": self.log_sums}


def _most_splits(reach: Reach, site: Site, tile: int) -> int:
    seen = cdiv(reach.window + site.shape.tokens, tile) + 1 if reach.window else _MOST_SPLITS
    return min(seen, _MOST_SPLITS)


def launch_join(op: ops.Attention, site: Site, own: Work, common: Work | None = None) -> None:
    """Few queries have many parts each, and then a program takes few of their columns."""
    group = own.spans.group
    heads = covering(group) if site.shape.rows > control.VERIFY_ROWS else 1
    at_once = min(max(covering(own.usual_splits), 16), _MOST_SPLITS) if heads == 1 else 2
    block = min(max(4096 // (at_once * heads), 32), covering(op.head_dim))
    site.launch(
        join_parts,
        (site.shape.rows, op.kv_heads * cdiv(group, heads), cdiv(op.head_dim, block)),
        eager=True,
        out=op.out,
        gate=op.gate,
        sinks=op.sinks,
        own=tuple(own.arguments.values()),
        common=common and tuple(common.arguments.values()),
        OWN=own.spans,
        COMMON=common and common.spans,
        DIM=op.head_dim,
        HEADS=heads,
        BLOCK=block,
        AT_ONCE=at_once,
    )
