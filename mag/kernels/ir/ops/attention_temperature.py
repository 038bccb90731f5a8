"""Llama 4's scaling of queries by their position, which keeps attention sharp at depth."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Self

from mag.kernels.ir.ops.append_kv import positions
from mag.kernels.ir.ops.base import Case, Op, ReferenceState, Value, Values


@dataclass(frozen=True, eq=False)
class AttentionTemperature(Op):
    """x * (1 + beta * log(1 + position // period))"""

    out: Value
    x: Value
    beta: float
    period: int

    tag = "temperature"

    @classmethod
    def of(cls, x: Value, beta: float, period: int) -> Self:
        return cls(x.like(), x, beta, period)

    def reference(self, s: ReferenceState, v: Values) -> Values:
        periods = positions(s, len(v[self.x])) // self.period
        return {self.out: v[self.x] * (1 + self.beta * periods.float().log1p())[:, None]}

    @classmethod
    def cases(cls) -> dict[str, Case]:
        return {"temperature": Case(cls.of(Value(1120), 0.4, 3))}
