"""RMS normalisation: as an op, and as a part that other ops hold."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from mag.kernels.ir.ops.base import Case, Op, OpPart, ReferenceState, Value, Values
from mag.kernels.ir.ops.examples import array, wide
from mag.kernels.ir.weights import Weight

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class RMSNorm(OpPart):
    """RMS normalisation over each run of a row, then times `weight`, repeated along the row."""

    weight: Weight
    eps: float
    group: int = 0  # the length of a run, where `weight` spans the row and runs are shorter

    tag = "rms"

    @property
    def run(self) -> int:
        return self.group or self.weight.size


def normed(s: ReferenceState, x: torch.Tensor, norm: RMSNorm | None) -> torch.Tensor:
    if norm is None:
        return x
    runs: torch.Tensor = x.unflatten(-1, (-1, norm.run))
    runs = runs * (runs.square().mean(-1, keepdim=True) + norm.eps).rsqrt()
    return runs.flatten(-2) * s.read(norm.weight).repeat(x.shape[-1] // norm.weight.size)


def random_norm(width: int, group: int = 0) -> RMSNorm:
    return RMSNorm(array(width, mean=1.0, spread=0.2), 1e-5, group)


@dataclass(frozen=True, eq=False)
class Norm(Op):
    """An `RMSNorm` that is fused into no other op."""

    out: Value
    x: Value
    norm: RMSNorm

    tag = "norm"
    independent_rows = True

    @classmethod
    def of(cls, x: Value, norm: RMSNorm, *, wide: bool = False) -> Self:
        return cls(x.like(wide=wide), x, norm)

    def reference(self, s: ReferenceState, v: Values) -> Values:
        return {self.out: normed(s, v[self.x], self.norm)}

    @classmethod
    def cases(cls) -> dict[str, Case]:
        return {
            "norm": Case(cls.of(wide(576), random_norm(576))),
            "norm-heads": Case(cls.of(Value(192), random_norm(64))),
            "norm-groups": Case(cls.of(wide(288), random_norm(288, group=96))),
        }
