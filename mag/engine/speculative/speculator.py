"""Asks the drafters, decides whether drafting pays, and learns from each verified step."""

from __future__ import annotations

import functools
import itertools
import math
import operator
import time
from collections import abc, defaultdict
from dataclasses import dataclass

from mag.engine.scheduling.sequence import Sequence
from mag.engine.speculative.drafter import LONGEST_DRAFT, Drafter
from mag.engine.speculative.estimates import Allowance, Chances, Costs, blend
from mag.engine.speculative.policy import LEAST_GAIN, DraftPlan, Offer, best_plan
from mag.engine.speculative.shapes import DraftStep, DraftSteps
from mag.kernels.ir.graph import Shape
from mag.kernels.ir.ops import Experts
from mag.kernels.planning.cost import step_cost
from mag.kernels.runtime.executor import Executor

_SESSION_MEMORY, _MODEL_MEMORY = 48, 512  # tokens after which evidence counts half
_PAID_LENGTHS = (1, 2, 3, 5, 7, LONGEST_DRAFT)  # that are weighed for a drafter that takes time
_HORIZON = 128  # tokens that a reply is expected to go on for, at the least
_VERIFY_GUESS, _PASS_GUESS, _PREFILL_GUESS = 0.04, 0.1, 0.005  # plain steps, until measured
_PLANNING_SHARE = 0.03  # of the host's time, while no drafts come of it
MOST_REST = 8  # plain steps between two plans


@dataclass(frozen=True)
class DraftRound:
    """Drafts for each decoding sequence, about to be verified."""

    seqs: abc.Sequence[Sequence]
    drafts: abc.Sequence[list[int]]
    sources: abc.Sequence[tuple[Drafter, abc.Sequence[int]] | None]  # with the tokens' grades
    shape: Shape
    began: float
    drafted: float  # when the drafts were there


