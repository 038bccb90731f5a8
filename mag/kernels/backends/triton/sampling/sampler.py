"""Closing a step: `reference.sample` without a sort.

`survey` adjusts the logits in parallel and notes each block's largest. Those bound the level
below which no token is kept, so `sample` looks only at the few blocks that reach it.

A verify step samples at all its tokens at once, each as if the drafts before it had been sampled.
"""

from typing import Any

import triton
import triton.language as tl

from mag.kernels.backends.triton.core.common import ROW_FIELDS, SESSION_FIELDS, ordered, session_of
from mag.kernels.backends.triton.core.launch import Site, cdiv, covering
from mag.kernels.backends.triton.sampling.batch import (
    ADJUSTED,
    FREQUENCY,
    HALTED,
    LENGTH,
    LIMIT,
    MASKED,
    MAX_STOPS,
    MIN_P,
    NOT_FINITE,
    NOTHING,
    PRESENCE,
    REPETITION,
    SAMPLE,
    SEED_HIGH,
    SEED_LOW,
    STOPS,
    TEMPERATURE,
    TOKEN,
    TOP_K,
    TOP_P,
    launch_accept,
)
from mag.kernels.ir import ops

_BLOCK, _BLOCKS = 128, 16  # tokens a block; blocks a surveying program
BLOCK, BLOCKS = tl.constexpr(_BLOCK), tl.constexpr(_BLOCKS)
LOWEST, FEW = tl.constexpr(-(2**31)), tl.constexpr(64)


@triton.jit
def _setting(pointer: tl.tensor) -> tl.tensor:
    return tl.load(pointer).to(tl.float32, bitcast=True)


@triton.jit
def _truncates(session: tl.tensor) -> tl.tensor:
    cuts = (_setting(session + TOP_P) < 1) | (_setting(session + MIN_P) > 0)
    return (cuts | (tl.load(session + TOP_K) > 0)) & (_setting(session + TEMPERATURE) > 0)


@triton.jit
def _mix(bits: tl.tensor) -> tl.tensor:
    h = bits.to(tl.uint32)
    h = (h ^ (h >> 16)) * tl.full((), 0x85EBCA6B, tl.uint32)
    h = (h ^ (h >> 13)) * tl.full((), 0xC2B2AE35, tl.uint32)
    return h ^ (h >> 16)


@triton.jit
def _noise(session: tl.tensor, position: tl.tensor, token: tl.tensor) -> tl.tensor:
    seed = tl.load(session + SEED_LOW).to(tl.uint32) ^ _mix(tl.load(session + SEED_HIGH))
    key = _mix(_mix(seed) + position.to(tl.uint32))
    bits = _mix(_mix(token.to(tl.uint32) + tl.full((), 0x9E3779B9, tl.uint32)) ^ key)
    return -tl.log(-tl.log(((bits >> 9).to(tl.float32) + 0.5) * 2.0**-23))


