"""Asks the drafters, decides whether drafting pays, and learns from each verified step."""

from __future__ import annotations

import functools
import itertools
import math
import operator
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from mag.engine.drafting.drafter import LONGEST_DRAFT, Drafter
from mag.engine.drafting.estimates import Chances, Costs, blend
from mag.engine.drafting.policy import LEAST_GAIN, Offer, Plan, best_plan
from mag.engine.drafting.shapes import Shapes, Step
from mag.engine.job import Job
from mag.kernels.cost import step_cost
from mag.kernels.executor import Executor
from mag.kernels.graph import Shape
from mag.kernels.ops import Experts

_SESSION_MEMORY, _MODEL_MEMORY = 48, 512  # tokens after which evidence counts half
_PAID_LENGTHS = (1, 2, 3, 5, 7, LONGEST_DRAFT)  # that are weighed for a drafter that takes time
_HORIZON = 128  # tokens that a reply is expected to go on for, at the least
_VERIFY_GUESS, _PASS_GUESS, _READ_GUESS = 0.04, 0.1, 0.005  # plain steps, until measured
_PLANNING_SHARE = 0.03  # of the host's time, while no drafts come of it
MOST_REST = 8  # plain steps between two plans


@dataclass(frozen=True)
class Round:
    """Drafts for each decoding job, about to be verified."""

    jobs: Sequence[Job]
    drafts: Sequence[list[int]]
    sources: Sequence[tuple[Drafter, Sequence[int]] | None]  # with the tokens' grades
    shape: Shape
    began: float
    drafted: float  # when the drafts were there


