"""Adding a layer's result to the residual stream."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

from mag.kernels.ir.ops.base import Case, Op, ReferenceState, Value, Values
from mag.kernels.ir.ops.examples import array, wide
from mag.kernels.ir.ops.norm import RMSNorm, normed, random_norm
from mag.kernels.ir.weights import Weight

if TYPE_CHECKING:
    import torch


def added(v: Values, y: torch.Tensor, residual: Value | None, gate: Value | None) -> torch.Tensor:
    """residual + y * sigmoid(gate), less whatever is None."""
    if gate:
        y = y * v[gate].sigmoid()
    return v[residual] + y if residual else y


def faint(normal: Values, *residuals: Value | None) -> Values:
    """Inputs for a check, so small that they hide no mistake in what is added to them."""
    return {value: (normal[value] / 32).half().float() for value in residuals if value}


@dataclass(frozen=True, eq=False)
class ResidualAdd(Op):
    """(residual + norm(x) * scale * sigmoid(gate)) * gain, where `gate` has width 1."""

    out: Value
    residual: Value
    x: Value
    scale: float = 1.0
    gate: Value | None = None
    gain: Weight | None = None  # float32 [1]
    norm: RMSNorm | None = None  # fused; one run spans the row

    tag = "residual-add"
    independent_rows = True

    @classmethod
    def of(
        cls,
        residual: Value,
        x: Value,
        *,
        scale: float = 1.0,
        gate: Value | None = None,
        gain: Weight | None = None,
    ) -> Self:
        return cls(residual.like(wide=True), residual, x, scale, gate, gain)

    def reference(self, s: ReferenceState, v: Values) -> Values:
        y = added(v, normed(s, v[self.x], self.norm) * self.scale, self.residual, self.gate)
        return {self.out: y * s.read(self.gain) if self.gain else y}

    @classmethod
    def cases(cls) -> dict[str, Case]:
        scaled = cls.of(wide(96), wide(96), scale=0.5, gain=array(1))
        return {
            "add": Case(cls.of(wide(96), Value(96), scale=0.22, gate=wide(1))),
            "add-gain": Case(cls.of(wide(96), Value(96), gain=array(1))),
            "add-scaled": Case(replace(scaled, norm=random_norm(96))),
        }
