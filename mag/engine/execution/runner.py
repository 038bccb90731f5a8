"""Runs one loaded model's sequences, keeping the device a few steps ahead of the host.

A decode step feeds each sequence the token that the step before sampled, which the host has yet to
see. A sequence that samples a stop token halts on the device, so the steps queued after that leave
it alone. A verify step runs by itself, since its drafts follow from the token before it.
Nothing here is linear in the length of a context.
"""

from __future__ import annotations

import logging
import math
import time
from collections import abc, deque
from dataclasses import dataclass
from typing import cast

from mag.engine.cache.budget import MemoryBudget
from mag.engine.cache.prefix_cache import PrefixCache
from mag.engine.execution.sampling import Logprobs, logprobs_of, masks_of
from mag.engine.execution.slots import Slots
from mag.engine.request import FinishReason
from mag.engine.scheduling.admission import Admission
from mag.engine.scheduling.fair_share import victim
from mag.engine.scheduling.scheduler import Scheduler
from mag.engine.scheduling.sequence import Phase, Sequence
from mag.engine.speculative.drafter import Drafter
from mag.engine.speculative.speculator import DraftRound, Speculator
from mag.errors import MagError, OutOfMemoryError
from mag.kernels.ir.control import MAX_STOPS, NOT_FINITE, NOTHING, PREVIOUS
from mag.kernels.ir.graph import Shape
from mag.kernels.planning.cost import step_cost
from mag.kernels.runtime.executor import Executor
from mag.kernels.runtime.step import Row, SampledTokens

log = logging.getLogger(__name__)

CHUNKS_AHEAD = 2


@dataclass(frozen=True)
class _QueuedStep:
    seqs: abc.Sequence[Sequence]
    chunk: int  # 0 in a decode step
    samples: bool
    sampled: SampledTokens
    logprobs: dict[tuple[int, int], Logprobs]  # by row, and place in it
    queued_at: float


