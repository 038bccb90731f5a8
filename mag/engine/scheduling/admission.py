"""Lets waiting sequences run as slots and memory allow, each from its cached prefix."""

from __future__ import annotations

import bisect
import math
import time
from collections.abc import Callable

from mag.engine.cache.budget import DeviceBudget, MemoryBudget, size_text
from mag.engine.cache.prefix_cache import PrefixCache, PrefixMatch
from mag.engine.cache.units import common_length, pages_for
from mag.engine.errors import PromptTooLongError
from mag.engine.scheduling.fair_share import FairShare
from mag.engine.scheduling.sequence import Sequence
from mag.errors import MagError, OutOfMemoryError

LEAST_OPENING = 32  # shared tokens that are worth a wait, a cut and a state snapshot
PATIENCE = 120.0  # seconds that a sequence waits for other programs to give memory back
_NEAR = 8  # tokens; a resume point so soon after the resumed one needs no state snapshot of its own
_HEADROOM = 2  # pages for each running sequence to grow by


class Admission:
    """The waiting and the running sequences of one loaded model, and the way between the two."""

    def __init__(
        self,
        cache: PrefixCache,
        budget: MemoryBudget,
        waiting: list[Sequence],
        fair_share: FairShare,
        begin: Callable[[Sequence], None],
    ) -> None:
        """`begin` sets up the slot of a sequence whose cached prefix is on the device."""
        self.waiting = waiting  # in order of arrival; it outlives the loaded model
        self.running: list[Sequence] = []
        self.barrier = math.inf  # sequences that came later wait for a swap or an unload
        self.cramped: Sequence | None = None  # it would fit if other models went
        self.alone = True  # no other model holds memory that it would give up
        self.due = True  # something has changed since the last look
        self.short_of_memory = False  # until a sequence ends or memory is measured again
        self._cache, self._budget, self._begin = cache, budget, begin
        self._fair_share = fair_share

    def admit(self, slots: int) -> Sequence | None:
        """Gives the sequence that is next in turn, if it has found no slot or no memory."""
        self.due = False
        for seq in [seq for seq in self.running if seq.phase == "restoring"]:
            self._open(seq)
        if self.short_of_memory:
            return None
        self.cramped = None
        before_barrier = (seq for seq in self.wanted() if seq.arrival < self.barrier)
        seqs = self._fair_share.admission_order(before_barrier, self.running)
        if not (seqs or self.running) and self.barrier == math.inf:
            seqs = [seq for seq in self.waiting if seq.prewarm][:1]
        for seq in seqs:
            if len(self.running) == slots or not self._try(seq):
                return seq
        return None

    def wanted(self) -> list[Sequence]:
        """The waiting sequences that a client is waiting for."""
        return [seq for seq in self.waiting if not (seq.paused or seq.prewarm)]

    def requeue(self, seq: Sequence) -> None:
        seq.phase = "queued"
        bisect.insort(self.waiting, seq, key=lambda seq: seq.arrival)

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
        if seq.num_tokens >= seq.model.context:  # which has shrunk since the sequence came
            return self._refuse(seq, PromptTooLongError.past(seq.num_tokens, seq.model.context))
        while lease is None:
            match = self._match(seq)
            if self._follows_another(seq, match):
                return True
            try:
                self._check_room(seq, match)
                lease = self._cache.acquire(match.node)
            except OutOfMemoryError:
                return self._starve(seq)
        self.waiting.remove(seq)
        self.running.append(seq)
        seq.lease, seq.phase, seq.prefill.overlap = lease, "restoring", match.known
        seq.timings.admitted = seq.timings.admitted or time.monotonic()
        seq.num_scheduled = seq.num_computed = lease.node.end
        seq.prefill.end = seq.num_tokens
        seq.prefill.marks = self._marks(seq, match)
        self._open(seq)
        return True

    def _match(self, seq: Sequence) -> PrefixMatch:
        return self._cache.match(seq.keys[: seq.reusable], seq.request.cache_salt)

    def _follows_another(self, seq: Sequence, match: PrefixMatch) -> bool:
        """Whether a running sequence is about to put in the cache what this one would compute."""
        if not seq.reusable:
            return False
        for other in self.running:
            if other.phase == "decode" or not other.request.reuse_prefix:
                continue
            if other.request.cache_salt != seq.request.cache_salt:
                continue
            if other.arrival not in seq.prefill.common:
                seq.prefill.common[other.arrival] = common_length(
                    seq.prompt_keys[:-1], other.prompt_keys[:-1]
                )
            shared = min(seq.prefill.common[other.arrival], seq.reusable)
            if (
                other.phase == "restoring"
                and shared
                and match.node.end
                and not match.node.kv.device
            ):
                return True
            twins = shared == seq.prompt_tokens - 1 and other in seq.group  # as with `n` above 1
            if shared - match.node.end < (1 if twins else LEAST_OPENING):
                continue
            if other.num_scheduled < shared:
                if shared not in other.prefill.marks and other.may_pause(shared):
                    bisect.insort(other.prefill.marks, shared)
                return True
            assert other.lease
            behind = other.lease.node.end < shared and not other.lease.node.withdrawn
            if behind and not self._cache.recurrent:
                self._cache.publish(other.lease, other.keys[: other.num_scheduled], snapshot=False)
                self.due = True
                return True
        return False

    def _check_room(self, seq: Sequence, match: PrefixMatch) -> None:
        """Beside other sessions, a sequence starts only if its prompt and theirs will all fit."""
        pinned = sum(node.device_pages() for node in match.node.upward() if node.pins)
        pages = pages_for(seq.num_tokens) - pinned
        for other in self.running:
            assert other.lease
            pages += max(0, pages_for(other.prefill.end) - pages_for(other.lease.room)) + _HEADROOM
        for budget, need in self._needs(pages).items():
            if budget.held + need > budget.soft_limit:
                reserve = budget.limit - budget.soft_limit if self.running else 0
                if need > budget.unpinned() - reserve:
                    raise OutOfMemoryError

    def _needs(self, pages: int) -> dict[DeviceBudget, int]:
        """The bytes of so many pages and a state, on each device that would have some."""
        devices = self._budget.holding(self._cache.pages.pool)
        needs = {device: self._cache.bytes_for(pages, 1, device.label) for device in devices}
        return {device: need for device, need in needs.items() if need}

    def _starve(self, seq: Sequence) -> bool:
        """Let a sequence wait for memory, or end it if that cannot help. True if it has ended."""
        now, wait = time.monotonic(), seq.memory_wait
        if seq.prewarm:
            self.waiting.remove(seq)
            seq.finish("cancelled")
            return True
        if self.running or not self.alone:
            self.cramped, wait.since = None if self.running else seq, now
            return False
        wait.since = wait.since or now
        if not wait.compacted:  # a prefix in scattered pages takes less when restored as one run
            wait.compacted = True
            self._cache.evictor.evict_unused_since(math.inf)
            return False
        needs = self._needs(pages_for(seq.num_tokens))
        budget = min(needs, key=lambda each: each.unpinned() - needs[each])
        if budget.limit < budget.highest_limit and now - wait.since < PATIENCE:
            return False
        need = size_text(needs[budget])
        cause = f"{seq.num_tokens} tokens need {need} of KV cache, but {budget.figures()}"
        return self._refuse(seq, OutOfMemoryError(f"out of memory: {cause}"))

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
        marks = {
            at
            for at in seq.request.resume_points
            if not seq.num_scheduled or at > seq.num_scheduled + _NEAR
        }
        if match.known - seq.num_scheduled >= LEAST_OPENING:
            marks.add(match.known)  # a branch point: the next sibling need not compute this again
        if not seq.prewarm:
            marks.add(seq.prompt_tokens - 1)  # one short, so that the same prompt can use it too
        ahead = (at for at in marks if seq.num_scheduled < at < seq.prefill.end)
        return sorted(filter(seq.may_pause, ahead))

    def _open(self, seq: Sequence) -> None:
        lease = seq.lease
        assert lease
        if lease.ready is None:
            return
        if not lease.ready:  # an entry was damaged, and the next match stops short of it
            self.leave(seq)
            self.requeue(seq)
            return
        self._cache.paging.open(lease)
        self._begin(seq)
        seq.phase = "prefill"
        seq.output.start(seq.num_scheduled)
