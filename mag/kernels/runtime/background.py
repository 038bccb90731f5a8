"""Steps that are made beside running ones, which do not wait for the compiler."""

from __future__ import annotations

from concurrent.futures import Future
from typing import Any

from mag.errors import MagError
from mag.kernels.ir.graph import Draft
from mag.kernels.ir.mixed import StepShape
from mag.kernels.runtime.executor import Executor


class BackgroundBuilds:
    """Each call moves a step on: it starts compiling, and builds once that is done."""

    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._compiling: dict[tuple[StepShape, Draft | None], list[Future[Any]]] = {}
        self._failed: set[tuple[StepShape, Draft | None]] = set()

    def pending(self, shape: StepShape, draft: Draft | None = None) -> bool:
        return not self._executor.built(shape, draft) and (shape, draft) not in self._failed

    def advance(self, shape: StepShape, draft: Draft | None = None) -> None:
        """A step that raises `MagError` is not tried again."""
        key = shape, draft
        if not self.pending(*key):
            return
        try:
            if key not in self._compiling:
                self._compiling[key] = self._executor.compile(*key)
            if not all(future.done() for future in self._compiling[key]):
                return
            # An idle engine drops the compiling that has not begun, which is then asked again.
            if not any(future.cancelled() for future in self._compiling.pop(key)):
                self._executor.build(*key)
        except MagError:
            self._failed.add(key)
            raise
