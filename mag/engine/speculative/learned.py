"""A drafter that was trained on the model's hidden states. `models/drafters` traces them.

What it keeps of the context is a part of the model's own graph, and so of its pages and state.
The prefix cache, its tiers and rollback therefore cover it with no code of their own.
"""

from __future__ import annotations

from collections import abc

from mag.engine.cache.paging import PageManager
from mag.engine.scheduling.sequence import Sequence
from mag.engine.speculative.drafter import LONGEST_DRAFT, Drafter
from mag.kernels.ir.graph import Draft
from mag.kernels.runtime.executor import Executor

_GRADES = (0, 1, 2, *[3] * LONGEST_DRAFT)  # by place in the draft


class LearnedDrafter(Drafter):
    """An MTP head, an assistant or a block drafter, which runs as a part of its target's graph."""

    def __init__(self, name: str, executor: Executor, paging: PageManager) -> None:
        self.name, self._executor, self._paging = name, executor, paging
        self._drafts = self._executor.graph.drafts

    def grades(self, seq: Sequence) -> abc.Sequence[int]:
        fitting = [
            d.length for d in self._drafts if seq.num_scheduled + d.reach <= seq.model.context
        ]
        return _GRADES[: max(fitting, default=0)]

    def passes(self, count: int) -> int:
        return self.step(count).passes

    def draft(self, seqs: abc.Sequence[Sequence], counts: abc.Sequence[int]) -> list[list[int]]:
        draft, executor = self.step(max(counts)), self._executor
        slots = {
            seq: seq.lease.slot
            for seq in seqs
            if seq.lease
            and seq.num_scheduled + draft.reach <= seq.model.context
            and self._paging.try_extend(seq.lease, seq.num_scheduled + draft.reach)
        }
        if not slots or not executor.built(executor.shapes.drafting(len(slots), draft), draft):
            return [[] for _ in seqs]
        made = dict(zip(slots, executor.draft(list(slots.values()), draft), strict=True))
        return [made.get(seq, [])[:count] for seq, count in zip(seqs, counts, strict=True)]

    def step(self, count: int) -> Draft:
        return next((draft for draft in self._drafts if draft.length >= count), self._drafts[-1])
