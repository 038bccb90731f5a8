"""Activation functions, and the op that applies one and multiplies, as in SwiGLU."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, Self

from mag.kernels.ir.ops.base import Case, Op, ReferenceState, Value, Values

if TYPE_CHECKING:
    import torch

Activation = Literal["linear", "silu", "gelu", "relu2"]  # gelu in its tanh form; relu squared


def activated(x: torch.Tensor, activation: Activation) -> torch.Tensor:
    from torch.nn.functional import gelu, silu

    match activation:
        case "silu":
            return silu(x)
        case "gelu":
            return gelu(x, approximate="tanh")
        case "relu2":
            return x.relu().square()
        case "linear":
            return x


@dataclass(frozen=True, eq=False)
class ActAndMul(Op):
    """activation(x) * up"""

    out: Value
    x: Value
    activation: Activation
    up: Value | None = None

    tag = "act-and-mul"
    independent_rows = True

    @classmethod
    def of(cls, x: Value, activation: Activation, up: Value | None = None) -> Self:
        return cls(x.like(), x, activation, up)

    def reference(self, s: ReferenceState, v: Values) -> Values:
        return {self.out: activated(v[self.x], self.activation) * (v[self.up] if self.up else 1)}

    @classmethod
    def cases(cls) -> dict[str, Case]:
        return {
            "swiglu": Case(cls.of(Value(1056), "silu", Value(1056))),
            "geglu": Case(cls.of(Value(96), "gelu", Value(96))),
            "relu2": Case(cls.of(Value(96), "relu2")),
            "times": Case(cls.of(Value(96), "linear", Value(96))),
        }
