"""Which replica gets a request: the one that has its prefix, unless waiting there costs more.

This is arithmetic over digests and counts. It has no clock, no lock and no engine.
"""

from __future__ import annotations

import math
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

from mag.engine.cache.units import Tokens
from mag.kernels.ir.control import PAGE_TOKENS

_REMEMBERED_BLOCKS = 1 << 16  # for each replica: 4 million tokens, in about 7 MB
_PREFILL_WEIGHT = 2.0  # a token that is computed also holds up the replica's other requests
_STICKINESS = 0.5  # replies' time that a move must gain beyond its cost, between two replicas
_SMOOTHING = 0.1  # the weight of a new measurement
_LEAST_TIMED = 32  # tokens; a shorter prefill is mostly overhead

Key = TypeVar("Key", bound=Hashable)
Blocks = Sequence[int]  # a digest for each whole page of a prompt, with all that comes before it


def blocks_of(tokens: Tokens, cache: Hashable) -> list[int]:
    """`cache` names the model and the salt, since prefixes are shared only within those."""
    content, size = tokens.tobytes(), PAGE_TOKENS * tokens.itemsize
    digest = hash(cache)
    ends = range(size, len(content) + 1, size)
    return [digest := hash((digest, content[end - size : end])) for end in ends]


class PrefixIndex:
    """The prefixes that a cache is believed to hold. A wrong belief costs only time."""

    def __init__(self, capacity: int = _REMEMBERED_BLOCKS) -> None:
        self._blocks: OrderedDict[int, None] = OrderedDict()
        self._capacity = capacity

    def __iter__(self) -> Iterator[int]:
        """The least recently used first."""
        return iter(self._blocks)

    def add(self, blocks: Blocks) -> None:
        """The end goes in first, so that no block outlasts one before it."""
        self.extend(reversed(blocks))

    def extend(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._blocks[block] = None
            self._blocks.move_to_end(block)
        while len(self._blocks) > self._capacity:
            self._blocks.popitem(last=False)

    def match(self, blocks: Blocks) -> int:
        """In tokens."""
        return PAGE_TOKENS * bisect_left(blocks, True, key=lambda block: block not in self._blocks)


@dataclass
class ReplicaCosts:
    """What work takes on one replica. All but `transfer_rate` follow what is measured."""

    transfer_rate: float  # tokens a second, from one replica's cache to another's
    arriving: float = 1.0  # the share of moved tokens that can be used: none between unlike GPUs
    prefill_rate: float = 1000.0  # tokens a second
    reply_seconds: float = 1.0  # of the device's time, to decode an average reply

    def measure(self, prefilled: int, prefill: float, decode: float, beside: int) -> None:
        """From a request's seconds, and the others that shared its replica."""
        if prefilled >= _LEAST_TIMED and prefill > 0:
            rate = prefilled / prefill
            # Sharing the device only ever makes a prefill look slower.
            self.prefill_rate += _SMOOTHING / (1 + beside) * (rate - self.prefill_rate)
        self.reply_seconds += _SMOOTHING * (decode / (1 + beside) - self.reply_seconds)


@dataclass(eq=False)
class Assignment(Generic[Key]):
    """A request's place, from `Router.assign` until `Router.finish`."""

    replica: Key
    blocks: Blocks
    uncached: int  # tokens that it is expected to compute
    moving: range  # the part of its prompt that is to come through the store
    source: Key | None = None  # the replica to ask for a longer prefix first


@dataclass
class _Load(Generic[Key]):
    cached: PrefixIndex = field(default_factory=PrefixIndex)
    running: set[Assignment[Key]] = field(default_factory=set)
    prefilling: set[Assignment[Key]] = field(default_factory=set)  # of those

    def coming(self, blocks: Blocks) -> int:
        """The tokens that a prefill under way will put in the cache. They cannot be sent yet."""
        return PAGE_TOKENS * max((_common(blocks, a.blocks) for a in self.prefilling), default=0)


class _Offer(NamedTuple):
    seconds: float
    uncached: int
    moving: range


class Router(Generic[Key]):
    """Follows what each replica has cached and has to do, and assigns requests by that."""

    def __init__(self, costs: ReplicaCosts) -> None:
        self.costs = costs
        self._loads: dict[Key, _Load[Key]] = {}
        self._stored = PrefixIndex()  # what replicas that have gone have left in the store

    def assign(self, blocks: Blocks, tokens: int, among: Sequence[Key]) -> Assignment[Key]:
        """Of equal replicas it takes the first, so that the last ones can fall idle."""
        loads = {key: self._loads.get(key) or self._loads.setdefault(key, _Load()) for key in among}
        cached = {key: load.cached.match(blocks) for key, load in self._loads.items()}
        holder, stored = max(cached, key=cached.__getitem__), self._stored.match(blocks)
        longest = max(cached[holder], stored)
        # The more replicas there are, the better the best one looks by chance alone.
        margin = _STICKINESS + max(0.0, math.log2(len(among)) - 1)
        offers = {
            key: self._offer(load, tokens, max(cached[key], load.coming(blocks)), longest, margin)
            for key, load in loads.items()
        }
        replica = min(offers, key=lambda key: offers[key].seconds)
        _, uncached, moving = offers[replica]
        source = holder if moving and cached[holder] > cached[replica] else None
        assignment = Assignment(replica, blocks, uncached, moving, source)
        loads[replica].running.add(assignment)
        loads[replica].prefilling.add(assignment)
        return assignment

    def prefilled(self, assignment: Assignment[Key], cached: int) -> None:
        """`cached` tokens of its prompt were not computed."""
        if moving := assignment.moving:
            arrived = min(max(cached - moving.start, 0) / len(moving), 1.0)
            self.costs.arriving += _SMOOTHING * (arrived - self.costs.arriving)
        load = self._loads.get(assignment.replica)
        if load and assignment in load.prefilling:
            load.prefilling.remove(assignment)
            load.cached.add(assignment.blocks)

    def finish(self, assignment: Assignment[Key], left: Blocks = ()) -> None:
        """`left` is what it has left in the cache, with its reply."""
        if load := self._loads.get(assignment.replica):
            load.running.discard(assignment)
            load.prefilling.discard(assignment)
            load.cached.add(left)

    def running(self, replica: Key) -> int:
        return len(load.running) if (load := self._loads.get(replica)) else 0

    def holder(self, blocks: Blocks, among: Sequence[Key]) -> Key:
        """The first with the longest prefix."""
        known = self._loads
        return max(among, key=lambda key: known[key].cached.match(blocks) if key in known else 0)

    def remove(self, replica: Key) -> None:
        """What it had cached may be in the store from now on."""
        if load := self._loads.pop(replica, None):
            self._stored.extend(load.cached)

    def _offer(
        self, load: _Load[Key], tokens: int, own: int, longest: int, margin: float
    ) -> _Offer:
        """The time that a request would cost there: the wait, and then getting its prompt."""
        costs = self.costs
        backlog = sum(assignment.uncached for assignment in load.prefilling)
        seconds = backlog / costs.prefill_rate + len(load.running) * costs.reply_seconds
        per_token, missing = _PREFILL_WEIGHT / costs.prefill_rate, max(0, longest - own)
        moving = range(own, longest if 1 / costs.transfer_rate < per_token else own)
        uncached = tokens - own - int(costs.arriving * len(moving))
        seconds += uncached * per_token + len(moving) / costs.transfer_rate
        if 2 * longest > tokens and missing:  # a conversation should not go back and forth
            seconds += min(margin, _STICKINESS + 2 * len(load.running)) * costs.reply_seconds
        return _Offer(seconds, uncached, moving)


def _common(one: Blocks, other: Blocks) -> int:
    return bisect_left(range(min(len(one), len(other))), True, key=lambda at: one[at] != other[at])