class Speculator:
    """One model's speculative decoding: it plans, gets drafts, and measures what they gain."""

    def __init__(self, executor: Executor, drafters: abc.Sequence[Drafter]) -> None:
        self.drafters = drafters
        self._executor, self._shapes = executor, DraftSteps(executor)
        self._costs, self._model_chances = Costs(), Chances(_MODEL_MEMORY)
        self._allowance = Allowance()
        self._chances: dict[Sequence, Chances] = {}
        self._missed: dict[Sequence, float] = defaultdict(float)  # plain steps lost to a backlog
        self._pace: dict[int, float] = {}  # a plain step's seconds for each byte, by its size
        self._planning = 0.0  # a plan's seconds
        self._rest, self._rested = 0, 0  # plain steps between two plans, and so far
        shallow, deep = (step_cost(executor.graph, Shape(1, 1), n, executor.kv) for n in (0, 1))
        self._step_bytes, self._token_bytes = shallow.bytes, deep.bytes - shallow.bytes
        routed = [op for op in executor.graph.ops if isinstance(op, Experts)]
        one, most = (
            sum(op.cost(shape, 0, executor.kv).bytes for op in routed)
            for shape in (Shape(1, 1), Shape(1, LONGEST_DRAFT + 1))
        )
        self._draft_bytes = (most - one) / LONGEST_DRAFT  # of the further experts that one reads

    def beside_prefill(self, prefilling: bool) -> None:
        """A new step takes some 0.1 s to lower, which must not add to the wait for a chunk."""
        self._shapes.may_build = not prefilling

    def prepare(self) -> bool:
        """In idle time, make the steps for one session and for the batches seen. False if done."""
        return bool(self.drafters) and self._shapes.prepare(
            1 << n for n in sorted({0, *self._pace})
        )

    def plan(self, seqs: abc.Sequence[Sequence]) -> DraftPlan[Drafter] | None:
        """By the tokens that the host has seen. `None` where plain steps are as good."""
        if not (self.drafters and self._pace) or all(seq.forced for seq in seqs):
            return None
        if self._rested < self._rest:
            self._rested += 1
            return None
        began, longest = time.monotonic(), self._shapes.longest(len(seqs))
        offers = [self._offers(seq, longest) for seq in seqs]
        plan = best = self._best(seqs, offers, built_only=False)
        if best and not self._built(best):
            plan = self._best(seqs, offers, built_only=True)
        self._planning = blend(self._planning, time.monotonic() - began)
        if best and plan is not best and self._build_for(seqs, best, plan.gain if plan else 1):
            plan = best
        self._rest = self._rested = 0
        if not plan:
            self._rest = min(int(self._in_steps(seqs, self._planning) / _PLANNING_SHARE), MOST_REST)
        return plan

    def shape_for(self, plan: DraftPlan[Drafter]) -> Shape:
        """The verify step that holds the plan's drafts."""
        return self._shapes.verifying(len(plan.drafts), _most(plan)).shape

    def draft(self, seqs: abc.Sequence[Sequence], plan: DraftPlan[Drafter]) -> DraftRound | None:
        """No step may be queued. `None` if nothing came of it, as while a drafter catches up."""
        rows: dict[Drafter, dict[int, int]] = defaultdict(dict)  # the count for each row
        for row, draft in enumerate(plan.drafts):
            if draft and self._caught_up(draft[0], seqs[row], seqs):
                rows[draft[0]][row] = draft[1]
        drafts: list[list[int]] = [[] for _ in seqs]
        sources: list[tuple[Drafter, abc.Sequence[int]] | None] = [None] * len(seqs)
        began, vocabulary = time.monotonic(), range(self._executor.graph.vocabulary)
        for drafter, counts in rows.items():
            own, start = [seqs[row] for row in counts], time.monotonic()
            grades = [drafter.grades(seq) for seq in own]
            made = drafter.draft(own, list(counts.values()))
            for row, tokens, graded in zip(counts, made, grades, strict=True):
                # A drafter whose logits are not finite gives no tokens from there on.
                drafts[row] = list(itertools.takewhile(vocabulary.__contains__, tokens))
                sources[row] = drafter, graded
            if any(made) and (passes := drafter.passes(max(counts.values()))):
                cost = self._in_steps(seqs, time.monotonic() - start) / passes
                self._costs.record((drafter.name, self._size(seqs)), cost)
        if not any(drafts):
            return None
        fitting = (
            self._shapes.verifying(len(seqs), n) for n in (max(map(len, drafts)), _most(plan))
        )
        shape = next(filter(self._shapes.built, fitting)).shape
        return DraftRound(seqs, drafts, sources, shape, began, time.monotonic())

    def verified(self, round: DraftRound, counts: abc.Sequence[int], now: float | None) -> None:
        """`counts`: the tokens that each sequence sampled, which is one more than it accepted.

        `now` is None after a mixed step, whose time is mostly its chunks'.
        """
        seqs, lengths = round.seqs, [len(draft) for draft in round.drafts]
        steps = 1 + self._in_steps(seqs, round.drafted - round.began)
        if now:  # the device waits for this step's plan, where a plain step is queued ahead
            extra = self._in_steps(seqs, now - round.drafted + self._planning) - 1
            self._costs.record(self._step(seqs, max(lengths)), extra / (sum(lengths) + 1))
            steps += extra
        self._costs.age()
        if any(source[0].passes(1) for source in round.sources if source):
            self._allowance.add(sum(counts) / len(counts) - steps)
        for seq, source, length, count in zip(seqs, round.sources, lengths, counts, strict=True):
            self._count(seq, count, steps)
            if source and length:
                drafter, grades = source
                seq.draft_stats.add(drafter.name, length, count - 1)
                for place in () if drafter.hindsight else range(min(count, length)):
                    self._chances[seq].record((drafter.name, grades[place]), place < count - 1)

    def decoded(self, seqs: abc.Sequence[Sequence], seconds: float) -> None:
        """A plain step has ended."""
        size = self._size(seqs)
        self._pace[size] = blend(self._pace.get(size), seconds / self._bytes(seqs))
        self._costs.age()
        self._allowance.age()
        for seq in seqs:
            self._count(seq, 1, 1.0)

    def forget(self, seq: Sequence) -> None:
        self._chances.pop(seq, None)
        self._missed.pop(seq, None)
        for drafter in self.drafters:
            drafter.forget(seq)

    def _offers(self, seq: Sequence, longest: int) -> list[Offer[Drafter]]:
        if seq.forced:
            return []
        if seq not in self._chances:
            self._chances[seq] = Chances(_SESSION_MEMORY, self._model_chances)
        chances, room, offers = self._chances[seq], max(seq.limit - seq.num_scheduled - 1, 0), []
        for drafter in self.drafters:
            for grade, right in drafter.follow(seq):
                chances.record((drafter.name, grade), right)
            if drafter.passes(1) and self._allowance.steps <= 0:
                continue
            if grades := drafter.grades(seq)[: min(longest, room)]:
                known = {grade: chances.of((drafter.name, grade)) for grade in set(grades)}
                running = itertools.accumulate(map(known.__getitem__, grades), operator.mul)
                offers.append(Offer(drafter, list(running)))
        return offers

    def _best(
        self,
        seqs: abc.Sequence[Sequence],
        offers: abc.Sequence[abc.Sequence[Offer[Drafter]]],
        *,
        built_only: bool,
    ) -> DraftPlan[Drafter] | None:
        shapes, sessions = self._shapes, len(seqs)
        guess = max(
            _VERIFY_GUESS / math.sqrt(sessions), self._draft_bytes / self._bytes(seqs) / sessions
        )

        @functools.cache
        def each_token(longest: int) -> float:
            if built_only and not shapes.built(shapes.verifying(sessions, longest)):
                return math.inf
            return self._costs.of(self._step(seqs, longest), guess)

        def verifying(longest: int, total: int) -> float:
            return 1 + each_token(longest) * (total + 1)

        def usable(plan: DraftPlan[Drafter]) -> bool:
            return any(plan.drafts) and (not built_only or self._built(plan))

        free = [[offer for offer in own if not offer.drafter.passes(1)] for own in offers]
        plan = best_plan(free, 0, verifying)
        for drafter in self.drafters:
            own = [[offer for offer in each if offer.drafter is drafter] for each in offers]
            if not (drafter.passes(1) and any(own)):
                continue
            most = max(len(offer.chances) for each in own for offer in each)
            each_pass = self._costs.of((drafter.name, self._size(seqs)), _PASS_GUESS)
            plans = []
            for length in dict.fromkeys(min(n, most) for n in _PAID_LENGTHS):
                cut = [[Offer(drafter, o.chances[:length]) for o in each] for each in own]
                both = [a + b for a, b in zip(free, cut, strict=True)]
                plans.append(best_plan(both, each_pass * drafter.passes(length), verifying))
            paid = max(filter(usable, plans), key=lambda plan: plan.gain, default=plan)
            if self._repays(drafter, seqs, paid, max(plan.gain, LEAST_GAIN)):
                plan = paid
        return plan if plan.gain > LEAST_GAIN else None

    def _repays(
        self, drafter: Drafter, seqs: abc.Sequence[Sequence], plan: DraftPlan[Drafter], rival: float
    ) -> bool:
        """Whether a plan beats the gain `rival`, though its drafter may have to prefill.

        That prefill must be repaid within the reply. It also waits until doing without it has cost
        as much, since a reply may go on to copy, and then never need this drafter.
        """
        if plan.gain <= rival:
            return False
        each_token, debt, due = self._costs.of(drafter.name, _PREFILL_GUESS), 0.0, True
        for seq, draft in zip(seqs, plan.drafts, strict=True):
            if draft and draft[0] is drafter and (cost := drafter.backlog(seq) * each_token):
                debt += cost / min(seq.limit - seq.num_scheduled, max(_HORIZON, seq.output_tokens))
                self._missed[seq] += (1 - rival / plan.gain) * (1 + self._rested)
                due &= self._missed[seq] >= cost
        return due and plan.gain / (1 + debt * plan.gain) > rival

    def _build_for(
        self, seqs: abc.Sequence[Sequence], plan: DraftPlan[Drafter], gain_without: float
    ) -> bool:
        """Credit its missing steps with what they would have saved. True once all are built."""
        saving = (1 - gain_without / plan.gain) * (1 + self._rested) / self._in_steps(seqs, 1.0)
        hoped = any(draft[0].passes(1) for draft in plan.drafts if draft)
        for step in (step for step in self._steps(plan) if not self._shapes.built(step)):
            cost = self._in_steps(seqs, self._shapes.build_cost) * hoped
            if cost <= max(self._allowance.steps, 0) and self._shapes.want(step, saving):
                self._allowance.add(-cost)
        return self._built(plan)

    def _built(self, plan: DraftPlan[Drafter]) -> bool:
        return all(map(self._shapes.built, self._steps(plan)))

    def _steps(self, plan: DraftPlan[Drafter]) -> list[DraftStep]:
        """Those that it runs: the verifying one, and a learned drafter's."""
        counts: dict[Drafter, list[int]] = defaultdict(list)
        for drafter, count in filter(None, plan.drafts):
            counts[drafter].append(count)
        steps = [self._shapes.verifying(len(plan.drafts), _most(plan))]
        for drafter, own in counts.items():
            if draft := drafter.step(max(own)):
                steps.append(self._shapes.drafting(len(own), draft))
        return steps

    def _caught_up(self, drafter: Drafter, seq: Sequence, seqs: abc.Sequence[Sequence]) -> bool:
        if before := drafter.backlog(seq):
            start = time.monotonic()
            drafter.catch_up(seq)
            steps = self._in_steps(seqs, time.monotonic() - start)
            seq.draft_stats.steps += steps
            if (read := before - drafter.backlog(seq)) > 0:
                self._costs.record(drafter.name, steps / read)
            if read == before:
                self._missed.pop(seq, None)
        return not drafter.backlog(seq)

    def _count(self, seq: Sequence, tokens: int, steps: float) -> None:
        seq.draft_stats.tokens += tokens
        seq.draft_stats.steps += steps
        if seq in self._chances:
            self._chances[seq].age(tokens)

    def _size(self, seqs: abc.Sequence[Sequence]) -> int:
        return (len(seqs) - 1).bit_length()

    def _step(self, seqs: abc.Sequence[Sequence], longest: int) -> tuple[int, int]:
        return self._size(seqs), longest.bit_length()

    def _bytes(self, seqs: abc.Sequence[Sequence]) -> float:
        return self._step_bytes + self._token_bytes * sum(seq.num_tokens for seq in seqs)

    def _in_steps(self, seqs: abc.Sequence[Sequence], seconds: float) -> float:
        """As a number of plain steps of these sequences, at their depths."""
        size = min(self._pace, key=lambda size: abs(size - self._size(seqs)))
        return seconds / (self._pace[size] * self._bytes(seqs))


def _most(plan: DraftPlan[Drafter]) -> int:
    return max(draft[1] for draft in plan.drafts if draft)
