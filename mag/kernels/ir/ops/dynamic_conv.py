"""The dynamic convolution with which a block drafter mixes its rows."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Self

from mag.kernels.ir.ops.base import Case, Op, ReferenceState, Value, Values
from mag.kernels.ir.ops.examples import array
from mag.kernels.ir.weights import Weight


@dataclass(frozen=True, eq=False)
class DynamicConv(Op):
    """A convolution over one step's rows alone, whose taps vary by row and group of columns.

    out[i, c] = sum over t <= i of (base[t, c] + change[i, t, group of c]) * x[i - t, c]
    """

    out: Value
    x: Value
    base: Weight  # float32 [taps * width]
    change: Value  # [taps * groups]

    tag = "dynamic-conv"

    @classmethod
    def of(cls, x: Value, base: Weight, change: Value) -> Self:
        return cls(Value(x.width, x.kind), x, base, change)

    @property
    def taps(self) -> int:
        return self.base.size // self.x.width

    @property
    def groups(self) -> int:
        return self.change.width // self.taps

    def reference(self, s: ReferenceState, v: Values) -> Values:
        import torch

        x, change = v[self.x], v[self.change].unflatten(-1, (self.taps, -1))
        taps = s.read(self.base).view(self.taps, -1)
        taps = taps + change.repeat_interleave(x.shape[1] // self.groups, -1)
        padded = torch.cat([x.new_zeros(self.taps, x.shape[1]), x])
        earlier = [padded[self.taps - t : len(padded) - t] for t in range(self.taps)]
        return {self.out: torch.sum(taps * torch.stack(earlier, 1), 1)}

    @classmethod
    def cases(cls) -> dict[str, Case]:
        return {"blend": Case(cls.of(Value(96), array(2 * 96), Value(2 * 6)))}