class Speculator:
    def __init__(self, executor: Executor, drafters: Sequence[Drafter]) -> None:
        self.drafters = drafters
        self._executor, self._shapes = executor, Shapes(executor)
        self._costs, self._model_chances = Costs(), Chances(_MODEL_MEMORY)
        self._chances: dict[Job, Chances] = {}
        self._missed: dict[Job, float] = defaultdict(float)  # plain steps lost to a backlog
        self._pace: dict[int, float] = {}  # a plain step's seconds for each byte, by its size
        self._planning, self._rest = 0.0, 0  # a plan's seconds, and the steps until the next
        shallow, deep = (step_cost(executor.graph, Shape(1, 1), n, executor.kv) for n in (0, 1))
        self._step_bytes, self._token_bytes = shallow.bytes, deep.bytes - shallow.bytes
        routed = [op for op in executor.graph.ops if isinstance(op, Experts)]
        one, most = (
            sum(op.cost(shape, 0, executor.kv).bytes for op in routed)
            for shape in (Shape(1, 1), Shape(1, LONGEST_DRAFT + 1))
        )
        self._draft_bytes = (most - one) / LONGEST_DRAFT  # of the further experts that one reads

    def beside_prefill(self, reading: bool) -> None:
        """A new step takes some 0.1 s to lower, which must not add to the wait for a chunk."""
        self._shapes.may_build = not reading

    def prepare(self) -> bool:
        """In idle time, make the steps for one session and for the batches seen. False if done."""
        return bool(self.drafters) and self._shapes.prepare(
            1 << n for n in sorted({0, *self._pace})
        )

    def plan(self, jobs: Sequence[Job]) -> Plan[Drafter] | None:
        """By the tokens that the host has seen. `None` where plain steps are as good."""
        if not (self.drafters and self._pace) or all(job.forced for job in jobs):
            return None
        if self._rest:
            self._rest -= 1
            return None
        began, longest = time.monotonic(), self._shapes.longest(len(jobs))
        offers = [self._offers(job, longest) for job in jobs]
        plan = self._best(jobs, offers, built_only=False)
        self._planning = blend(self._planning, time.monotonic() - began)
        if not plan:
            self._rest = min(int(self._in_steps(jobs, self._planning) / _PLANNING_SHARE), MOST_REST)
        elif not all(map(self._shapes.built, steps := self._steps(plan))):
            stopgap = self._best(jobs, offers, built_only=True)
            saving = (1 - (stopgap.gain if stopgap else 1) / plan.gain) / self._in_steps(jobs, 1.0)
            built = [self._shapes.want(step, saving) for step in steps]
            return plan if all(built) else stopgap
        return plan

    def draft(self, jobs: Sequence[Job], plan: Plan[Drafter]) -> Round | None:
        """No step may be queued. `None` if nothing came of it, as while a drafter catches up."""
        rows: dict[Drafter, dict[int, int]] = defaultdict(dict)  # the count for each row
        for row, draft in enumerate(plan.drafts):
            if draft and self._caught_up(draft[0], jobs[row], jobs):
                rows[draft[0]][row] = draft[1]
        drafts: list[list[int]] = [[] for _ in jobs]
        sources: list[tuple[Drafter, Sequence[int]] | None] = [None] * len(jobs)
        began, vocabulary = time.monotonic(), range(self._executor.graph.vocabulary)
        for drafter, counts in rows.items():
            own, start = [jobs[row] for row in counts], time.monotonic()
            grades = [drafter.grades(job) for job in own]
            made = drafter.draft(own, list(counts.values()))
            for row, tokens, graded in zip(counts, made, grades, strict=True):
                # A drafter whose logits are not finite gives no tokens from there on.
                drafts[row] = list(itertools.takewhile(vocabulary.__contains__, tokens))
                sources[row] = drafter, graded
            if any(made) and (passes := drafter.passes(max(counts.values()))):
                cost = self._in_steps(jobs, time.monotonic() - start) / passes
                self._costs.record((drafter.name, self._size(jobs)), cost)
        if not any(drafts):
            return None
        fitting = (
            self._shapes.verifying(len(jobs), n) for n in (max(map(len, drafts)), _most(plan))
        )
        shape = next(filter(self._shapes.built, fitting)).shape
        return Round(jobs, drafts, sources, shape, began, time.monotonic())

    def verified(self, round: Round, counts: Sequence[int], now: float) -> None:
        """`counts`: the tokens that each job drew, which is one more than it accepted."""
        jobs, lengths = round.jobs, [len(draft) for draft in round.drafts]
        # The device waits for this step's plan, where a plain step is queued ahead.
        extra = self._in_steps(jobs, now - round.drafted + self._planning) - 1
        self._costs.record(self._step(jobs, max(lengths)), extra / (sum(lengths) + 1))
        steps = self._in_steps(jobs, now - round.began + self._planning)
        self._costs.age()
        for job, source, length, count in zip(jobs, round.sources, lengths, counts, strict=True):
            self._count(job, count, steps)
            if source and length:
                drafter, grades = source
                job.tally.add(drafter.name, length, count - 1)
                for place in () if drafter.hindsight else range(min(count, length)):
                    self._chances[job].record((drafter.name, grades[place]), place < count - 1)

    def decoded(self, jobs: Sequence[Job], seconds: float) -> None:
        """A plain step has ended."""
        size = self._size(jobs)
        self._pace[size] = blend(self._pace.get(size), seconds / self._bytes(jobs))
        self._costs.age()
        for job in jobs:
            self._count(job, 1, 1.0)

    def forget(self, job: Job) -> None:
        self._chances.pop(job, None)
        self._missed.pop(job, None)
        for drafter in self.drafters:
            drafter.forget(job)

    def _offers(self, job: Job, longest: int) -> list[Offer[Drafter]]:
        if job.forced:
            return []
        if job not in self._chances:
            self._chances[job] = Chances(_SESSION_MEMORY, self._model_chances)
        chances, room, offers = self._chances[job], max(job.limit - job.fed - 1, 0), []
        for drafter in self.drafters:
            for grade, right in drafter.follow(job):
                chances.record((drafter.name, grade), right)
            if grades := drafter.grades(job)[: min(longest, room)]:
                known = {grade: chances.of((drafter.name, grade)) for grade in set(grades)}
                running = itertools.accumulate(map(known.__getitem__, grades), operator.mul)
                offers.append(Offer(drafter, list(running)))
        return offers

    def _best(
        self, jobs: Sequence[Job], offers: Sequence[Sequence[Offer[Drafter]]], *, built_only: bool
    ) -> Plan[Drafter] | None:
        shapes, sessions = self._shapes, len(jobs)
        guess = max(_VERIFY_GUESS, self._draft_bytes / self._bytes(jobs) / sessions)

        @functools.cache
        def each_token(longest: int) -> float:
            if built_only and not shapes.built(shapes.verifying(sessions, longest)):
                return math.inf
            return self._costs.of(self._step(jobs, longest), guess)

        def verifying(longest: int, total: int) -> float:
            return 1 + each_token(longest) * (total + 1)

        def usable(plan: Plan[Drafter]) -> bool:
            return any(plan.drafts) and (
                not built_only or all(map(shapes.built, self._steps(plan)))
            )

        free = [[offer for offer in own if not offer.drafter.passes(1)] for own in offers]
        plan = best_plan(free, 0, verifying)
        for drafter in self.drafters:
            own = [[offer for offer in each if offer.drafter is drafter] for each in offers]
            if not (drafter.passes(1) and any(own)):
                continue
            most = max(len(offer.chances) for each in own for offer in each)
            each_pass = self._costs.of((drafter.name, self._size(jobs)), _PASS_GUESS)
            plans = []
            for length in dict.fromkeys(min(n, most) for n in _PAID_LENGTHS):
                cut = [[Offer(drafter, o.chances[:length]) for o in each] for each in own]
                both = [a + b for a, b in zip(free, cut, strict=True)]
                plans.append(best_plan(both, each_pass * drafter.passes(length), verifying))
            paid = max(filter(usable, plans), key=lambda plan: plan.gain, default=plan)
            if self._repays(drafter, jobs, paid, max(plan.gain, LEAST_GAIN)):
                plan = paid
        return plan if plan.gain > LEAST_GAIN else None

    def _repays(
        self, drafter: Drafter, jobs: Sequence[Job], plan: Plan[Drafter], rival: float
    ) -> bool:
        """Whether a plan beats the gain `rival`, though its drafter may have to read first.

        The reading must be repaid within the reply. It also waits until doing without it has cost
        as much, since a reply may go on to copy, and then never need this drafter.
        """
        if plan.gain <= rival:
            return False
        each_token, debt, due = self._costs.of(drafter.name, _READ_GUESS), 0.0, True
        for job, draft in zip(jobs, plan.drafts, strict=True):
            if draft and draft[0] is drafter and (cost := drafter.backlog(job) * each_token):
                debt += cost / min(job.limit - job.fed, max(_HORIZON, job.output_tokens))
                self._missed[job] += 1 - rival / plan.gain
                due &= self._missed[job] >= cost
        return due and plan.gain / (1 + debt * plan.gain) > rival

    def _steps(self, plan: Plan[Drafter]) -> list[Step]:
        """Those that it runs: the verifying one, and a learned drafter's."""
        counts: dict[Drafter, list[int]] = defaultdict(list)
        for drafter, count in filter(None, plan.drafts):
            counts[drafter].append(count)
        steps = [self._shapes.verifying(len(plan.drafts), _most(plan))]
        for drafter, own in counts.items():
            if draft := drafter.step(max(own)):
                steps.append(self._shapes.drafting(len(own), draft))
        return steps

    def _caught_up(self, drafter: Drafter, job: Job, jobs: Sequence[Job]) -> bool:
        if before := drafter.backlog(job):
            start = time.monotonic()
            drafter.catch_up(job)
            steps = self._in_steps(jobs, time.monotonic() - start)
            job.tally.steps += steps
            if (read := before - drafter.backlog(job)) > 0:
                self._costs.record(drafter.name, steps / read)
            if read == before:
                self._missed.pop(job, None)
        return not drafter.backlog(job)

    def _count(self, job: Job, tokens: int, steps: float) -> None:
        job.tally.tokens += tokens
        job.tally.steps += steps
        if job in self._chances:
            self._chances[job].age(tokens)

    def _size(self, jobs: Sequence[Job]) -> int:
        return (len(jobs) - 1).bit_length()

    def _step(self, jobs: Sequence[Job], longest: int) -> tuple[int, int]:
        return self._size(jobs), longest.bit_length()

    def _bytes(self, jobs: Sequence[Job]) -> float:
        return self._step_bytes + self._token_bytes * sum(job.known for job in jobs)

    def _in_steps(self, jobs: Sequence[Job], seconds: float) -> float:
        """As a number of plain steps of these jobs, at their depths."""
        size = min(self._pace, key=lambda size: abs(size - self._size(jobs)))
        return seconds / (self._pace[size] * self._bytes(jobs))


def _most(plan: Plan[Drafter]) -> int:
    return max(draft[1] for draft in plan.drafts if draft)
