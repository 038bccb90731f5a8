"""Taking one row for each session, so that the head runs on last tokens only."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Self

from mag.kernels.ir.ops.base import Case, Op, ReferenceState, Value, Values
from mag.kernels.ir.ops.examples import wide


@dataclass(frozen=True, eq=False)
class GatherRow(Op):
    """The row of each session's last token, or of its token number `row` in the step."""

    out: Value
    x: Value
    row: int | None = None

    tag = "gather-row"

    @classmethod
    def of(cls, x: Value, row: int | None = None) -> Self:
        return cls(Value(x.width, x.kind, per_session=True), x, row)

    def reference(self, s: ReferenceState, v: Values) -> Values:
        """It keeps every row, so that all positions have logits."""
        x = v[self.x]
        return {self.out: x if self.row is None else x[self.row].expand_as(x)}

    @classmethod
    def cases(cls) -> dict[str, Case]:
        return {"first": Case(cls.of(wide(96), 0)), "last": Case(cls.of(wide(96)))}
