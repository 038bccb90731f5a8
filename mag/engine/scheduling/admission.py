"""Lets waiting sequences into a loaded model as slots and memory allow, each at its cached prefix."""

from __future__ import annotations

import bisect
import math
import time
from collections import abc
from typing import cast

from mag.engine.cache.budget import MemoryBudget, size_text
from mag.engine.cache.prefix_cache import PrefixCache, PrefixMatch
from mag.engine.cache.radix_tree import common_length, pages_for
from mag.engine.errors import PromptTooLongError
from mag.engine.scheduling.sequence import Sequence
from mag.errors import MagError, OutOfMemoryError
from mag.kernels.control import MAX_STOPS
from mag.kernels.executor import Executor

LEAST_OPENING = 32  # shared tokens that are worth a wait, a cut and a state snapshot
PATIENCE = 120.0  # seconds that a sequence waits for other programs to give memory back
_NEAR = 8  # tokens; a resume point so soon after the resumed one needs no state snapshot of its own
_HEADROOM = 2  # pages for each running session to grow by


class Admission:
    def __init__(
        self, executor: Executor, cache: PrefixCache, budget: MemoryBudget, waiting: list[Sequence]
    ) -> None:
        self.waiting = waiting  # in order of arrival; it outlives the loaded model
        self.running: list[Sequence] = []
        self.barrier = math.inf  # sequences that came later wait for a swap or an unload
        self.cramped: Sequence | None = None  # it would fit if other models went
        self.due = True  # something has changed since the last look
        self.short_of_memory = False  # until a sequence ends or memory is measured again
        self._executor, self._cache, self._budget = executor, cache, budget

    def admit(self) -> None:
        self.due = False
        for seq in [seq for seq in self.running if seq.phase == "restoring"]:
            self._open(seq)
        if self.short_of_memory:
            return
        self.cramped = None
        seqs = [seq for seq in self.wanted() if seq.number < self.barrier]
        if not (seqs or self.running) and self.barrier == math.inf:
            seqs = [seq for seq in self.waiting if seq.prewarm][:1]
        for seq in seqs:
            if len(self.running) == self._executor.slots or not self._try(seq):
                break

    def wanted(self) -> list[Sequence]:
        """The waiting sequences that a client is waiting for."""
        return [seq for seq in self.waiting if not (seq.paused or seq.prewarm)]

    def requeue(self, seq: Sequence) -> None:
        seq.phase = "queued"
        bisect.insort(self.waiting, seq, key=lambda seq: seq.number)

    def ran_short(self, seq: Sequence) -> None:
        """A sequence is back in the queue because it could not grow."""
        self.short_of_memory = not self._starve(seq)

    def leave(self, seq: Sequence) -> None:
        assert seq.lease
        seq.node = seq.lease.node
        self._cache.release(seq.lease)
        seq.lease = None
        self.running.remove(seq)
        self.due = True

    def _try(self, seq: Sequence) -> bool:
        """False if the sequences behind this one must wait as well."""
        lease = None
        if seq.known >= seq.model.context:  # which has shrunk since the sequence came
            return self._refuse(seq, PromptTooLongError.past(seq.known, seq.model.context))
        while lease is None:
            match = self._match(seq)
            if self._follows_another(seq, match):
                return True
            try:
                self._check_room(seq, match)
                lease = self._cache.acquire(match.node, seq.owner)
            except OutOfMemoryError:
                return self._starve(seq)
        self.waiting.remove(seq)
        self.running.append(seq)
        seq.lease, seq.phase, seq.overlap = lease, "restoring", match.known
        seq.admitted = seq.admitted or time.monotonic()
        seq.fed = seq.read = lease.node.end
        seq.goal = seq.known
        seq.marks = self._marks(seq, match)
        self._open(seq)
        return True

    def _match(self, seq: Sequence) -> PrefixMatch:
        """The last token is always fed, since its logits are needed."""
        usable = seq.known - (not seq.prewarm) if seq.request.reuse_prefix else 0
        return self._cache.match(seq.tokens[:usable], seq.request.cache_salt)

    def _follows_another(self, seq: Sequence, match: PrefixMatch) -> bool:
        """Whether a running sequence is about to put in the cache what this one would compute."""
        if not seq.request.reuse_prefix:
            return False
        for other in self.running:
            if other.phase == "decode" or not other.request.reuse_prefix:
                continue
            if other.request.cache_salt != seq.request.cache_salt:
                continue
            if other.number not in seq.common:
                seq.common[other.number] = common_length(seq.prompt[:-1], other.prompt[:-1])
            shared = seq.common[other.number]
            if (
                other.phase == "restoring"
                and shared
                and match.node.end
                and not match.node.kv.device
            ):
                return True
            if shared - match.node.end < LEAST_OPENING:
                continue
            if other.fed < shared:
                if shared not in other.marks:
                    bisect.insort(other.marks, shared)
                return True
            assert other.lease
            behind = other.lease.node.end < shared and not other.lease.node.withdrawn
            if behind and not self._cache.recurrent:
                self._cache.publish(other.lease, other.tokens[: other.fed], checkpoint=False)
                self.due = True
                return True
        return False

    def _check_room(self, seq: Sequence, match: PrefixMatch) -> None:
        """Beside other sessions, a sequence starts only if its prompt and theirs will all fit."""
        pinned = sum(node.device_pages() for node in match.node.upward() if node.pins)
        pages = pages_for(seq.known) - pinned
        for other in self.running:
            assert other.lease
            pages += max(0, pages_for(other.goal) - pages_for(other.lease.room)) + _HEADROOM
        need, budget = self._cache.bytes_for(pages, 1), self._budget
        if budget.held + need > budget.soft_limit:
            reserve = budget.limit - budget.soft_limit if self.running else 0
            if need > budget.unpinned() - reserve:
                raise OutOfMemoryError

    def _starve(self, seq: Sequence) -> bool:
        """Let a sequence wait for memory, or end it if waiting cannot help. True if it has ended."""
        now, budget = time.monotonic(), self._budget
        if seq.prewarm:
            self.waiting.remove(seq)
            seq.finish("cancelled")
            return True
        need = self._cache.bytes_for(pages_for(seq.known), 1)
        own = budget.overhead + self._cache.fixed_bytes
        elsewhere = self._cache.pages.pool.could_hold(pages_for(seq.known))
        if possible := elsewhere and need <= budget.highest_limit - own:
            if self.running or len(budget.caches) > 1:
                self.cramped = None if self.running else seq
                seq.starved_since = now
                return False
            seq.starved_since = seq.starved_since or now
            if not seq.compacted:  # a prefix in scattered pages takes less when restored as one run
                seq.compacted = True
                self._cache.evict_unused_since(math.inf)
                return False
            if budget.limit < budget.highest_limit and now - seq.starved_since < PATIENCE:
                return False
        if not possible:
            return self._refuse(seq, PromptTooLongError.past(seq.known, seq.model.context))
        cause = f"need {size_text(need)} of cache, but {budget.figures()}"
        return self._refuse(seq, OutOfMemoryError(f"out of memory: {seq.known} tokens {cause}"))

    def _refuse(self, seq: Sequence, error: MagError) -> bool:
        """A reply that has begun keeps its text, and ends as at its limit."""
        self.waiting.remove(seq)
        if seq.prewarm or seq.output_tokens:
            seq.finish("length")
        else:
            seq.finish("error", error)
        return True

    def _marks(self, seq: Sequence, match: PrefixMatch) -> list[int]:
        """Attention alone needs none, since its KV can be resumed at any token."""
        if not (self._cache.recurrent and seq.request.reuse_prefix):
            return []
        marks = {at for at in seq.request.resume_points if not seq.fed or at > seq.fed + _NEAR}
        if match.known - seq.fed >= LEAST_OPENING:
            marks.add(match.known)  # a branch point: the next sibling need not compute this again
        if not seq.prewarm:
            marks.add(seq.prompt_tokens - 1)  # one short, so that the same prompt can use it too
        return sorted(at for at in marks if seq.fed < at < seq.goal)

    def _open(self, seq: Sequence) -> None:
        lease = seq.lease
        assert lease
        if lease.ready is None:
            return
        if not lease.ready:  # an entry was damaged, and the next match stops short of it
            self.leave(seq)
            self.requeue(seq)
            return
        self._cache.open(lease)
        self._executor.tables.open(
            lease.slot,
            seq.fed,
            seq.sampling,
            stops=sorted(seq.stops)[:MAX_STOPS],
            prompt=cast(abc.Sequence[int], seq.prompt),
            reply=cast(abc.Sequence[int], seq.tokens[seq.prompt_tokens : seq.known]),
        )
        seq.phase = "prefill"
        seq.start(seq.fed)
