"""Lays a step's rows out in the tables that its kernels read."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import numpy.typing as npt

from mag.kernels.ir.control import MIXED_CHUNKS, NO_SLOT, ROW_FIELDS, PlanField
from mag.kernels.ir.graph import Shape
from mag.kernels.ir.mixed import MixedShape, StepShape
from mag.kernels.memory.tables import Tables, upload
from mag.kernels.planning.shared_prefixes import prefix_groups
from mag.kernels.runtime.step import Masks, Row

Table = npt.NDArray[np.int32]


class StepInputs:
    """The host's writes to `plan`, `tokens` and `masks`. What has not changed is not sent again."""

    def __init__(self, tables: Tables, least_saving: int) -> None:
        """Sessions read their common prefixes together if that saves reading so many tokens."""
        self.tables, self._least_saving = tables, least_saving
        self._plan = np.zeros((0, ROW_FIELDS), np.int32)
        self._tokens = np.zeros(0, np.int32)

    def for_tables(self, tables: Tables) -> StepInputs:
        return StepInputs(tables, self._least_saving)

    def set_rows(self, rows: Sequence[Row], shape: StepShape) -> None:
        if isinstance(shape, MixedShape):
            plan, tokens = self._mixed(rows, shape), np.zeros(shape.tokens, np.int32)
        else:
            plan, tokens = self._plain(rows, shape), np.zeros(shape.rows, np.int32)
        for row, first in zip(rows, plan[:, PlanField.FIRST].tolist(), strict=False):
            tokens[first : first + len(row.tokens)] = row.tokens
        self._set_plan(plan)
        if not np.array_equal(tokens, self._tokens):
            self._tokens = tokens
            upload(self.tables.tokens[: tokens.size], tokens)

    def set_masks(self, masks: Masks, shape: StepShape) -> None:
        """For the rows that were set last."""
        plan = self._plan.copy()
        for row, mask in masks.items():
            mask, first = np.atleast_2d(mask), shape.first_sample(row)
            upload(self.tables.masks[first : first + len(mask)], mask)
            plan[row, PlanField.MASKED] = 1
        self._set_plan(plan)

    def _plain(self, rows: Sequence[Row], shape: Shape) -> Table:
        plan = np.zeros((shape.sessions, ROW_FIELDS), np.int32)
        if rows:
            plan[: len(rows), : PlanField.MASKED] = [
                (r.slot, len(r.tokens), r.sample) for r in rows
            ]
        plan[:, PlanField.FIRST] = range(0, shape.sessions * shape.tokens, shape.tokens)
        shared = tuple(row.shared for row in rows)
        for first, members, tokens in prefix_groups(shared, self._least_saving):
            plan[first : first + members, PlanField.SHARED] = tokens
            plan[first : first + members, PlanField.BEHIND] = range(members)
            plan[first, PlanField.MEMBERS] = members
        return plan

    def _mixed(self, rows: Sequence[Row], shape: MixedShape) -> Table:
        chunks, decoding = self._plain(rows[:MIXED_CHUNKS], shape.chunks), rows[MIXED_CHUNKS:]
        decoded = len(decoding) * shape.decode.tokens
        ends = decoded + chunks[:, PlanField.COUNT].cumsum()
        chunks[:, PlanField.FIRST] = ends - chunks[:, PlanField.COUNT]
        totals = np.zeros((2, ROW_FIELDS), np.int32)
        totals[:, PlanField.SLOT] = NO_SLOT
        totals[:, PlanField.COUNT] = ends[-1], MIXED_CHUNKS + decoded
        return np.concatenate([chunks, self._plain(decoding, shape.decode), totals])

    def _set_plan(self, plan: Table) -> None:
        if not np.array_equal(plan, self._plan):
            self._plan = plan
            upload(self.tables.plan[: len(plan)], plan)
