"""Runs one loaded model's jobs, keeping the device a few steps ahead of the host.

A decode step feeds each session the token that the step before drew, without the host having seen
it. A session that draws a stop token halts on the device, so the steps queued after that leave it
alone. A step that verifies drafts runs by itself, since its drafts follow from the token before it.
Nothing here is linear in the length of a context.
"""

from __future__ import annotations

import logging
import math
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from mag.engine.admission import Admission
from mag.engine.budget import Budget
from mag.engine.cache.prefixes import PrefixCache
from mag.engine.drafting.drafter import Drafter
from mag.engine.drafting.speculator import Round, Speculator
from mag.engine.draws import Scores, masks_of, score
from mag.engine.job import Job
from mag.engine.request import FinishReason
from mag.engine.scheduler import Scheduler
from mag.errors import MagError, OutOfMemoryError
from mag.kernels.control import MAX_STOPS, NOT_FINITE, NOTHING, PREVIOUS
from mag.kernels.cost import step_cost
from mag.kernels.executor import Drawn, Executor, Row
from mag.kernels.graph import Shape

log = logging.getLogger(__name__)

CHUNKS_AHEAD = 2


@dataclass(frozen=True)
class _Step:
    jobs: Sequence[Job]
    chunk: int  # 0 in a decode step
    draws: bool
    drawn: Drawn
    scores: dict[tuple[int, int], Scores]  # by row, and place in it
    queued_at: float


