"""The steps that drafting needs are compiled once they will pay, while plain steps go on."""

from __future__ import annotations

import logging
from concurrent.futures import Future
from typing import Any

from mag.engine.drafting.drafter import LONGEST_DRAFT
from mag.errors import MagError
from mag.kernels.executor import Executor
from mag.kernels.graph import Draft, Shape

log = logging.getLogger(__name__)

_Step = tuple[Shape, Draft | None]
BUILDS = 4  # what a new step takes from decoding: it is lowered twice, and its kernels are loaded


class Shapes:
    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self.may_build = True
        self._compiling: dict[_Step, list[Future[Any]]] = {}
        self._failed: set[_Step] = set()
        self._longest: dict[int, int] = {}
        self._missed: dict[_Step, float] = {}  # seconds that a step would have saved so far

    def longest(self, sessions: int) -> int:
        """The longest draft that a step of so many sessions can verify."""
        if sessions not in self._longest:
            lengths = range(1, LONGEST_DRAFT + 1)
            fitting = (n for n in lengths if self._executor.verifying(sessions, n + 1))
            self._longest[sessions] = max(fitting, default=0)
        return self._longest[sessions]

    def ready(
        self, sessions: int, tokens: int, saving: float = 0, draft: Draft | None = None
    ) -> Shape | None:
        """The step that verifies so many, or a drafter's, once it can run.

        It would save `saving` seconds now, and is not begun until doing without it has cost as
        much as making it will.
        """
        executor = self._executor
        shape = (
            executor.drafting(sessions, draft) if draft else executor.verifying(sessions, tokens)
        )
        if not shape or executor.built(shape, draft):
            return shape
        self._missed[shape, draft] = missed = self._missed.get((shape, draft), 0) + max(saving, 0)
        due = missed >= BUILDS * executor.build_seconds
        return shape if due and self._advance(shape, draft) else None

    def _advance(self, shape: Shape, draft: Draft | None) -> bool:
        """Bring a step a stage nearer, and say whether it is built."""
        executor, key = self._executor, (shape, draft)
        if key in self._failed or not self.may_build:
            return False
        try:
            if key not in self._compiling:
                self._compiling[key] = executor.compile(shape, draft)
            if not all(future.done() for future in self._compiling[key]):
                return False
            # An idle engine drops the compiling that has not begun, which is then asked again.
            if not any(future.cancelled() for future in self._compiling.pop(key)):
                executor.build(shape, draft)
        except MagError as error:
            self._failed.add(key)
            log.error("no drafts in steps of %d x %d: %s", shape.sessions, shape.tokens, error)
        return executor.built(shape, draft)
