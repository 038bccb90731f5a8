"""The steps that drafting needs. They are made in idle time, or beside decoding once they pay."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from mag.engine.speculative.drafter import LONGEST_DRAFT
from mag.errors import MagError
from mag.kernels.ir.graph import Draft, Shape
from mag.kernels.runtime.background import BackgroundBuilds
from mag.kernels.runtime.executor import Executor

log = logging.getLogger(__name__)

BUILDS = 4  # what a new step takes from decoding: it is lowered, and its kernels are loaded


class DraftStep(NamedTuple):
    """A verify step, or a step of a learned drafter."""

    shape: Shape
    draft: Draft | None = None  # in a learned drafter's step; else it verifies


class DraftSteps:
    """Which of those steps are built, and when a missing one is worth building."""

    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self.may_build = True
        self._builds = BackgroundBuilds(executor)
        self._verifying: dict[int, list[DraftStep]] = {}  # by sessions, and then by length of draft
        self._missed: dict[DraftStep, float] = defaultdict(float)  # seconds it would have saved

    @property
    def build_cost(self) -> float:
        """In seconds."""
        return BUILDS * self._executor.build_seconds

    def longest(self, sessions: int) -> int:
        """The longest draft that a step of so many sessions can verify."""
        return len(self._by_length(sessions))

    def verifying(self, sessions: int, length: int) -> DraftStep:
        return self._by_length(sessions)[length - 1]

    def drafting(self, sessions: int, draft: Draft) -> DraftStep:
        return DraftStep(self._executor.shapes.drafting(sessions, draft), draft)

    def built(self, step: DraftStep) -> bool:
        return self._executor.built(*step)

    def want(self, step: DraftStep, saving: float) -> bool:
        """Whether a step can run, which would save `saving` seconds now.

        It is not begun until doing without it has cost as much as making it will.
        """
        if not self.built(step):
            self._missed[step] += max(saving, 0)
            if self.may_build and self._missed[step] >= self.build_cost:
                self._advance(step)
        return self.built(step)

    def prepare(self, sessions: Iterable[int]) -> bool:
        """Work at the first step that so many sessions still lack. False if there is none."""
        for count in sessions:
            drafts = [self.drafting(count, draft) for draft in self._executor.graph.drafts]
            for step in [*reversed(self._by_length(count)), *drafts]:
                if self._builds.pending(*step):
                    self._advance(step)
                    return True
        return False

    def _by_length(self, sessions: int) -> list[DraftStep]:
        if sessions not in self._verifying:
            shapes = (
                self._executor.shapes.verifying(sessions, n + 2) for n in range(LONGEST_DRAFT)
            )
            self._verifying[sessions] = [DraftStep(shape) for shape in shapes if shape]
        return self._verifying[sessions]

    def _advance(self, step: DraftStep) -> None:
        try:
            self._builds.advance(*step)
        except MagError as error:
            shape = step.shape
            log.error("no drafts in steps of %d x %d: %s", shape.sessions, shape.tokens, error)
