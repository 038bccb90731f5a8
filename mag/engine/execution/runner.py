"""Runs one loaded model's sequences, keeping the device a few steps ahead of the host.

A decode step feeds each sequence the token that the step before sampled, which the host has yet to
see. A sequence that samples a stop token halts on the device, so the steps queued after that leave
it alone. A step that verifies runs by itself, since its drafts follow from the token before it.
Nothing here is linear in the length of a context.
"""

from __future__ import annotations

import logging
import math
import time
from collections import abc, deque
from dataclasses import dataclass, replace
from typing import cast

from mag.engine.cache.budget import MemoryBudget
from mag.engine.cache.prefix_cache import PrefixCache
from mag.engine.cache.units import pages_for
from mag.engine.execution.batch import Chunks, Part, by_row, rows_of, within
from mag.engine.execution.image_steps import ImageSteps
from mag.engine.execution.micro_batches import MicroBatches
from mag.engine.execution.mixed_steps import MixedSteps
from mag.engine.execution.sampling import Logprobs, logprobs_for, masks_for
from mag.engine.execution.scoring import ChunkScores, ScoringSteps
from mag.engine.execution.slots import Slots
from mag.engine.execution.vision import VisionRunner
from mag.engine.request import FinishReason, Scored
from mag.engine.scheduling.admission import Admission
from mag.engine.scheduling.fair_share import victim
from mag.engine.scheduling.scheduler import Scheduler
from mag.engine.scheduling.sequence import Phase, Sequence
from mag.engine.speculative.drafter import Drafter
from mag.engine.speculative.policy import DraftPlan
from mag.engine.speculative.speculator import DraftRound, Speculator
from mag.errors import MagError, OutOfMemoryError
from mag.kernels.ir.control import MAX_STOPS, NOT_FINITE, NOTHING
from mag.kernels.ir.graph import Shape
from mag.kernels.ir.mixed import MixedShape, StepShape
from mag.kernels.planning.cost import step_cost
from mag.kernels.runtime.executor import Executor
from mag.kernels.runtime.step import SampledTokens

log = logging.getLogger(__name__)

CHUNKS_AHEAD = 2


