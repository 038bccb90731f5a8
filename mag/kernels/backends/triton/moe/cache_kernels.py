"""The kernels that keep the cache of `offload.py`: they give experts slots, and copy them."""

import triton
import triton.language as tl

from mag.kernels.backends.triton.moe.blobs import WORDS, place_of


@triton.jit
def admit(
    moves: tl.tensor,  # for each (token, rank) pair: the slot to fill with its expert, or -1
    places: tl.tensor,
    residents: tl.tensor,
    stamps: tl.tensor,
    counts: tl.tensor,
    usable: tl.tensor,
    ids: tl.tensor,
    cache: tl.tensor,
    home: tl.tensor,
    pairs: tl.tensor,
    offsets: tl.tensor,  # of each slot from `cache`
    BLOB: tl.constexpr,
    SLOTS: tl.constexpr,
    AHEAD: tl.constexpr,
) -> None:
    """No expert of this step is evicted. One that gets no slot is read at home.

    If `ids` are a guess, at most AHEAD of them get a slot. Those have the stamp 0, so that they
    leave first if the guess was wrong, and count as misses if it was right.
    """
    slot = tl.arange(0, SLOTS)
    held, stamp, offered = tl.load(residents + slot), tl.load(stamps + slot), slot < tl.load(usable)
    now, hits, asked, admitted, before = tl.max(stamp, 0) + 1, 0, 0, 0, stamp
    for pair in range(pairs):
        stamp = tl.where((held == tl.load(ids + pair)) & (held >= 0), now, stamp)
    guessed = tl.sum(((stamp == now) & (before == 0)).to(tl.int32), 0)
    for pair in range(pairs):
        expert = tl.load(ids + pair)
        hit = (tl.max((held == expert).to(tl.int32), 0) > 0) & (expert >= 0)
        oldest = tl.min(tl.where(offered, stamp, now), 0)
        victim = tl.min(tl.where(offered & (stamp == oldest), slot, SLOTS), 0)
        moved = (expert >= 0) & (oldest < now) & (hit == 0)
        if AHEAD:
            moved &= admitted < AHEAD
            admitted += moved.to(tl.int32)
            before = tl.where(moved & (slot == victim), 0, before)
        evicted = tl.max(tl.where(slot == victim, held, -1), 0)
        tl.store(places + evicted, evicted.to(tl.int64) * BLOB, moved & (evicted >= 0))
        offset = tl.load(offsets + tl.minimum(victim, SLOTS - 1))
        tl.store(places + expert, place_of(cache, home) + offset, moved)
        tl.store(moves + pair, tl.where(moved, victim, -1))
        held = tl.where(moved & (slot == victim), expert, held)
        stamp = tl.where(moved & (slot == victim), now, stamp)
        hits += hit.to(tl.int32)
        asked += (expert >= 0).to(tl.int32)
    tl.store(residents + slot, held)
    tl.store(stamps + slot, before if AHEAD else stamp)
    if not AHEAD:
        tl.store(counts, tl.load(counts) + hits - guessed)
        tl.store(counts + 1, tl.load(counts + 1) + asked - hits + guessed)
        tl.store(counts + 2, tl.load(counts + 2) + guessed)


@triton.jit
def fetch_blobs(
    cache: tl.tensor,
    home: tl.tensor,
    ids: tl.tensor,
    moves: tl.tensor,
    offsets: tl.tensor,
    pairs: tl.tensor,
    BLOB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A few programs fill the link. Many would hold up other kernels' reads as they wait."""
    for pair in range(pairs):
        slot = tl.load(moves + pair)
        if slot >= 0:
            source = home + tl.load(ids + pair).to(tl.int64) * (BLOB * WORDS)
            target = cache + tl.load(offsets + slot) * WORDS
            for first in range(tl.program_id(0) * BLOCK, BLOB * WORDS, tl.num_programs(0) * BLOCK):
                word = tl.multiple_of(first, BLOCK) + tl.arange(0, BLOCK)
                inside = word < BLOB * WORDS
                tl.store(target + word, tl.load(source + word, inside), inside)


@triton.jit
def gather(
    staged: tl.tensor,  # gets the places that the layer's products are to use
    stage: tl.tensor,
    home: tl.tensor,
    places: tl.tensor,
    experts: tl.tensor,
    BLOB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A few programs fill the link, and leave the other processors to the layer before."""
    for expert in range(tl.program_id(0), experts, tl.num_programs(0)):
        place, own = tl.load(places + expert), tl.full((), BLOB, tl.int64) * expert
        tl.store(staged + expert, tl.where(place == own, place_of(stage, home) + own, place))
        if place == own:
            for first in range(0, BLOB * WORDS, BLOCK):
                word = first + tl.arange(0, BLOCK)
                blob = tl.load(home + own * WORDS + word, word < BLOB * WORDS)
                tl.store(stage + own * WORDS + word, blob, word < BLOB * WORDS)
