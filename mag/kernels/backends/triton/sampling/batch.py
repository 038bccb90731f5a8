"""Kernels that work on `control.py`'s tables alone: opening a step, and closing a verify step.

Kernels with PDL read `batch` ahead of their turn. Whatever writes it is therefore followed by a
launch without PDL: `begin` by an `Embedding`, and `accept` by `advance`.
"""

from typing import Any

import triton
import triton.language as tl

from mag.kernels.backends.triton.core.common import (
    COUNT,
    FIRST,
    ROW_FIELDS,
    SESSION_FIELDS,
    SLOT,
    START,
    session_of,
)
from mag.kernels.backends.triton.core.launch import Pointer, Site, covering
from mag.kernels.backends.triton.core.registry import LOWERINGS
from mag.kernels.ir import control, ops
from mag.kernels.ir.control import PlanField, SessionField

NOTHING, MAX_STOPS = tl.constexpr(control.NOTHING), tl.constexpr(control.MAX_STOPS)
NOT_FINITE = tl.constexpr(control.NOT_FINITE)
PLANNED_SLOT, PLANNED_COUNT, SAMPLE, MASKED, *_ = (tl.constexpr(int(field)) for field in PlanField)
LENGTH, TOKEN, HALTED, LIMIT, SEED_LOW, SEED_HIGH, TOP_K, ADJUSTED, *_REST, STOPS = (
    tl.constexpr(int(field)) for field in SessionField
)
TEMPERATURE, TOP_P, MIN_P, REPETITION, PRESENCE, FREQUENCY, *_ = _REST


@triton.jit
def begin(batch: tl.tensor, plan: tl.tensor, sessions: tl.tensor, AHEAD: tl.constexpr) -> None:
    at = tl.program_id(0) * ROW_FIELDS
    slot, count = tl.load(plan + at + PLANNED_SLOT), tl.load(plan + at + PLANNED_COUNT)
    session, copied = sessions + slot * SESSION_FIELDS, at + tl.arange(FIRST, ROW_FIELDS)
    tl.store(batch + at + SLOT, slot)
    tl.store(batch + at + COUNT, tl.where(tl.load(session + HALTED, slot >= 0, 0) != 0, 0, count))
    tl.store(batch + at + START, tl.load(session + LENGTH, slot >= 0, 0) + AHEAD)
    tl.store(batch + copied, tl.load(plan + copied))


@triton.jit
def _halts(session: tl.tensor, token: tl.tensor, length: tl.tensor) -> tl.tensor:
    stops = tl.load(session + STOPS + tl.arange(0, MAX_STOPS))
    stopped = tl.max((token[:, None] == stops[None, :]).to(tl.int32), 1)
    return (stopped != 0) | (token == NOT_FINITE) | (length >= tl.load(session + LIMIT))


@triton.jit
def accept(
    sampled: tl.tensor,
    candidates: tl.tensor,
    tokens: tl.tensor,
    plan: tl.tensor,
    sessions: tl.tensor,
    batch: tl.tensor,
    step_tokens: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Keep a row's samples up to the first that halts, or that differs from the next draft."""
    row, i = tl.program_id(0), tl.arange(0, BLOCK)
    slot, count, start = session_of(batch, row)
    at = row * step_tokens + i
    token = tl.load(candidates + at, i < count, NOTHING)
    ends = token != tl.load(tokens + at + 1, i + 1 < count, NOTHING)
    ends |= _halts(sessions + slot * SESSION_FIELDS, token, start + i + 1)
    ends &= tl.load(plan + row * ROW_FIELDS + SAMPLE) != 0
    kept = tl.min(tl.where(ends & (i < count), i + 1, count), 0)
    tl.store(sampled + at, tl.where(i < kept, token, NOTHING), i < step_tokens)
    tl.store(batch + row * ROW_FIELDS + COUNT, kept)


@triton.jit
def advance(
    sampled: tl.tensor,
    sessions: tl.tensor,
    seen: tl.tensor,
    batch: tl.tensor,
    step_tokens: tl.tensor,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Enter the kept samples in their session."""
    row, i = tl.program_id(0), tl.arange(0, BLOCK)
    slot, count, start = session_of(batch, row)
    session = sessions + slot * SESSION_FIELDS
    token = tl.load(sampled + row * step_tokens + i, i < count, NOTHING)
    last = (token != NOTHING) & (i == count - 1)
    halted = tl.max((last & _halts(session, token, start + i + 1)).to(tl.int32), 0)
    newest = tl.max(tl.where(last, token, NOTHING), 0)
    tl.store(session + TOKEN, newest, newest >= 0)
    tl.store(session + HALTED, halted, halted != 0)
    tl.store(session + LENGTH, start + count, count > 0)
    if tl.load(session + ADJUSTED) != 0:
        tl.atomic_add(seen + slot * VOCABULARY + token, 2, token >= 0)


@LOWERINGS.register(ops.PrepareBatch)
def lower_begin(op: ops.PrepareBatch, site: Site) -> None:
    tables, grid = site.frame.tables, (site.shape.sessions,)
    site.launch(begin, grid, warps=1, plan=tables.plan, sessions=tables.sessions, AHEAD=op.ahead)


def launch_accept(site: Site, candidates: Pointer, vocabulary: int) -> None:
    """`candidates` holds a sample for every token of the step."""
    tables, grid = site.frame.tables, (site.shape.sessions,)
    shared: dict[str, Any] = {
        "sampled": tables.sampled,
        "sessions": tables.sessions,
        "BLOCK": covering(site.shape.tokens),
        "warps": 1,
    }
    site.launch(
        accept, grid, candidates=candidates, tokens=tables.tokens, plan=tables.plan, **shared
    )
    site.launch(advance, grid, seen=tables.seen, VOCABULARY=vocabulary, **shared)
