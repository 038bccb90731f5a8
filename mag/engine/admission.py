"""Lets waiting jobs into a loaded model as slots and memory allow, each at its cached prefix."""

from __future__ import annotations

import bisect
import math
import time
from collections.abc import Sequence
from typing import cast

from mag.engine.budget import Budget, size_text
from mag.engine.cache.prefixes import Match, PrefixCache
from mag.engine.cache.tree import common_length, pages_for
from mag.engine.errors import PromptTooLongError
from mag.engine.job import Job
from mag.errors import MagError, OutOfMemoryError
from mag.kernels.control import MAX_STOPS
from mag.kernels.executor import Executor

LEAST_OPENING = 32  # shared tokens that are worth a wait, a cut and a checkpoint
PATIENCE = 120.0  # seconds that a job waits for other programs to give memory back
_NEAR = 8  # tokens; a resume point so soon after the resumed one needs no checkpoint of its own
_HEADROOM = 2  # pages for each running session to grow by


class Admission:
    def __init__(
        self, executor: Executor, cache: PrefixCache, budget: Budget, waiting: list[Job]
    ) -> None:
        self.waiting = waiting  # in order of arrival; it outlives the loaded model
        self.running: list[Job] = []
        self.barrier = math.inf  # jobs that came later wait for a swap or an unload
        self.cramped: Job | None = None  # it would fit if other models went
        self.due = True  # something has changed since the last look
        self.short_of_memory = False  # until a job ends or memory is measured again
        self._executor, self._cache, self._budget = executor, cache, budget

    def admit(self) -> None:
        self.due = False
        for job in [job for job in self.running if job.phase == "restoring"]:
            self._open(job)
        if self.short_of_memory:
            return
        self.cramped = None
        jobs = [job for job in self.wanted() if job.number < self.barrier]
        if not (jobs or self.running) and self.barrier == math.inf:
            jobs = [job for job in self.waiting if job.prewarm][:1]
        for job in jobs:
            if len(self.running) == self._executor.slots or not self._try(job):
                break

    def wanted(self) -> list[Job]:
        """The waiting jobs that a client is waiting for."""
        return [job for job in self.waiting if not (job.paused or job.prewarm)]

    def requeue(self, job: Job) -> None:
        job.phase = "queued"
        bisect.insort(self.waiting, job, key=lambda job: job.number)

    def ran_short(self, job: Job) -> None:
        """A job is back in the queue because it could not grow."""
        self.short_of_memory = not self._starve(job)

    def leave(self, job: Job) -> None:
        assert job.lease
        job.node = job.lease.node
        self._cache.release(job.lease)
        job.lease = None
        self.running.remove(job)
        self.due = True

    def _try(self, job: Job) -> bool:
        """False if the jobs behind this one must wait as well."""
        lease = None
        if job.known >= job.model.context:  # which has shrunk since the job came
            return self._refuse(job, PromptTooLongError.past(job.known, job.model.context))
        while lease is None:
            match = self._match(job)
            if self._follows_another(job, match):
                return True
            try:
                self._check_room(job, match)
                lease = self._cache.acquire(match.node, job.owner)
            except OutOfMemoryError:
                return self._starve(job)
        self.waiting.remove(job)
        self.running.append(job)
        job.lease, job.phase, job.overlap = lease, "restoring", match.known
        job.admitted = job.admitted or time.monotonic()
        job.fed = job.read = lease.node.end
        job.goal = job.known
        job.marks = self._marks(job, match)
        self._open(job)
        return True

    def _match(self, job: Job) -> Match:
        """The last token is always fed, since its logits are needed."""
        usable = job.known - (not job.prewarm) if job.request.reuse_prefix else 0
        return self._cache.match(job.tokens[:usable], job.request.cache_salt)

    def _follows_another(self, job: Job, match: Match) -> bool:
        """Whether a running job is about to put in the cache what this one would compute."""
        if not job.request.reuse_prefix:
            return False
        for other in self.running:
            if other.phase == "decode" or not other.request.reuse_prefix:
                continue
            if other.request.cache_salt != job.request.cache_salt:
                continue
            if other.number not in job.common:
                job.common[other.number] = common_length(job.prompt[:-1], other.prompt[:-1])
            shared = job.common[other.number]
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

    def _check_room(self, job: Job, match: Match) -> None:
        """Beside other sessions, a job starts only if its prompt and theirs will all fit."""
        pinned = sum(node.device_pages() for node in match.node.upward() if node.pins)
        pages = pages_for(job.known) - pinned
        for other in self.running:
            assert other.lease
            pages += max(0, pages_for(other.goal) - pages_for(other.lease.room)) + _HEADROOM
        need, budget = self._cache.bytes_for(pages, 1), self._budget
        if budget.held + need > budget.soft_limit:
            reserve = budget.limit - budget.soft_limit if self.running else 0
            if need > budget.unpinned() - reserve:
                raise OutOfMemoryError

    def _starve(self, job: Job) -> bool:
        """Let a job wait for memory, or end it if waiting cannot help. True if it has ended."""
        now, budget = time.monotonic(), self._budget
        if job.prewarm:
            self.waiting.remove(job)
            job.finish("cancelled")
            return True
        need = self._cache.bytes_for(pages_for(job.known), 1)
        own = budget.overhead + self._cache.fixed_bytes
        elsewhere = self._cache.pages.pool.could_hold(pages_for(job.known))
        if possible := elsewhere and need <= budget.highest_limit - own:
            if self.running or len(budget.caches) > 1:
                self.cramped = None if self.running else job
                job.starved_since = now
                return False
            job.starved_since = job.starved_since or now
            if not job.compacted:  # a prefix in scattered pages takes less when restored as one run
                job.compacted = True
                self._cache.evict_unused_since(math.inf)
                return False
            if budget.limit < budget.highest_limit and now - job.starved_since < PATIENCE:
                return False
        if not possible:
            return self._refuse(job, PromptTooLongError.past(job.known, job.model.context))
        cause = f"need {size_text(need)} of cache, but {budget.figures()}"
        return self._refuse(job, OutOfMemoryError(f"out of memory: {job.known} tokens {cause}"))

    def _refuse(self, job: Job, error: MagError) -> bool:
        """A reply that has begun keeps its text, and ends as at its limit."""
        self.waiting.remove(job)
        if job.prewarm or job.output_tokens:
            job.finish("length")
        else:
            job.finish("error", error)
        return True

    def _marks(self, job: Job, match: Match) -> list[int]:
        """Attention alone needs none, since its KV can be resumed at any token."""
        if not (self._cache.recurrent and job.request.reuse_prefix):
            return []
        marks = {at for at in job.request.resume_points if not job.fed or at > job.fed + _NEAR}
        if match.known - job.fed >= LEAST_OPENING:
            marks.add(match.known)  # a branch point: the next sibling need not compute this again
        if not job.prewarm:
            marks.add(job.prompt_tokens - 1)  # one short, so that the same prompt can use it too
        return sorted(at for at in marks if job.fed < at < job.goal)

    def _open(self, job: Job) -> None:
        lease = job.lease
        assert lease
        if lease.ready is None:
            return
        if not lease.ready:  # an entry was damaged, and the next match stops short of it
            self.leave(job)
            self.requeue(job)
            return
        self._cache.open(lease)
        self._executor.tables.open(
            lease.slot,
            job.fed,
            job.sampling,
            stops=sorted(job.stops)[:MAX_STOPS],
            prompt=cast(Sequence[int], job.prompt),
            reply=cast(Sequence[int], job.tokens[job.prompt_tokens : job.known]),
        )
        job.phase = "prefill"
        job.start(job.fed)