@triton.jit
def _place(
    batch: tl.tensor, index: tl.tensor, EACH: tl.constexpr, VERIFY: tl.constexpr
) -> tl.tuple:
    """A sample's row and slot, the step's tokens up to it (0 for no sample), and START."""
    slot, count, start = session_of(batch, index // EACH)
    if VERIFY:
        count = tl.where(index % EACH < count, index % EACH + 1, 0)
    return index // EACH, slot, count, start


@triton.jit
def survey(
    adjusted: tl.tensor,
    tops: tl.tensor,
    masses: tl.tensor,
    winners: tl.tensor,
    logits: tl.tensor,
    plan: tl.tensor,
    sessions: tl.tensor,
    seen: tl.tensor,
    bias: tl.tensor,
    masks: tl.tensor,
    drafts: tl.tensor,
    batch: tl.tensor,
    VOCABULARY: tl.constexpr,
    LANES: tl.constexpr,
    EACH: tl.constexpr,
    VERIFY: tl.constexpr,
) -> None:
    """Where nothing is cut, `tops` already includes the noise, and `winners` has each block's.

    A block's top is NaN if one of its logits is not finite.
    """
    index = tl.program_id(1)
    row, slot, count, start = _place(batch, index, EACH, VERIFY)
    if (count > 0) & (tl.load(plan + row * ROW_FIELDS + SAMPLE) != 0):
        session = sessions + slot * SESSION_FIELDS
        block = tl.program_id(0) * BLOCKS + tl.arange(0, BLOCKS)
        token = block[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
        known = token < VOCABULARY
        x = tl.load(logits + index * VOCABULARY + token, known, -float("inf"))
        broken = tl.max(tl.where((tl.abs(x) < float("inf")) | ~known, 0, 1), 1)
        if tl.load(session + ADJUSTED) != 0:
            uses = tl.load(seen + slot * VOCABULARY + token, known, 0)
            if VERIFY:
                for i in range(1, count):
                    uses += tl.where(token == tl.load(drafts + row * EACH + i), 2, 0)
            penalty = _setting(session + REPETITION)
            x = tl.where(uses > 0, tl.where(x > 0, x / penalty, x * penalty), x)
            x -= tl.where(uses > 1, _setting(session + PRESENCE), 0.0)
            x -= (uses // 2).to(tl.float32) * _setting(session + FREQUENCY)
            x += tl.load(bias + slot * VOCABULARY + token, known, 0.0)
        if tl.load(plan + row * ROW_FIELDS + MASKED) != 0:
            words = tl.load(masks + index * ((VOCABULARY + 31) // 32) + token // 32, known, 0)
            x = tl.where((words >> (token % 32)) & 1 != 0, x, -float("inf"))
        temperature = _setting(session + TEMPERATURE)
        x = tl.where(x == x, x, -float("inf")) / tl.where(temperature > 0, temperature, 1.0)
        at = index * LANES + block
        if _truncates(session):
            top = tl.max(x, 1)
            tl.store(adjusted + index * LANES * BLOCK + token, x)
            tl.store(masses + at, tl.sum(tl.exp(x - tl.maximum(top, -1e38)[:, None]), 1))
        else:
            if temperature > 0:
                x += _noise(session, start + count, token)
            top = tl.max(x, 1)
            tl.store(winners + at, tl.min(tl.where(x == top[:, None], token, VOCABULARY), 1))
        tl.store(tops + at, tl.where(broken != 0, float("nan"), top))


@triton.jit
def _level(
    values: tl.tensor,
    count: tl.tensor,
    top: tl.tensor,
    needed: tl.tensor,
    BY_MASS: tl.constexpr,
    TILE: tl.constexpr,
    DIGITS: tl.constexpr = 8,
) -> tl.tensor:
    """The highest key at or above which `values` reach a `needed` number, or mass beside `top`.

    With fewer DIGITS, of four bits each, it may be somewhat lower.
    """
    level = tl.full((), LOWEST, tl.int32)
    if count <= FEW:  # each value is a trial
        place = tl.arange(0, FEW)
        few = tl.load(values + place, place < count, -float("inf"))
        weights = tl.exp(few - top) if BY_MASS else (place < count).to(tl.float32)
        keys = ordered(few)
        above = tl.sum(tl.where(keys[None, :] >= keys[:, None], weights[None, :], 0.0), 1)
        level = tl.max(tl.where(above >= needed, keys, level), 0)
    else:
        for digit in range(DIGITS):
            trials = level + (tl.arange(0, 16) << (28 - 4 * digit))
            reached = tl.zeros((16,), tl.float32)
            for first in range(0, count, TILE):
                i = first + tl.arange(0, TILE)[None, :]
                x = tl.load(values + i, i < count, -float("inf"))
                weight = tl.exp(x - top) if BY_MASS else (i < count).to(tl.float32)
                reached += tl.sum(tl.where(ordered(x) >= trials[:, None], weight, 0.0), 1)
            level = tl.max(tl.where(reached >= needed, trials, level), 0)
    return tl.minimum(level, ordered(top))


@triton.jit
def _gather(
    values: tl.tensor,
    tokens: tl.tensor,
    adjusted: tl.tensor,
    blocks: tl.tensor,
    tops: tl.tensor,
    floor: tl.tensor,
) -> tl.tensor:
    """List the tokens whose keys reach `floor`, and count them."""
    reaching = (ordered(tops) >= floor) & (tops > -float("inf"))
    places = tl.cumsum(reaching.to(tl.int32), 0)
    tl.store(blocks + places - 1, tl.arange(0, tops.shape[0]), reaching)
    tl.debug_barrier()
    block_count, count = tl.max(places, 0), 0
    for first in range(0, block_count, BLOCKS):
        i = tl.arange(0, BLOCKS * BLOCK)
        listed = first + i // BLOCK < block_count
        token = tl.load(blocks + first + i // BLOCK, listed, 0) * BLOCK + i % BLOCK
        x = tl.load(adjusted + token, listed, -float("inf"))
        kept = (ordered(x) >= floor) & (x > -float("inf"))
        at = count + tl.cumsum(kept.to(tl.int32), 0) - 1
        tl.store(values + at, x, kept)
        tl.store(tokens + at, token, kept)
        count += tl.sum(kept.to(tl.int32), 0)
    tl.debug_barrier()
    return count


@triton.jit
def _sample_truncated(
    session: tl.tensor,
    position: tl.tensor,
    adjusted: tl.tensor,
    tops: tl.tensor,
    masses: tl.tensor,
    blocks: tl.tensor,
    values: tl.tensor,
    tokens: tl.tensor,
    USED: tl.constexpr,
    LANES: tl.constexpr,
) -> tl.tensor:
    TILE: tl.constexpr = 256
    top_k = tl.load(session + TOP_K).to(tl.float32)
    top_p, min_p = _setting(session + TOP_P), _setting(session + MIN_P)
    lane = tl.arange(0, LANES)
    block_tops = tl.load(tops + lane, lane < USED, -float("inf"))
    top = tl.maximum(tl.max(block_tops, 0), -1e38)
    mass = tl.sum(tl.load(masses + lane, lane < USED, 0.0) * tl.exp(block_tops - top), 0)
    if (top_k > 0) & (2 * top_k <= FEW) & (USED >= 2 * FEW):  # the tops of FEW groups bound it too
        keys = ordered(tl.max(tl.reshape(block_tops, (LANES + FEW - 1) // FEW, min(LANES, FEW)), 0))
        above = tl.sum((keys[None, :] >= keys[:, None]).to(tl.float32), 1)
        level = tl.max(tl.where(above >= top_k, keys, LOWEST), 0)
    elif top_k > 0:
        level = _level(tops, USED, top, top_k, False, LANES, 4)
    elif top_p < 1:
        level = _level(tops, USED, top, top_p * mass * 1.0001, True, LANES, 4)
    else:
        level = ordered(top + tl.log(min_p) - 1e-3)
    count = _gather(values, tokens, adjusted, blocks, block_tops, level)
    if top_k > 0:
        level = _level(values, count, top, top_k, False, TILE)
        mass = 0.0
        for first in range(0, count, TILE):
            i = first + tl.arange(0, TILE)
            x = tl.load(values + i, i < count, -float("inf"))
            mass += tl.sum(tl.where(ordered(x) >= level, tl.exp(x - top), 0.0), 0)
    if top_p < 1:
        level = tl.maximum(level, _level(values, count, top, top_p * mass, True, TILE))
    best, winner = -float("inf"), 0
    for first in range(0, count, TILE):
        i = first + tl.arange(0, TILE)
        x, token = tl.load(values + i, i < count, -float("inf")), tl.load(tokens + i, i < count, 0)
        kept = (ordered(x) >= level) & (tl.exp(x - top) >= min_p)
        score = tl.where(kept, x + _noise(session, position, token), -float("inf"))
        high = tl.max(score, 0)
        winner = tl.where(high > best, tl.min(tl.where(score == high, token, 2**31 - 1), 0), winner)
        best = tl.maximum(best, high)
    return winner


@triton.jit
def sample(
    sampled: tl.tensor,
    adjusted: tl.tensor,
    tops: tl.tensor,
    masses: tl.tensor,
    winners: tl.tensor,
    values: tl.tensor,
    tokens: tl.tensor,
    plan: tl.tensor,
    sessions: tl.tensor,
    seen: tl.tensor,
    batch: tl.tensor,
    VOCABULARY: tl.constexpr,
    LANES: tl.constexpr,
    EACH: tl.constexpr,
    VERIFY: tl.constexpr,
) -> None:
    USED: tl.constexpr = (VOCABULARY + BLOCK - 1) // BLOCK
    index = tl.program_id(0)
    row, slot, count, start = _place(batch, index, EACH, VERIFY)
    session, length, token = sessions + slot * SESSION_FIELDS, start + count, NOTHING
    if (count > 0) & (tl.load(plan + row * ROW_FIELDS + SAMPLE) != 0):
        at, wide = index * LANES, index * LANES * BLOCK
        lane = tl.arange(0, LANES)
        scores = tl.load(tops + at + lane, lane < USED, -float("inf"))
        if tl.max((scores != scores).to(tl.int32), 0) != 0:
            token = NOT_FINITE
        elif _truncates(session):
            token = _sample_truncated(
                session,
                length,
                adjusted + wide,
                tops + at,
                masses + at,
                winners + at,
                values + wide,
                tokens + wide,
                USED,
                LANES,
            )
        else:
            token = tl.load(winners + at + tl.argmax(scores, 0))
        if not VERIFY:
            stopped = tl.max((tl.load(session + STOPS + tl.arange(0, MAX_STOPS)) == token) * 1, 0)
            ended = (token == NOT_FINITE) | (length >= tl.load(session + LIMIT))
            tl.store(session + TOKEN, token, token >= 0)
            tl.store(session + HALTED, stopped | ended)
            if tl.load(session + ADJUSTED) != 0:
                tl.atomic_add(seen + slot * VOCABULARY + token, 2, token >= 0)
    if not VERIFY:
        tl.store(session + LENGTH, length, count > 0)
    tl.store(sampled + index, token)


def lower(op: ops.Sample, site: Site) -> None:
    tables, shape, vocabulary = site.frame.tables, site.shape, op.logits.width
    rows = shape.rows if shape.verify else shape.sessions
    programs = cdiv(vocabulary, _BLOCK * _BLOCKS)
    lanes = covering(programs * _BLOCKS)
    shared: dict[str, Any] = {
        "adjusted": site.temporary("fp32", rows * lanes * _BLOCK),
        "tops": site.temporary("fp32", rows * lanes),
        "masses": site.temporary("fp32", rows * lanes),
        "winners": site.temporary("i32", rows * lanes),
        "plan": tables.plan,
        "sessions": tables.sessions,
        "seen": tables.seen,
        "VOCABULARY": vocabulary,
        "LANES": lanes,
        "EACH": rows // shape.sessions,
    }
    site.launch(
        survey,
        (programs, rows),
        logits=op.logits,
        bias=tables.bias,
        masks=tables.masks,
        drafts=tables.tokens,
        **shared,
    )
    values, tokens = (site.temporary(kind, rows * lanes * _BLOCK) for kind in ("fp32", "i32"))
    candidates = site.temporary("i32", rows) if shape.verify else None
    sampled = candidates or tables.sampled
    site.launch(sample, (rows,), warps=8, sampled=sampled, values=values, tokens=tokens, **shared)
    if candidates:
        launch_accept(site, candidates, vocabulary)
