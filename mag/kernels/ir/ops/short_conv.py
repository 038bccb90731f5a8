"""The short causal convolution of recurrent layers: as an op, and as a part that other ops hold."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, Self

from mag.kernels.ir.ops.base import Case, Op, OpPart, ReferenceState, Value, Values
from mag.kernels.ir.ops.examples import array, wide
from mag.kernels.ir.weights import Weight

if TYPE_CHECKING:
    import torch

CONV_RING = 4  # inputs that a convolution keeps: position p is in row p % CONV_RING


@dataclass(frozen=True)
class CausalConv1d(OpPart):
    """A causal depthwise convolution. Inputs before position 0 are zero, whatever its state is."""

    weight: Weight  # float32 [width, taps], oldest tap first; taps <= CONV_RING
    bias: Weight | None = None  # float32 [width]
    activation: Literal["linear", "silu"] = "silu"
    dilation: int = 1  # positions from tap to tap, and a factor on the rows of its ring

    tag = "conv1d"

    @property
    def span(self) -> int:
        """How far back its oldest tap is."""
        return (self.weight.shape[1] - 1) * self.dilation


def conv_states(conv: CausalConv1d | None) -> dict[object, tuple[int, ...]]:
    return {conv: (CONV_RING * conv.dilation, conv.weight.shape[0])} if conv else {}


def convolved(s: ReferenceState, x: torch.Tensor, conv: CausalConv1d | None) -> torch.Tensor:
    import torch

    if conv is None:
        return x
    taps, kept = s.read(conv.weight), conv.span
    window = torch.cat([s.tensors.get(conv, x.new_zeros(kept, x.shape[1])), x])
    s.tensors[conv] = window[len(x) :]
    y = (window.unfold(0, kept + 1, 1)[..., :: conv.dilation] * taps).sum(-1)
    y = y + s.read(conv.bias) if conv.bias else y
    return y * y.sigmoid() if conv.activation == "silu" else y


def random_conv(width: int, taps: int = 4, **options: Any) -> CausalConv1d:
    return CausalConv1d(array(width, taps, spread=0.5), **options)


@dataclass(frozen=True, eq=False)
class ShortConv(Op):
    """conv(x) * gate, for a `CausalConv1d` that is fused into no other op."""

    out: Value
    x: Value
    conv: CausalConv1d
    gate: Value | None = None

    tag = "short-conv"

    @classmethod
    def of(
        cls, x: Value, conv: CausalConv1d, gate: Value | None = None, *, wide: bool = False
    ) -> Self:
        return cls(x.like(wide=wide), x, conv, gate)

    @property
    def fusable(self) -> bool:
        """Whether it is the kind that a recurrence's kernels can take in."""
        return not self.gate and self.conv.activation == "silu" and self.conv.dilation == 1

    @property
    def states(self) -> dict[object, tuple[int, ...]]:
        return conv_states(self.conv)

    def reference(self, s: ReferenceState, v: Values) -> Values:
        return {self.out: convolved(s, v[self.x], self.conv) * (v[self.gate] if self.gate else 1)}

    @classmethod
    def cases(cls) -> dict[str, Case]:
        unbent = random_conv(96, 3, activation="linear")
        return {
            "conv": Case(cls.of(Value(160), random_conv(160))),
            "conv-bias": Case(cls.of(Value(96), random_conv(96, bias=array(96)))),
            "conv-dilated": Case(cls.of(Value(160), random_conv(160, dilation=3))),
            "conv-narrow": Case(cls.of(wide(3), random_conv(3, 3, activation="linear"), wide=True)),
            "conv-gated": Case(cls.of(Value(96), unbent, Value(96))),
        }
