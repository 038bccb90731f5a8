"""Lays a step's rows out in the tables that its kernels read."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import numpy.typing as npt

from mag.kernels.ir.control import ROW_FIELDS, PlanField
from mag.kernels.ir.graph import Shape
from mag.kernels.memory.tables import Tables, upload
from mag.kernels.runtime.step import Masks, Row


class StepInputs:
    """The host's writes to `plan`, `tokens` and `masks`. What has not changed is not sent again."""

    def __init__(self, tables: Tables) -> None:
        self.tables = tables
        self._plan = np.zeros((0, ROW_FIELDS), np.int32)
        self._tokens = np.zeros(0, np.int32)

    def set_rows(self, rows: Sequence[Row], shape: Shape) -> None:
        plan = np.zeros((shape.sessions, ROW_FIELDS), np.int32)
        tokens = np.zeros((shape.sessions, shape.tokens), np.int32)
        for i, row in enumerate(rows):
            plan[i, : PlanField.MASKED] = row.slot, len(row.tokens), row.sample
            tokens[i, : len(row.tokens)] = row.tokens
        self._set_plan(plan)
        if not np.array_equal(tokens.ravel(), self._tokens):
            self._tokens = tokens.ravel()
            upload(self.tables.tokens[: tokens.size], self._tokens)

    def set_masks(self, masks: Masks, each: int) -> None:
        """For the rows that were set last, which have `each` samples."""
        plan = self._plan.copy()
        for row, mask in masks.items():
            mask = np.atleast_2d(mask)
            upload(self.tables.masks[row * each : row * each + len(mask)], mask)
            plan[row, PlanField.MASKED] = 1
        self._set_plan(plan)

    def _set_plan(self, plan: npt.NDArray[np.int32]) -> None:
        if not np.array_equal(plan, self._plan):
            self._plan = plan
            upload(self.tables.plan[: len(plan)], plan)
