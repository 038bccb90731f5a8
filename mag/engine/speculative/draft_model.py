"""A smaller model with the same vocabulary. It reads a context only once it is asked to draft."""

from __future__ import annotations

import math
import time
from collections import abc
from dataclasses import dataclass, field, replace

import numpy as np

from mag.engine.cache.budget import MemoryBudget
from mag.engine.cache.radix_tree import Tokens, common_length, pages_for
from mag.engine.scheduling.sequence import Sequence
from mag.engine.speculative.drafter import LONGEST_DRAFT, Drafter
from mag.errors import OutOfMemoryError
from mag.kernels.control import Sampling
from mag.kernels.executor import Executor, Row

LANES = 4  # contexts that it keeps
_READ_AT_ONCE = 64  # tokens; more would hold up decoding, and make finding out its cost dear
_GRADES = (0, *[1] * 6)


@dataclass(eq=False)
class _Lane:
    """A slot of the smaller model. It outlives its sequence, for the conversation's next turn."""

    slot: int
    seq: Sequence | None = None
    tokens: Tokens = field(default_factory=lambda: np.zeros(0, np.int32))  # the last sequence's
    salt: str = ""  # its cache salt
    length: int = 0  # of those, the ones that are in KV
    guesses: list[int] = field(default_factory=list)  # in KV after them
    pages: int = 0
    used: float = 0.0


class DraftModel(Drafter):
    """It draws with the reply's own seed, so where the two models agree, so do their samples."""

    name = "model"

    def __init__(self, executor: Executor, budget: MemoryBudget, vocabulary: int) -> None:
        """`executor` has a state snapshot for each slot. `vocabulary` is the larger model's."""
        self.executor, self._budget = executor, budget
        self._vocabulary = min(vocabulary, executor.graph.vocabulary)
        self._recurrent = executor.graph.recurrent
        self._lanes = [_Lane(slot) for slot in range(executor.slots)]
        self._pages_each = pages_for(executor.context)

    def release(self, unused_since: float = math.inf) -> bool:
        """Give back every context, and say whether there was any."""
        held = any(lane.pages for lane in self._lanes)
        held &= all(lane.used <= unused_since for lane in self._lanes)
        if held:
            self.executor.pages.clear()
            self.executor.states.clear()
            self._lanes = [_Lane(lane.slot) for lane in self._lanes]
        return held

    def grades(self, seq: Sequence) -> abc.Sequence[int]:
        fits = seq.known + LONGEST_DRAFT < self.executor.context
        return _GRADES if fits and (lane := self._lane(seq)) and self._affords(lane, seq) else ()

    def passes(self, count: int) -> int:
        return count

    def backlog(self, seq: Sequence) -> int:
        lane = self._lane(seq)
        behind = seq.known - (self._settled(lane, seq) if lane else 0)
        return behind if behind > self.executor.token_buckets[0] else 0

    def catch_up(self, seq: Sequence) -> None:
        if (lane := self._lane(seq)) and self._open(lane, seq):
            end = min(
                lane.length + min(_READ_AT_ONCE, self.executor.token_buckets[-1]), seq.known - 1
            )
            self.executor.forward([Row(lane.slot, self._read(lane, end), False)])
            self.executor.sample().result()

    def draft(self, seqs: abc.Sequence[Sequence], counts: abc.Sequence[int]) -> list[list[int]]:
        executor = self.executor
        transfers = {
            seq: lane for seq in seqs if (lane := self._lane(seq)) and self._open(lane, seq)
        }
        if not transfers:
            return [[] for _ in seqs]
        drawn = []
        for seq, lane in transfers.items():
            executor.forward([Row(lane.slot, self._read(lane, seq.known))])
            drawn.append(executor.sample())
        slots = [lane.slot for lane in transfers.values()]
        for slot in slots if self._recurrent else ():
            executor.states.copy(slot, executor.slots + slot)
        for _ in range(max(counts) - 1):
            executor.forward([Row(slot) for slot in slots])
            drawn.append(executor.sample())
        for slot in slots if self._recurrent else ():
            executor.states.copy(executor.slots + slot, slot)
        tokens = [token for step in drawn for token in step.result()]
        made = {seq: tokens[row :: len(transfers)] for row, seq in enumerate(transfers)}
        for seq, lane in transfers.items():
            lane.guesses = [] if self._recurrent else made[seq][:-1]
        return [
            [min(token, self._vocabulary - 1) for token in made.get(seq, [])[:count]]
            for seq, count in zip(seqs, counts, strict=True)
        ]

    def forget(self, seq: Sequence) -> None:
        for lane in self._lanes:
            if lane.seq is seq:
                lane.seq, lane.guesses = None, []

    def _lane(self, seq: Sequence) -> _Lane | None:
        """The sequence's own. At first it takes a free one that it continues, or else the oldest."""
        if lane := next((lane for lane in self._lanes if lane.seq is seq), None):
            return lane
        shared = {lane: self._shared(lane, seq) for lane in self._lanes if not lane.seq}
        if not shared:
            return None
        lane = max(shared, key=lambda lane: (2 * shared[lane] > lane.length, -lane.used))
        lane.seq, lane.tokens, lane.length = seq, seq.tokens, shared[lane]
        lane.salt = seq.request.cache_salt
        return lane

    def _shared(self, lane: _Lane, seq: Sequence) -> int:
        if lane.salt != seq.request.cache_salt:
            return 0
        length = common_length(lane.tokens[: lane.length], seq.tokens[: seq.known - 1])
        return 0 if self._recurrent and length < lane.length else length

    def _settled(self, lane: _Lane, seq: Sequence) -> int:
        """The sequence's tokens that are in KV. The last is always left to read."""
        came = seq.tokens[lane.length : seq.known - 1]
        return lane.length + common_length(np.array(lane.guesses, np.int32), came)

    def _affords(self, lane: _Lane, seq: Sequence) -> bool:
        pages, states = self.executor.pages, self.executor.states
        missing = pages_for(seq.known + LONGEST_DRAFT) - lane.pages
        size = missing * pages.item_bytes + (0 if lane.pages else 2 * states.item_bytes)
        return missing <= 0 or self._budget.held + size <= self._budget.soft_limit

    def _open(self, lane: _Lane, seq: Sequence) -> bool:
        """Point the slot at what is settled, with room to draft. False for want of memory."""
        executor, first = self.executor, lane.slot * self._pages_each
        new = range(first + lane.pages, first + pages_for(seq.known + LONGEST_DRAFT))
        if new:
            try:
                executor.states.hold([lane.slot, executor.slots + lane.slot])
                executor.pages.hold(new)
            except OutOfMemoryError:
                return False
            executor.tables.map_pages(lane.slot, lane.pages, new)
            lane.pages += len(new)
        lane.length, lane.guesses, lane.used = self._settled(lane, seq), [], time.monotonic()
        executor.tables.open(lane.slot, lane.length, _unpenalised(seq.sampling))
        return True

    def _read(self, lane: _Lane, end: int) -> list[int]:
        start, lane.length = lane.length, end
        return list(np.minimum(lane.tokens[start:end], self._vocabulary - 1).tolist())


def _unpenalised(sampling: Sampling) -> Sampling:
    """Penalties would need the whole context counted again for each draft."""
    return replace(
        sampling, repetition_penalty=1.0, presence_penalty=0.0, frequency_penalty=0.0, logit_bias={}
    )
