"""A drafter that was trained on the model's hidden states. `models/drafters` traces them.

What it keeps of the context is a part of the model's own graph, and so of its pages and state.
The prefix cache, its tiers and rollback therefore cover it with no code of their own.
"""

from __future__ import annotations

from collections.abc import Sequence

from mag.engine.cache.prefixes import PrefixCache
from mag.engine.drafting.drafter import LONGEST_DRAFT, Drafter
from mag.engine.job import Job
from mag.kernels.graph import Draft

_GRADES = (0, 1, 2, *[3] * LONGEST_DRAFT)  # by place in the draft


class Learned(Drafter):
    def __init__(self, name: str, cache: PrefixCache) -> None:
        self.name, self._cache, self._executor = name, cache, cache.executors[0]
        self._drafts = self._executor.graph.drafts

    def grades(self, job: Job) -> Sequence[int]:
        fitting = [d.length for d in self._drafts if job.fed + d.reach <= job.model.context]
        return _GRADES[: max(fitting, default=0)]

    def passes(self, count: int) -> int:
        return self.step(count).passes

    def draft(self, jobs: Sequence[Job], counts: Sequence[int]) -> list[list[int]]:
        draft, executor = self.step(max(counts)), self._executor
        slots = {
            job: job.lease.slot
            for job in jobs
            if job.lease
            and job.fed + draft.reach <= job.model.context
            and self._cache.try_extend(job.lease, job.fed + draft.reach)
        }
        if not slots or not executor.built(executor.drafting(len(slots), draft), draft):
            return [[] for _ in jobs]
        made = dict(zip(slots, executor.draft(list(slots.values()), draft), strict=True))
        return [made.get(job, [])[:count] for job, count in zip(jobs, counts, strict=True)]

    def step(self, count: int) -> Draft:
        return next((draft for draft in self._drafts if draft.length >= count), self._drafts[-1])
