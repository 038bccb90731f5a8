"""Steps that are built when they are first wanted, if there is memory for their logits."""

from __future__ import annotations

import logging

from mag.engine.cache.budget import MemoryBudget
from mag.errors import MagError
from mag.kernels.ir.mixed import StepShape
from mag.kernels.runtime.background import BackgroundBuilds
from mag.kernels.runtime.executor import Executor

log = logging.getLogger(__name__)


class BudgetedBuilds:
    """`BackgroundBuilds` within the memory budget. `kind` names the steps in the log."""

    def __init__(self, executor: Executor, budget: MemoryBudget, kind: str) -> None:
        self._builds, self._budget, self._kind = BackgroundBuilds(executor), budget, kind

    def advance(self, shape: StepShape, size: int) -> bool:
        """Work at a step that takes `size` bytes. False if it is built, or cannot be."""
        if not self._builds.pending(shape) or self._budget.room < size:
            return False
        try:
            self._budget.make_room(size)
            self._builds.advance(shape)
            self._budget.make_room()
        except MagError as error:
            log.error("no %s steps of %d tokens: %s", self._kind, shape.tokens, error)
        return True
