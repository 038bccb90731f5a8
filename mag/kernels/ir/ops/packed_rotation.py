"""RoPE for packed inputs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from mag.kernels.ir.ops.base import Case, Op, ReferenceState, Value, Values
from mag.kernels.ir.ops.examples import frequencies
from mag.kernels.ir.ops.packed_inputs import random_positions
from mag.kernels.ir.weights import Weight

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True, eq=False)
class PackedRotation(Op):
    """Rotates the pairs (i, i + n) of each head of 2n numbers, by its row of `positions`."""

    out: Value
    x: Value
    positions: Value  # of `UnpackInputs`
    frequencies: Weight  # float32 [n], radians per position

    tag = "packed-rotation"

    @classmethod
    def of(cls, x: Value, positions: Value, frequencies: Weight) -> Self:
        return cls(x.like(), x, positions, frequencies)

    def reference(self, s: ReferenceState, v: Values) -> Values:
        import torch

        angles = (v[self.positions] * s.read(self.frequencies))[:, None]
        a, b = v[self.x].unflatten(-1, (-1, 2, self.frequencies.size)).unbind(2)
        cos, sin = angles.cos(), angles.sin()
        return {self.out: torch.cat([a * cos - b * sin, b * cos + a * sin], -1).flatten(1)}

    def valid_inputs(self, normal: Values, random: torch.Generator, *, timed: bool) -> Values:
        return {self.positions: random_positions(len(normal[self.x]), random)}

    @classmethod
    def cases(cls) -> dict[str, Case]:
        return {"packed-rotation": Case(cls.of(Value(120), Value(1, "index"), frequencies(20)))}