class Runner:
    def __init__(
        self,
        executor: Executor,
        cache: PrefixCache,
        budget: Budget,
        waiting: list[Job],
        drafters: Sequence[Drafter],
    ) -> None:
        self.executor, self.cache = executor, cache
        self.admission = Admission(executor, cache, budget, waiting)
        self.running = self.admission.running
        self.speculator = Speculator(executor, drafters)
        self._budget = budget
        self._scheduler = Scheduler(executor.token_buckets, _doubling_depth(executor))
        self._steps: deque[_Step] = deque()
        self._last_retired = 0.0

    @property
    def idle(self) -> bool:
        return not (self.running or self._steps or self.cache.tiers.lanes.busy)

    def step(self) -> bool:
        """Queue a step or wait for one. False if there is nothing to do until something happens."""
        admission, steps = self.admission, self._steps
        if self.cache.tiers.lanes.poll():
            admission.due = True
        if admission.due:
            self._yield_prewarm()
            admission.admit()
        queued = self._queue_step()
        if steps and (not queued or len(steps) >= self._scheduler.steps_ahead):
            self._retire()
            queued = True
        while steps and steps[0].drawn.fence.passed():
            self._retire()
        return queued or admission.due

    def end(self, job: Job, reason: FinishReason, error: str | None = None) -> None:
        """Finish a running job, and leave in the cache what a later prompt can use."""
        if job.phase == "restoring":
            self._await_restore(job)
        elif reason == "stop" and job.tokens[job.known - 1] in sorted(job.stops)[:MAX_STOPS]:
            self._publish(job, job.known - 1, exact=True)  # it halted there
        elif reason == "length" or not job.output_tokens:
            self._publish(job, min(job.fed, job.known), exact=job.fed <= job.known)
        else:  # the host stopped it, and queued steps may have carried its state past that
            self._publish(job, min(job.fed, job.known - 1), exact=False)
        if job.lease and job.output_tokens and job.phase == "decode":
            self.cache.vouch(job.lease)
        self._leave(job, reason, error)

    def _leave(self, job: Job, reason: FinishReason, error: str | None) -> None:
        self.admission.leave(job)
        self.admission.short_of_memory = False
        self.speculator.forget(job)
        job.finish(reason, error)

    def suspend(self, job: Job) -> None:
        """Send a running job back to the queue. It resumes from the cache, like a new turn."""
        self.drain()
        if job.phase == "done":
            return
        if job.phase == "restoring":
            self._await_restore(job)
        else:
            self._publish(job, job.fed, exact=True)
        self.admission.leave(job)
        self.admission.requeue(job)
        self.speculator.forget(job)

    def shed(self) -> None:
        """Pause the latest session, so that its memory can be evicted."""
        job = max(self.running, key=lambda job: job.number)
        self.suspend(job)
        if job.phase == "queued":
            self.admission.ran_short(job)

    def drain(self) -> None:
        while self._steps:
            self._retire()

    def _yield_prewarm(self) -> None:
        prewarm = next((job for job in self.running if job.prewarm), None)
        if prewarm and self.admission.wanted():
            self.suspend(prewarm)

    def _await_restore(self, job: Job) -> None:
        while job.lease and job.lease.ready is None:
            self.cache.settle()

    def _publish(self, job: Job, length: int, *, exact: bool) -> None:
        """`exact`: the slot's state has seen just `length` tokens, once queued steps have run."""
        assert job.lease
        if job.request.reuse_prefix and (exact or not self.cache.recurrent):
            self.cache.publish(job.lease, job.tokens[:length], checkpoint=exact)

    def _queue_step(self) -> bool:
        readers = [job for job in self.running if job.phase == "prefill"]
        decoders = [job for job in self.running if job.phase == "decode" and job.fed < job.limit]
        if readers:
            if sum(step.chunk > 0 for step in self._steps) >= CHUNKS_AHEAD:
                return False
            decoders = [job for job in decoders if not any(j.phase == "prefill" for j in job.group)]
        elif not decoders:
            return False
        brief = any(job.prewarm for job in readers) or any(
            cache.leases for cache in self._budget.caches if cache is not self.cache
        )
        if chunk := self._scheduler.plan(readers, decoding=bool(decoders), brief=brief):
            self._prefill(*chunk)
        else:
            self.speculator.beside_prefill(bool(readers))
            self._decode(decoders)
        return True

    def _prefill(self, job: Job, count: int) -> None:
        assert job.lease
        if count:
            if not self._grow(job, job.fed + count):
                return
            draws = job.fed + count == job.goal and not job.prewarm
            row = Row(job.lease.slot, job.tokens[job.fed : job.fed + count].tolist(), draws)
            if draws:
                job.phase, job.starved_since = "decode", None
            self._queue([job], [row], count, draws)
            self.admission.due |= bool(self.admission.waiting)
        if job.phase == "done":
            return
        if job.prewarm and job.fed == job.goal:
            self.end(job, "length")
        elif job.marks[:1] == [job.fed]:
            del job.marks[0]
            self._publish(job, job.fed, exact=True)
        elif job.fed <= job.overlap:  # trades the pages just written for the tree's
            self.cache.publish(job.lease, job.tokens[: job.fed], checkpoint=False)
        elif job.fed == job.goal:
            self._publish(job, job.fed, exact=False)

    def _decode(self, jobs: Sequence[Job]) -> None:
        plan = self.speculator.plan(jobs)
        if plan and self._steps:
            self.drain()
            if not (jobs := [job for job in jobs if job.phase == "decode"]):
                return
            plan = self.speculator.plan(jobs)
        if plan and (round := self.speculator.draft(jobs, plan)) and self._verify(round):
            return
        rows = []
        for job in jobs:
            lease = job.lease
            assert lease
            if job.fed >= lease.room and not self._grow(job, job.fed + 1):
                return
            rows.append(Row(lease.slot, (job.tokens[job.fed],)) if job.forced else Row(lease.slot))
        self._queue(jobs, rows, 0, True)

    def _verify(self, round: Round) -> bool:
        """False if there are no pages for the drafts."""
        executor, jobs, rows = self.executor, round.jobs, []
        for job, draft in zip(jobs, round.drafts, strict=True):
            assert job.lease
            if not self.cache.try_extend(job.lease, job.fed + 1 + len(draft)):
                return False
            rows.append(
                Row(job.lease.slot, (job.tokens[job.fed] if job.forced else PREVIOUS, *draft))
            )
        executor.run(rows, round.shape)
        drawn, scores, faults = self._sample(jobs, round.drafts)
        tokens, now, each = drawn.result(), time.monotonic(), round.shape.tokens
        kept = [
            [t for t in tokens[at : at + each] if t != NOTHING]
            for at in range(0, len(tokens), each)
        ]
        self._scheduler.decoded(now - round.began)
        self._last_retired = now
        self.speculator.verified(round, list(map(len, kept)), now)
        for row, job in enumerate(jobs):
            job.fed = job.read = job.fed + len(kept[row])
            if job in faults:
                self._fail(job, faults[job])
            for place, token in enumerate(kept[row] or [NOTHING]):
                self._take(job, token, now, scores.get((row, place)))
        return True

    def _grow(self, job: Job, end: int) -> bool:
        """False if memory ran out, in which case the running jobs have changed."""
        assert job.lease
        try:
            self.cache.extend(job.lease, end)
        except OutOfMemoryError:
            if self._steps:
                self.drain()  # some of these may be the last of their replies
            else:
                self.shed()
            return False
        return True

    def _queue(self, jobs: Sequence[Job], rows: Sequence[Row], chunk: int, draws: bool) -> None:
        queued_at = time.monotonic()
        self.executor.forward(rows)
        for job in jobs:
            job.fed += chunk or 1
        drawn, scores, faults = self._sample(jobs if draws else (), [()] * len(jobs))
        self._steps.append(_Step(jobs, chunk, draws, drawn, scores, queued_at))
        for job, fault in faults.items():
            self._fail(job, fault)

    def _sample(
        self, jobs: Sequence[Job], drafts: Sequence[Sequence[int]]
    ) -> tuple[Drawn, dict[tuple[int, int], Scores], dict[Job, Exception]]:
        """Queue the draws that follow a forward pass. It also gives the constraints that failed."""
        executor, scores, masks, faults = self.executor, {}, {}, {}
        for row, job in enumerate(jobs):
            for place in range(len(drafts[row]) + 1) if job.request.logprobs is not None else ():
                scores[row, place] = score(executor.logits()[row, place], job.request.logprobs or 0)
        for row, job in enumerate(jobs):
            if constraint := job.request.constraint:
                self.drain()  # the mask depends on the last token; the forward pass runs meanwhile
                words = executor.tables.masks.shape[1]
                try:
                    if job.phase != "done":
                        masks[row] = masks_of(constraint, drafts[row], words)
                except Exception as error:
                    faults[job] = error
        return executor.sample({r: m for r, m in masks.items() if m is not None}), scores, faults

    def _retire(self) -> None:
        step = self._steps.popleft()
        tokens, now = step.drawn.result(), time.monotonic()
        seconds, self._last_retired = now - max(step.queued_at, self._last_retired), now
        if step.chunk:
            self._scheduler.prefilled(step.chunk, step.jobs[0].read, seconds)
        else:
            self._scheduler.decoded(seconds)
            self.speculator.decoded(step.jobs, seconds)
        for row, (job, token) in enumerate(zip(step.jobs, tokens, strict=True)):
            if job.phase != "done":
                job.read += step.chunk or 1
            if step.draws:
                self._take(job, token, now, step.scores.get((row, 0)))

    def _take(self, job: Job, token: int, now: float, scores: Scores | None) -> None:
        if job.phase == "done":
            return
        if token == NOT_FINITE:
            return self._poisoned(job)
        if not 0 <= token < job.model.vocabulary:
            raise MagError(f"{job.model.id} sampled no token")
        if reason := job.take(token, now, *(scores.of(token) if scores else (None, ()))):
            self.end(job, reason)
        elif job.request.constraint:
            try:
                job.request.constraint.accept(token)
            except Exception as error:
                self._fail(job, error)

    def _poisoned(self, job: Job) -> None:
        """Fail a job whose logits are not finite. Its KV and state are likely the same."""
        assert job.lease
        problem = f"the logits of {job.model.id} were not finite after {job.known} tokens"
        fix = "check the model's files, and the kernels with `mag doctor`"
        log.error("%s: %s", problem, fix)
        self.cache.withdraw(job.lease)
        self._leave(job, "error", f"{problem}: {fix}")

    def _fail(self, job: Job, error: Exception) -> None:
        log.warning("a constraint failed: %s", type(error).__name__)
        if job.phase != "done":
            self.end(job, "error", f"the output constraint failed: {error}")


def _doubling_depth(executor: Executor) -> float:
    """The depth at which attention takes as much arithmetic as all the rest of a chunk."""
    shape = Shape(1, executor.token_buckets[-1])
    shallow, deep = (step_cost(executor.graph, shape, depth, executor.kv).flops for depth in (0, 1))
    return shallow / (deep - shallow) if deep > shallow else math.inf