@dataclass(frozen=True)
class _QueuedStep:
    parts: abc.Mapping[int, Part]  # by row
    chunks: int  # the first so many parts are prefill chunks
    shape: StepShape
    round: DraftRound | None
    sampled: SampledTokens
    logprobs: dict[int, Logprobs]  # by sample
    faults: dict[int, Exception]  # of constraints, by row, in a step that verifies
    scores: ChunkScores | None  # of its one chunk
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
        self._mixed = MixedSteps(executor, budget)
        self._batches = MicroBatches(executor.runtime.overlapping, even=executor.split.even)
        if executor.split.even and self._batches.stages == 1:
            log.warning("this model's stages take turns, since a step goes back to an earlier one")
        self._scoring = ScoringSteps(executor, budget)
        self._image_steps = ImageSteps(executor, budget)
        self.vision = VisionRunner(executor.backend, budget)
        self._steps: deque[_QueuedStep] = deque()
        self._last_retired = 0.0

    @property
    def idle(self) -> bool:
        return not (self.running or self._steps or self.cache.tiers.transfers.busy)

    def step(self) -> bool:
        """Queue a step or wait for one. False if there is nothing to do until something happens."""
        admission, steps, stages = self.admission, self._steps, self._batches.stages
        if self.cache.tiers.transfers.poll():
            admission.due = True
        if self.slots.growing or (admission.due and len(self.running) == self.slots.count):
            admission.due |= self.slots.grow(len(self.running) + len(admission.wanted()))
        if admission.due:
            self._yield_prewarm()
            admission.short_of_memory |= self.vision.short_of_memory  # or newcomers would take it
            blocked = admission.admit(self.slots.count)
            if blocked and (greedy := victim(self.running, blocked)):
                self.suspend(greedy)
        encoding = self._encode()
        queued = self._queue_step(encoding)
        if steps and (not queued or len(steps) >= max(self._scheduler.steps_ahead, stages + 1)):
            self._retire()
            queued = True
        while steps and steps[0].sampled.fence.passed():
            self._retire()
        return queued or admission.due or bool(encoding)

    def end(self, seq: Sequence, reason: FinishReason, error: MagError | str | None = None) -> None:
        """Finish a running sequence, and leave in the cache what a later prompt can use."""
        if seq.phase == "restoring":
            self._await_restore(seq)
        elif (
            reason == "stop"
            and seq.tokens[seq.num_tokens - 1] in sorted(seq.output.stops)[:MAX_STOPS]
        ):
            self._publish(seq, seq.num_tokens - 1, exact=True)  # it halted there
        elif (reason == "length" and not seq.output.cut) or not seq.output_tokens:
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

    def _leave(self, seq: Sequence, reason: FinishReason, error: MagError | str | None) -> None:
        self._settle(seq)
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

    def prepare(self) -> bool:
        """In idle time, work at a step that is likely to be wanted. False if there is none."""
        if self.executor.backend.slow_builds:
            return self._mixed.prepare() or self.speculator.prepare()
        # Beside a quick model's decoding, a learned drafter would wait long for its steps.
        return bool(self.executor.graph.drafts) and self.speculator.prepare()

    def drain(self) -> None:
        while self._steps:
            self._retire()

    def _begin(self, seq: Sequence) -> None:
        assert seq.lease
        adapter = seq.model.named(seq.request.model).adapter
        self.executor.tables.open(
            seq.lease.slot,
            seq.num_scheduled,
            seq.sampling,
            stops=sorted(seq.output.stops)[:MAX_STOPS],
            prompt=cast(list[int], seq.prompt),
            reply=cast(list[int], seq.tokens[seq.prompt_tokens : seq.num_tokens]),
            adapter=adapter.number if adapter else 0,
        )
        if seq.images:
            self.executor.tables.set_shift(seq.lease.slot, seq.images.shift(seq.num_scheduled))

    def _yield_prewarm(self) -> None:
        prewarm = next((seq for seq in self.running if seq.prewarm), None)
        if prewarm and self.admission.wanted():
            self.suspend(prewarm)

    def _await_restore(self, seq: Sequence) -> None:
        while seq.lease and seq.lease.ready is None:
            self.cache.evictor.settle()

    def _settle(self, seq: Sequence) -> None:
        """Before its pages or its state are shared, copied or given up."""
        if seq.lease:
            self.executor.runtime.settle(seq.lease.slot)

    def _publish(self, seq: Sequence, length: int, *, exact: bool) -> None:
        """`exact`: the slot's state has seen just `length` tokens, once queued steps have run."""
        assert seq.lease
        self._settle(seq)
        if seq.request.reuse_prefix and (exact or not self.cache.recurrent):
            self.cache.publish(seq.lease, seq.keys[:length], snapshot=exact)

    def _encode(self) -> list[Sequence]:
        """Give the vision encoder its turn. It gives the sequences that still wait for it."""
        if not (waiting := self.vision.waiting(self.running)):
            return waiting
        others = [seq for seq in self.running if seq not in waiting]
        alone = all(_awaits_group(seq, "prefill") and seq.phase == "decode" for seq in others)
        if self.vision.due(alone=alone):
            self.drain()  # or its time would count as theirs
            may_wait = len(self.running) > 1 or not self.admission.alone
            if failure := self.vision.work(waiting, alone=alone, may_wait=may_wait):
                self.end(failure[0], "error", failure[1])
            elif alone and self.vision.short_of_memory:  # none of these would end by itself
                self.preempt()
        return self.vision.waiting(self.running)

    def _queue_step(self, encoding: abc.Collection[Sequence]) -> bool:
        prefilling = [seq for seq in self.running if seq.phase == "prefill" and seq not in encoding]
        decoders = [
            seq for seq in self.running if seq.phase == "decode" and seq.num_scheduled < seq.limit
        ]
        if self.slots.growing:
            decoders = [seq for seq in decoders if not _awaits_group(seq, "queued")]
        ahead = max(CHUNKS_AHEAD, self._batches.stages)
        if prefilling and sum(step.chunks > 0 for step in self._steps) >= ahead:
            if not decoders:  # the host has time, and nobody waits for it
                self._mixed.foresee()
            return False
        if prefilling or encoding:
            decoders = [seq for seq in decoders if not _awaits_group(seq, "prefill")]
        if not (prefilling or decoders):
            return False
        shares_device = sum(tenant.busy for tenant in self._budget.tenants) > 1
        brief = shares_device or any(seq.prewarm for seq in prefilling)
        chunks = self._scheduler.plan(prefilling, decoding=len(decoders), brief=brief)
        self.speculator.beside_prefill(bool(prefilling))
        filled = [chunk for chunk in chunks if chunk[1]]
        if self._queue(filled, self._batches.next(decoders, beside_chunks=bool(filled))):
            for seq, _ in chunks:
                self._after_chunk(seq)
            if self._steps and self._steps[-1].round:
                self.drain()
        return True

    def _after_chunk(self, seq: Sequence) -> None:
        if seq.phase == "done":
            return
        assert seq.lease
        if seq.prewarm and seq.num_scheduled == seq.prefill.end:
            self.end(seq, "length")
        elif seq.prefill.marks[:1] == [seq.num_scheduled]:
            del seq.prefill.marks[0]
            self._publish(seq, seq.num_scheduled, exact=True)
        elif seq.num_scheduled <= seq.prefill.overlap:  # trades the new pages for the tree's
            self._settle(seq)
            self.cache.publish(seq.lease, seq.keys[: seq.num_scheduled], snapshot=False)
        elif seq.num_scheduled == seq.prefill.end:
            self._publish(seq, seq.num_scheduled, exact=False)

    def _queue(self, chunks: Chunks, decoders: abc.Sequence[Sequence]) -> bool:
        """False if memory ran out, in which case the running sequences have changed."""
        if chunks and chunks[0][0].scoring:
            return self._queue_scored(*chunks[0])
        chunks, of_image = self._image_steps.parted(chunks)
        if of_image and (queued := self._queue_image(*of_image)) is not None:
            return queued
        mixed = None
        if chunks and len(chunks) + len(decoders) > 1:
            mixed = self.executor.shapes.mixing(len(decoders), sum(n for _, n in chunks))
            if not (mixed and self._mixed.ready(mixed)):
                mixed, chunks, decoders = None, chunks[:1], ()
                self._scheduler.ran_alone()
        if not all(self._grow(seq, seq.num_scheduled + count) for seq, count in chunks):
            return False
        shared, round = self._draft(decoders, chunks, mixed)
        if not (round or all(self._grow(seq, seq.num_scheduled + 1) for seq in shared)):
            return False
        if round and mixed:
            mixed = replace(mixed, decode=round.shape)
            chunks = within(chunks, mixed.tokens - len(shared) * round.shape.tokens)
        drafts = round.drafts if round else [()] * len(shared)
        decoding = list(map(Part.decoding, shared, shared.values(), drafts))
        if chunks or decoding:
            parts = by_row([Part.chunk(*chunk) for chunk in chunks], decoding, bool(mixed))
            tokens = chunks[0][1] if chunks else 1
            shape = mixed or (
                round.shape if round else self.executor.shapes.holding(len(parts), tokens)
            )
            self._run(parts, len(chunks), shape, round)
        return True

    def _queue_scored(self, seq: Sequence, count: int) -> bool:
        """`_queue` for a chunk that is scored. No other sequence can share its step."""
        to_come = self.cache.bytes_for(pages_for(seq.prefill.end - seq.num_scheduled))
        shape = self._scoring.shape_for(count, to_come)
        count = min(count, shape.tokens)
        self._scheduler.ran_alone()
        if not self._grow(seq, seq.num_scheduled + count):
            return False
        self._run({0: Part.chunk(seq, count)}, 1, shape, None)
        return True

    def _queue_image(self, seq: Sequence, count: int) -> bool | None:
        """`_queue` for a chunk of an image, or None while its step is being compiled."""
        assert seq.lease and seq.images
        try:
            if not (shape := self._image_steps.shape_for(seq, count)):
                return None
        except MagError as error:
            self.end(seq, "error", error)
            return False
        self._scheduler.ran_alone()
        if not self._grow(seq, seq.num_scheduled + count):
            return False
        self._run({0: Part.chunk(seq, count, self.vision.given(seq, count))}, 1, shape, None)
        self.executor.tables.set_shift(seq.lease.slot, seq.images.shift(seq.num_scheduled))
        return True

    def _draft(
        self, seqs: abc.Sequence[Sequence], chunks: Chunks, mixed: MixedShape | None
    ) -> tuple[dict[Sequence, int], DraftRound | None]:
        """Those that still decode, as `PrefixOrder` gives them, and their drafts, with pages."""

        def planned(own: list[Sequence]) -> DraftPlan[Drafter] | None:
            plan = self.speculator.plan(own) if own and not self._batches.grouped else None
            if plan and mixed:
                verify = self.speculator.shape_for(plan)
                cut = len(own) * (verify.tokens - 1)  # from the longest chunk, at most
                fits = max(cut, verify.rows) < max(count for _, count in chunks)
                return plan if fits and self._mixed.ready(replace(mixed, decode=verify)) else None
            return plan

        shared = self._batches.order.of(seqs)
        plan = planned(list(shared))
        if plan and self._steps:
            self.drain()
            shared = self._batches.order.of([seq for seq in seqs if seq.phase == "decode"])
            plan = planned(list(shared))
        if not (plan and (round := self.speculator.draft(list(shared), plan))):
            return shared, None
        if mixed:
            round = replace(round, shape=self.speculator.shape_for(plan))
        for seq, draft in zip(round.seqs, round.drafts, strict=True):
            assert seq.lease
            if not self.cache.paging.try_extend(seq.lease, seq.num_scheduled + 1 + len(draft)):
                return shared, None
        return shared, round

    def _grow(self, seq: Sequence, end: int) -> bool:
        """False if memory ran out, in which case the running sequences have changed."""
        assert seq.lease
        if end <= seq.lease.room:
            return True
        try:
            self.cache.paging.extend(seq.lease, end)
        except OutOfMemoryError:
            if self._steps:
                self.drain()  # some of these may be the last of their replies
            else:
                self.preempt()
            return False
        return True

    def _run(
        self, parts: dict[int, Part], chunks: int, shape: StepShape, round: DraftRound | None
    ) -> None:
        executor, queued_at = self.executor, time.monotonic()
        executor.run(rows_of(parts, shape), shape)
        scores = None
        for row, (seq, own, _) in parts.items():
            if seq.scoring:
                scores = ChunkScores.of(executor, seq, len(own.tokens))
                seq.prefill.unscored = seq.prefill.unscored[len(own.tokens) :]
            if row < chunks or not round:  # else it depends on the drafts that are accepted
                seq.num_scheduled += len(own.tokens)
            if row < chunks and own.sample:
                seq.phase, seq.memory_wait.since = "decode", None
        self.admission.due |= bool(chunks and self.admission.waiting)
        sampling = {row: part for row, part in parts.items() if part.row.sample}
        logprobs = logprobs_for(executor, sampling, shape)
        masked = {part.seq for part in sampling.values() if part.seq.request.constraint}
        while masked and any(p.seq in masked for step in self._steps for p in step.parts.values()):
            self._retire()  # a mask depends on the last token; the forward pass runs meanwhile
        masks, faults = masks_for(executor, sampling)
        sampled, late = executor.sample(masks), faults if round else {}
        self._steps.append(
            _QueuedStep(parts, chunks, shape, round, sampled, logprobs, late, scores, queued_at)
        )
        for row in () if round else faults:
            self._fail(parts[row].seq, faults[row])

    def _retire(self) -> None:
        step = self._steps.popleft()
        tokens, now = step.sampled.result(), time.monotonic()
        began = step.round.began if step.round else max(step.queued_at, self._last_retired)
        self._last_retired, first = now, step.shape.first_sample
        kept = {
            row: [token for token in tokens[first(row) : first(row + 1)] if token != NOTHING]
            for row in step.parts
        }
        self._timed(step, [len(own) for own in kept.values()], now - began, now)
        for row, (seq, own, _) in step.parts.items():
            if step.round and row >= step.chunks:
                seq.num_scheduled = seq.num_computed = seq.num_scheduled + len(kept[row])
            elif seq.phase != "done":
                seq.num_computed += len(own.tokens)
            if step.scores and seq.phase != "done":
                self._take_scores(seq, step.scores)
            if row in step.faults:
                self._fail(seq, step.faults[row])
            for sample, token in enumerate(kept[row] or [NOTHING] * own.sample, first(row)):
                self._take(seq, token, now, step.logprobs.get(sample))

    def _timed(self, step: _QueuedStep, counts: list[int], seconds: float, now: float) -> None:
        """Tell the scheduler and the speculator. `counts` are each part's samples."""
        parts = list(step.parts.values())
        if step.chunks:
            chunks = [(len(row.tokens), seq.num_computed) for seq, row, _ in parts[: step.chunks]]
            depth = sum(n * depth for n, depth in chunks) // sum(n for n, _ in chunks)
            self._scheduler.prefilled(sum(len(part.row.tokens) for part in parts), depth, seconds)
        else:
            self._scheduler.decoded(seconds)
        if step.round:
            self.speculator.verified(
                step.round, counts[step.chunks :], None if step.chunks else now
            )
        elif not step.chunks:
            self.speculator.decoded([part.seq for part in parts], seconds)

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

    def _take_scores(self, seq: Sequence, scores: ChunkScores) -> None:
        if tokens := scores.tokens():
            seq.output.events.append(Scored(tokens))
        else:
            self._poisoned(seq)

    def _poisoned(self, seq: Sequence) -> None:
        """Fail a sequence whose logits are not finite. Its KV and state are likely the same."""
        assert seq.lease
        problem = f"the logits of {seq.model.id} were not finite after {seq.num_tokens} tokens"
        fix = "check the model's files, and the kernels with `mag doctor`"
        log.error("%s: %s", problem, fix)
        self.cache.withdraw(seq.lease)
        self._leave(seq, "error", f"{problem}: {fix}")

    def _fail(self, seq: Sequence, error: Exception) -> None:
        log.warning("an output constraint failed")  # its message may quote the reply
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
