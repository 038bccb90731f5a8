"""RMS normalisation: as an expression, and as a part that other ops hold."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from mag.kernels.ir.ops.base import OpPart, ReferenceState
from mag.kernels.ir.ops.examples import array
from mag.kernels.ir.ops.expression import Expression, mean, rsqrt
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

    def of(self, x: Expression) -> Expression:
        return x * rsqrt(mean(x * x, self.run) + self.eps) * self.weight


def normed(s: ReferenceState, x: torch.Tensor, norm: RMSNorm | None) -> torch.Tensor:
    if norm is None:
        return x
    runs: torch.Tensor = x.unflatten(-1, (-1, norm.run))
    runs = runs * (runs.square().mean(-1, keepdim=True) + norm.eps).rsqrt()
    return runs.flatten(-2) * s.read(norm.weight).repeat(x.shape[-1] // norm.weight.size)


def random_norm(width: int, group: int = 0) -> RMSNorm:
    return RMSNorm(array(width, mean=1.0, spread=0.2), 1e-5, group)
