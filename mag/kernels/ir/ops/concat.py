"""Slicing and joining values by column."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Self

from mag.kernels.ir.ops.base import Case, Op, OpPart, ReferenceState, Value, Values
from mag.kernels.ir.ops.examples import wide


@dataclass(frozen=True)
class ColumnSlice(OpPart):
    """`count` adjacent columns of a value."""

    x: Value
    first: int
    count: int

    tag = "slice"


@dataclass(frozen=True, eq=False)
class Concat(Op):
    """Columns of other values, side by side."""

    out: Value
    parts: tuple[ColumnSlice, ...]

    tag = "concat"
    independent_rows = True

    @classmethod
    def of(cls, *values: Value, wide: bool = False) -> Self:
        width, per_session = sum(x.width for x in values), values[0].per_session
        out = Value(width, "float" if wide else "half", per_session)
        return cls(out, tuple(ColumnSlice(x, 0, x.width) for x in values))

    @classmethod
    def of_slice(cls, x: Value, first: int, count: int) -> Self:
        return cls(Value(count, "half", x.per_session), (ColumnSlice(x, first, count),))

    def reference(self, s: ReferenceState, v: Values) -> Values:
        import torch

        parts = [v[p.x][:, p.first : p.first + p.count] for p in self.parts]
        return {self.out: torch.cat(parts, -1)}

    @classmethod
    def cases(cls) -> dict[str, Case]:
        parts = ColumnSlice(wide(96), 0, 96), ColumnSlice(Value(256), 128, 64)
        return {"join": Case(cls(Value(160), parts))}