class ModelRunner:
    """Turns the scheduler's choices into queued steps, and their tokens into replies."""

    def __init__(
        self,
        executor: Executor,
        cache: PrefixCache,
        budget: MemoryBudget,
        waiting: list[Sequence],
        drafters: abc.Sequence[Drafter],
    ) -> None:
        self.executor, self.cache = executor, cache
        self._scheduler = Scheduler(executor.shapes.token_buckets, _doubling_depth(executor))
        fair_share = self._scheduler.fair_share
        self.slots = Slots(executor, budget)
        self.admission = Admission(cache, budget, waiting, fair_share, self._begin)
        self.running = self.admission.running
        self.speculator = Speculator(executor, drafters)
        self._budget = budget
        self._steps: deque[_QueuedStep] = deque()
        self._last_retired = 0.0

    @property
    def idle(self) -> bool:
        return not (self.running or self._steps or self.cache.tiers.transfers.busy)

    def step(self) -> bool:
        """Queue a step or wait for one. False if there is nothing to do until something happens."""
        admission, steps = self.admission, self._steps
        if self.cache.tiers.transfers.poll():
            admission.due = True
        if self.slots.growing or (admission.due and len(self.running) == self.slots.count):
            admission.due |= self.slots.grow(len(self.running) + len(admission.wanted()))
        if admission.due:
            self._yield_prewarm()
            blocked = admission.admit(self.slots.count)
            if blocked and (greedy := victim(self.running, blocked)):
                self.suspend(greedy)
        queued = self._queue_step()
        if steps and (not queued or len(steps) >= self._scheduler.steps_ahead):
            self._retire()
            queued = True
        while steps and steps[0].sampled.fence.passed():
            self._retire()
        return queued or admission.due

    def end(self, seq: Sequence, reason: FinishReason, error: str | None = None) -> None:
        """Finish a running sequence, and leave in the cache what a later prompt can use."""
        if seq.phase == "restoring":
            self._await_restore(seq)
        elif (
            reason == "stop"
            and seq.tokens[seq.num_tokens - 1] in sorted(seq.output.stops)[:MAX_STOPS]
        ):
            self._publish(seq, seq.num_tokens - 1, exact=True)  # it halted there
        elif reason == "length" or not seq.output_tokens:
            self._publish(
                seq,
                min(seq.num_scheduled, seq.num_tokens),
                exact=seq.num_scheduled <= seq.num_tokens,
            )
        else:  # the host stopped it, and queued steps may have carried its state past that
            self._publish(seq, min(seq.num_scheduled, seq.num_tokens - 1), exact=False)
        if seq.lease and seq.output_tokens and seq.phase == "decode":
            self.cache.vouch(seq.lease)
        self._leave(seq, reason, error)

    def _leave(self, seq: Sequence, reason: FinishReason, error: str | None) -> None:
        self.admission.leave(seq)
        self.admission.short_of_memory = False
        self.speculator.forget(seq)
        seq.finish(reason, error)

    def suspend(self, seq: Sequence) -> None:
        """Send a running sequence back to the queue. It resumes from the cache, like a new turn."""
        self.drain()
        if seq.phase == "done":
            return
        if seq.phase == "restoring":
            self._await_restore(seq)
        else:
            self._publish(seq, seq.num_scheduled, exact=True)
        self.admission.leave(seq)
        self.admission.requeue(seq)
        self.speculator.forget(seq)

    def preempt(self) -> None:
        """Suspend a sequence, so that its memory can be evicted."""
        seq = victim(self.running)
        assert seq
        self.suspend(seq)
        if seq.phase == "queued":
            self.admission.ran_short(seq)

    def drain(self) -> None:
        while self._steps:
            self._retire()

    def _begin(self, seq: Sequence) -> None:
        assert seq.lease
        self.executor.tables.open(
            seq.lease.slot,
            seq.num_scheduled,
            seq.sampling,
            stops=sorted(seq.output.stops)[:MAX_STOPS],
            prompt=cast(list[int], seq.prompt),
            reply=cast(list[int], seq.tokens[seq.prompt_tokens : seq.num_tokens]),
        )

    def _yield_prewarm(self) -> None:
        prewarm = next((seq for seq in self.running if seq.prewarm), None)
        if prewarm and self.admission.wanted():
            self.suspend(prewarm)

    def _await_restore(self, seq: Sequence) -> None:
        while seq.lease and seq.lease.ready is None:
            self.cache.evictor.settle()

    def _publish(self, seq: Sequence, length: int, *, exact: bool) -> None:
        """`exact`: the slot's state has seen just `length` tokens, once queued steps have run."""
        assert seq.lease
        if seq.request.reuse_prefix and (exact or not self.cache.recurrent):
            self.cache.publish(seq.lease, seq.tokens[:length], snapshot=exact)

    def _queue_step(self) -> bool:
        prefilling = [seq for seq in self.running if seq.phase == "prefill"]
        decoders = [
            seq for seq in self.running if seq.phase == "decode" and seq.num_scheduled < seq.limit
        ]
        if self.slots.growing:
            decoders = [seq for seq in decoders if not _awaits_group(seq, "queued")]
        if prefilling:
            if sum(step.chunk > 0 for step in self._steps) >= CHUNKS_AHEAD:
                return False
            decoders = [seq for seq in decoders if not _awaits_group(seq, "prefill")]
        elif not decoders:
            return False
        shares_device = sum(tenant.busy for tenant in self._budget.tenants) > 1
        brief = shares_device or any(seq.prewarm for seq in prefilling)
        if chunk := self._scheduler.plan(prefilling, decoding=bool(decoders), brief=brief):
            self._prefill(*chunk)
        else:
            self.speculator.beside_prefill(bool(prefilling))
            self._decode(decoders)
        return True

    def _prefill(self, seq: Sequence, count: int) -> None:
        assert seq.lease
        if count:
            if not self._grow(seq, seq.num_scheduled + count):
                return
            samples = seq.num_scheduled + count == seq.prefill.end and not seq.prewarm
            row = Row(
                seq.lease.slot,
                seq.tokens[seq.num_scheduled : seq.num_scheduled + count].tolist(),
                samples,
            )
            if samples:
                seq.phase, seq.memory_wait.since = "decode", None
            self._queue([seq], [row], count, samples)
            self.admission.due |= bool(self.admission.waiting)
        if seq.phase == "done":
            return
        if seq.prewarm and seq.num_scheduled == seq.prefill.end:
            self.end(seq, "length")
        elif seq.prefill.marks[:1] == [seq.num_scheduled]:
            del seq.prefill.marks[0]
            self._publish(seq, seq.num_scheduled, exact=True)
        elif seq.num_scheduled <= seq.prefill.overlap:  # trades the new pages for the tree's
            self.cache.publish(seq.lease, seq.tokens[: seq.num_scheduled], snapshot=False)
        elif seq.num_scheduled == seq.prefill.end:
            self._publish(seq, seq.num_scheduled, exact=False)

    def _decode(self, seqs: abc.Sequence[Sequence]) -> None:
        plan = self.speculator.plan(seqs)
        if plan and self._steps:
            self.drain()
            if not (seqs := [seq for seq in seqs if seq.phase == "decode"]):
                return
            plan = self.speculator.plan(seqs)
        if plan and (round := self.speculator.draft(seqs, plan)) and self._verify(round):
            return
        rows = []
        for seq in seqs:
            lease = seq.lease
            assert lease
            if seq.num_scheduled >= lease.room and not self._grow(seq, seq.num_scheduled + 1):
                return
            rows.append(
                Row(lease.slot, (seq.tokens[seq.num_scheduled],)) if seq.forced else Row(lease.slot)
            )
        self._queue(seqs, rows, 0, True)

    def _verify(self, round: DraftRound) -> bool:
        """False if there are no pages for the drafts."""
        executor, seqs, rows = self.executor, round.seqs, []
        for seq, draft in zip(seqs, round.drafts, strict=True):
            assert seq.lease
            if not self.cache.paging.try_extend(seq.lease, seq.num_scheduled + 1 + len(draft)):
                return False
            rows.append(
                Row(
                    seq.lease.slot,
                    (seq.tokens[seq.num_scheduled] if seq.forced else PREVIOUS, *draft),
                )
            )
        executor.run(rows, round.shape)
        sampled, logprobs, faults = self._sample(seqs, round.drafts)
        tokens, now, each = sampled.result(), time.monotonic(), round.shape.tokens
        kept = [
            [t for t in tokens[at : at + each] if t != NOTHING]
            for at in range(0, len(tokens), each)
        ]
        self._scheduler.decoded(now - round.began)
        self._last_retired = now
        self.speculator.verified(round, list(map(len, kept)), now)
        for row, seq in enumerate(seqs):
            seq.num_scheduled = seq.num_computed = seq.num_scheduled + len(kept[row])
            if seq in faults:
                self._fail(seq, faults[seq])
            for place, token in enumerate(kept[row] or [NOTHING]):
                self._take(seq, token, now, logprobs.get((row, place)))
        return True

    def _grow(self, seq: Sequence, end: int) -> bool:
        """False if memory ran out, in which case the running sequences have changed."""
        assert seq.lease
        try:
            self.cache.paging.extend(seq.lease, end)
        except OutOfMemoryError:
            if self._steps:
                self.drain()  # some of these may be the last of their replies
            else:
                self.preempt()
            return False
        return True

    def _queue(
        self, seqs: abc.Sequence[Sequence], rows: abc.Sequence[Row], chunk: int, samples: bool
    ) -> None:
        queued_at = time.monotonic()
        self.executor.forward(rows)
        for seq in seqs:
            seq.num_scheduled += chunk or 1
        sampled, logprobs, faults = self._sample(seqs if samples else (), [()] * len(seqs))
        self._steps.append(_QueuedStep(seqs, chunk, samples, sampled, logprobs, queued_at))
        for seq, fault in faults.items():
            self._fail(seq, fault)

    def _sample(
        self, seqs: abc.Sequence[Sequence], drafts: abc.Sequence[abc.Sequence[int]]
    ) -> tuple[SampledTokens, dict[tuple[int, int], Logprobs], dict[Sequence, Exception]]:
        """Queue the sampling after a forward pass. It also gives the constraints that failed."""
        executor, logprobs, masks, faults = self.executor, {}, {}, {}
        for row, seq in enumerate(seqs):
            for place in range(len(drafts[row]) + 1) if seq.request.logprobs is not None else ():
                logprobs[row, place] = logprobs_of(
                    executor.logits()[row, place], seq.request.logprobs or 0
                )
        for row, seq in enumerate(seqs):
            if constraint := seq.request.constraint:
                self.drain()  # the mask depends on the last token; the forward pass runs meanwhile
                words = executor.tables.masks.shape[1]
                try:
                    if seq.phase != "done":
                        masks[row] = masks_of(constraint, drafts[row], words)
                except Exception as error:
                    faults[seq] = error
        return executor.sample({r: m for r, m in masks.items() if m is not None}), logprobs, faults

    def _retire(self) -> None:
        step = self._steps.popleft()
        tokens, now = step.sampled.result(), time.monotonic()
        seconds, self._last_retired = now - max(step.queued_at, self._last_retired), now
        if step.chunk:
            self._scheduler.prefilled(step.chunk, step.seqs[0].num_computed, seconds)
        else:
            self._scheduler.decoded(seconds)
            self.speculator.decoded(step.seqs, seconds)
        for row, (seq, token) in enumerate(zip(step.seqs, tokens, strict=True)):
            if seq.phase != "done":
                seq.num_computed += step.chunk or 1
            if step.samples:
                self._take(seq, token, now, step.logprobs.get((row, 0)))

    def _take(self, seq: Sequence, token: int, now: float, logprobs: Logprobs | None) -> None:
        if seq.phase == "done":
            return
        if token == NOT_FINITE:
            return self._poisoned(seq)
        if not 0 <= token < seq.model.vocabulary:
            raise MagError(f"{seq.model.id} sampled no token")
        if reason := seq.append(token, now, *(logprobs.of(token) if logprobs else (None, ()))):
            self.end(seq, reason)
        elif seq.request.constraint:
            try:
                seq.request.constraint.accept(token)
            except Exception as error:
                self._fail(seq, error)

    def _poisoned(self, seq: Sequence) -> None:
        """Fail a sequence whose logits are not finite. Its KV and state are likely the same."""
        assert seq.lease
        problem = f"the logits of {seq.model.id} were not finite after {seq.num_tokens} tokens"
        fix = "check the model's files, and the kernels with `mag doctor`"
        log.error("%s: %s", problem, fix)
        self.cache.withdraw(seq.lease)
        self._leave(seq, "error", f"{problem}: {fix}")

    def _fail(self, seq: Sequence, error: Exception) -> None:
        log.warning("a constraint failed: %s", type(error).__name__)
        if seq.phase != "done":
            self.end(seq, "error", f"the output constraint failed: {error}")


def _awaits_group(seq: Sequence, phase: Phase) -> bool:
    """Sequences that were submitted together begin to decode together."""
    return any(other.phase == phase for other in seq.group)


def _doubling_depth(executor: Executor) -> float:
    """The depth at which attention takes as much arithmetic as all the rest of a chunk."""
    shape = Shape(1, executor.shapes.token_buckets[-1])
    shallow, deep = (step_cost(executor.graph, shape, depth, executor.kv).flops for depth in (0, 1))
    return shallow / (deep - shallow) if deep > shallow else math.inf
