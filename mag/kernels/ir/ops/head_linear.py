"""A product with a matrix for each head."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Self

from mag.kernels.ir.ops.base import Case, Op, ReferenceState, Rounding, Value, Values
from mag.kernels.ir.ops.examples import matrix
from mag.kernels.ir.weights import F16, Q4_K, Q5, Q8, KvType, Weight


@dataclass(frozen=True, eq=False)
class HeadLinear(Op):
    """Each head's last numbers times its matrix. Those before them pass as they are."""

    out: Value
    x: Value
    weight: Weight  # [heads, rows, columns]

    tag = "head-linear"
    heavy = True
    independent_rows = True

    @classmethod
    def of(cls, x: Value, weight: Weight) -> Self:
        heads, rows, columns = weight.shape
        return cls(Value(x.width + heads * (rows - columns)), x, weight)

    @property
    def passed(self) -> int:
        """A multiple of 32, as are a matrix's rows."""
        return self.x.width // self.weight.shape[0] - self.weight.shape[2]

    def reference(self, s: ReferenceState, v: Values) -> Values:
        import torch

        x = v[self.x].unflatten(-1, (self.weight.shape[0], -1))
        products = torch.einsum("thc,hrc->thr", x[..., self.passed :], s.read(self.weight))
        return {self.out: torch.cat([x[..., : self.passed], products], -1).flatten(1)}

    def rounding(self, kv: KvType) -> Rounding:
        return Rounding(6e-7, 8e-4, 8e-3)

    @classmethod
    def cases(cls) -> dict[str, Case]:
        return {
            "heads-q8": Case(cls.of(Value(3 * 256), matrix(Q8, 3, 96, 192))),
            "heads-q5": Case(cls.of(Value(2 * 128), matrix(Q5, 2, 32, 96))),
            "heads-q4k": Case(cls.of(Value(2 * 512), matrix(Q4_K, 2, 64, 512))),
            "heads-f16": Case(cls.of(Value(5 * 96), matrix(F16, 5, 64, 64))),
        }
