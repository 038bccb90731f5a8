"""Which mixed steps are built. Until one is, its chunks and its decoding take turns."""

from __future__ import annotations

from mag.engine.cache.budget import MemoryBudget
from mag.engine.execution.builds import BudgetedBuilds
from mag.engine.execution.slots import VOCABULARY_BYTES
from mag.kernels.ir.mixed import MixedShape
from mag.kernels.runtime.executor import Executor


class MixedSteps:
    """Builds a step when it is first wanted. One with drafts may have to wait for idle time."""

    def __init__(self, executor: Executor, budget: MemoryBudget) -> None:
        self._executor, self._builds = executor, BudgetedBuilds(executor, budget, "mixed")
        self._wanted = dict.fromkeys(executor.shapes.mixed(1))
        self._unforeseen = executor.backend.slow_builds and bool(self._wanted)

    def ready(self, shape: MixedShape) -> bool:
        self._wanted.setdefault(shape)
        if not (shape.verify and self._executor.backend.slow_builds):
            self._advance(shape)
        return self._executor.built(shape)

    def foresee(self) -> None:
        """Once, start compiling what they all need, so that the first one wanted is soon built."""
        if self._unforeseen:
            self._unforeseen = False
            shapes = self._executor.shapes.mixed(1)
            self._advance(shapes[len(shapes) // 2])

    def prepare(self) -> bool:
        """In idle time, work at the first that has been wanted, or soon will be. False if none."""
        return any(map(self._advance, self._wanted))

    def _advance(self, shape: MixedShape) -> bool:
        logits = shape.first_sample(shape.sessions) * self._executor.graph.vocabulary
        return self._builds.advance(shape, VOCABULARY_BYTES * logits)
