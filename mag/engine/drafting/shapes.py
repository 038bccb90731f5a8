"""The steps that drafting needs are compiled when first wanted, while plain steps go on."""

from __future__ import annotations

import logging
from concurrent.futures import Future
from typing import Any

from mag.engine.drafting.drafter import LONGEST_DRAFT
from mag.errors import MagError
from mag.kernels.executor import Executor
from mag.kernels.graph import Draft, Shape

log = logging.getLogger(__name__)


class Shapes:
    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._compiling: dict[tuple[Shape, Draft | None], list[Future[Any]]] = {}
        self._failed: set[tuple[Shape, Draft | None]] = set()
        self._longest: dict[int, int] = {}

    def longest(self, sessions: int) -> int:
        """The longest draft that a step of so many sessions can verify."""
        if sessions not in self._longest:
            lengths = range(1, LONGEST_DRAFT + 1)
            fitting = (n for n in lengths if self._executor.verifying(sessions, n + 1))
            self._longest[sessions] = max(fitting, default=0)
        return self._longest[sessions]

    def ready(self, sessions: int, tokens: int) -> Shape | None:
        """The step that verifies so many, once it can run."""
        shape = self._executor.verifying(sessions, tokens)
        return shape if shape and self.built(shape) else None

    def built(self, shape: Shape, draft: Draft | None = None) -> bool:
        """Brings it a stage nearer if not."""
        executor, key = self._executor, (shape, draft)
        if executor.built(shape, draft) or key in self._failed:
            return key not in self._failed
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
