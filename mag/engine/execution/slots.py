"""How many sequences may run together. Steps for a large batch are built once one is near."""

from __future__ import annotations

import logging
from concurrent.futures import Future
from typing import Any

from mag.engine.cache.budget import MemoryBudget
from mag.errors import MagError, OutOfMemoryError
from mag.kernels.ir.graph import Shape
from mag.kernels.runtime.executor import Executor

log = logging.getLogger(__name__)

VOCABULARY_BYTES = 16  # of a slot, for each token: penalties, bias, logits and the sampler's copy


class Slots:
    """The slots in use are `range(count)`. It grows by one size of decode step at a time."""

    def __init__(self, executor: Executor, budget: MemoryBudget) -> None:
        self._executor, self._budget = executor, budget
        self.count = min(executor.slots, max(shape.sessions for shape in executor.shapes.plain))
        self._larger = [Shape(n, 1) for n in executor.shapes.session_buckets if n > self.count]
        self._compiling: list[Future[Any]] | None = None

    @property
    def growing(self) -> bool:
        return self._compiling is not None

    def grow(self, demand: int) -> bool:
        """Work towards `demand` slots, and say if there are more now. It does not wait."""
        before = self.count
        while self._larger and (demand > self.count or self.growing):
            if not self._add(self._larger[0]):
                break
            self.count = min(self._executor.slots, self._larger.pop(0).sessions)
        return self.count > before

    def _add(self, shape: Shape) -> bool:
        executor = self._executor
        try:
            if self._compiling is None:
                size = VOCABULARY_BYTES * shape.sessions * executor.graph.vocabulary
                if self._budget.room < size:
                    return False
                self._budget.make_room(size)
                self._compiling = executor.compile(shape)
            if not all(future.done() for future in self._compiling):
                return False
            compiled, self._compiling = self._compiling, None
            if any(future.cancelled() for future in compiled):  # as an idle engine does
                return False
            executor.tables.hold(shape.sessions)
            executor.build(shape)
        except OutOfMemoryError:
            self._compiling = None
            self._budget.measure()
            return False
        except MagError as error:
            log.error("at most %d sessions run together: %s", self.count, error)
            self._larger.clear()
            return False
        self._budget.make_room()
        return True
