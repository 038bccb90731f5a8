"""Soft-capping of logits."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Self

from mag.kernels.ir.ops.base import Case, Op, ReferenceState, Value, Values
from mag.kernels.ir.ops.examples import last_row


@dataclass(frozen=True, eq=False)
class Softcap(Op):
    """limit * tanh(x / limit)"""

    out: Value
    x: Value
    limit: float

    tag = "softcap"
    independent_rows = True

    @classmethod
    def of(cls, x: Value, limit: float) -> Self:
        return cls(x.like(wide=True), x, limit)

    def reference(self, s: ReferenceState, v: Values) -> Values:
        return {self.out: self.limit * (v[self.x] / self.limit).tanh()}

    @classmethod
    def cases(cls) -> dict[str, Case]:
        return {"softcap": Case(cls.of(last_row(203), 1.5))}
