"""The mean over each packed input's tokens."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from mag.kernels.ir.ops.base import Case, Op, ReferenceState, Value, Values
from mag.kernels.ir.ops.examples import wide
from mag.kernels.ir.ops.packed_inputs import random_positions, spans

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True, eq=False)
class MeanPooling(Op):
    """An input's last row becomes the mean of its rows. The others are handed on as they are."""

    out: Value
    x: Value
    positions: Value  # of `UnpackInputs`

    tag = "mean-pooling"

    @classmethod
    def of(cls, x: Value, positions: Value) -> Self:
        return cls(x.like(wide=True), x, positions)

    def reference(self, s: ReferenceState, v: Values) -> Values:
        out = v[self.x].clone()
        for rows in spans(v[self.positions]):
            out[rows.stop - 1] = v[self.x][rows].mean(0)
        return {self.out: out}

    def valid_inputs(self, normal: Values, random: torch.Generator, *, timed: bool) -> Values:
        return {self.positions: random_positions(len(normal[self.x]), random)}

    @classmethod
    def cases(cls) -> dict[str, Case]:
        return {"mean-pooling": Case(cls.of(wide(200), Value(1, "index")))}
