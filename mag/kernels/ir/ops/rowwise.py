"""Whatever expressions can say of each row: norms, activations, gates, scales and sums."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Self

from mag.kernels.ir.ops.base import Case, Op, ReferenceState, Value, Values
from mag.kernels.ir.ops.examples import array, last_row, wide
from mag.kernels.ir.ops.expression import (
    ACTIVATIONS,
    Activation,
    Expression,
    exp,
    maximum,
    mean,
    minimum,
    read,
    rsqrt,
    sigmoid,
    tanh,
)
from mag.kernels.ir.ops.formula import Formula
from mag.kernels.ir.ops.norm import RMSNorm, random_norm
from mag.kernels.ir.weights import Weight


@dataclass(frozen=True, eq=False)
class RowWise(Op):
    """A formula in a kernel of its own, with an output for each of its results."""

    outs: tuple[Value, ...]  # several when fused
    formula: Formula

    tag = "row-wise"
    independent_rows = True

    @classmethod
    def of(cls, expression: Expression, *, wide: bool = False) -> Self:
        """It has the rows and columns of its widest value. `wide` keeps it in float32."""
        out = max(_values(expression), key=lambda value: value.width).like(wide=wide)
        return cls((out,), Formula.of(out.width, expression))

    @classmethod
    def rms_norm(cls, x: Value, norm: RMSNorm, *, wide: bool = False) -> Self:
        return cls.of(norm.of(read(x)), wide=wide)

    @classmethod
    def act_and_mul(cls, x: Value, activation: Activation, up: Value | None = None) -> Self:
        return cls.of(ACTIVATIONS[activation](read(x)) * (up or 1))

    @classmethod
    def residual_add(
        cls,
        residual: Value,
        x: Value,
        *,
        scale: float = 1.0,
        gate: Value | None = None,
        gain: Weight | None = None,
    ) -> Self:
        """(residual + x * scale * sigmoid(gate)) * gain"""
        added = read(x) * scale * (sigmoid(gate) if gate else 1)
        return cls.of((read(residual) + added) * (gain or 1), wide=True)

    @classmethod
    def softcap(cls, x: Value, limit: float) -> Self:
        return cls.of(limit * tanh(read(x) * (1 / limit)), wide=True)

    @property
    def result(self) -> Value:
        return self.outs[0]

    def reference(self, s: ReferenceState, v: Values) -> Values:
        return dict(zip(self.outs, self.formula.reference(s, v, self.result.width), strict=True))

    @classmethod
    def cases(cls) -> dict[str, Case]:
        centred = (x := read(wide(200)) + 1) - mean(x, 40)
        clamped = minimum(maximum(Value(200), -1), 0.5) / (1 + exp(wide(1)))
        layer_norm = centred * rsqrt(mean(centred * centred, 40) + 1e-5) * array(40) + array(200)
        return {
            "norm": Case(cls.rms_norm(wide(576), random_norm(576))),
            "norm-heads": Case(cls.rms_norm(Value(192), random_norm(64))),
            "norm-groups": Case(cls.rms_norm(wide(288), random_norm(288, group=96))),
            "swiglu": Case(cls.act_and_mul(Value(1056), "silu", Value(1056))),
            "geglu": Case(cls.act_and_mul(Value(96), "gelu", Value(96))),
            "relu2": Case(cls.act_and_mul(Value(96), "relu2")),
            "times": Case(cls.act_and_mul(Value(96), "linear", Value(96))),
            "add": Case(cls.residual_add(wide(96), Value(96), scale=0.22, gate=wide(1))),
            "add-gain": Case(cls.residual_add(wide(96), Value(96), gain=array(1))),
            "add-scaled": Case(cls((Value(96), wide(96)), sandwich(96))),
            "softcap": Case(cls.softcap(last_row(203), 1.5)),
            "every-function": Case(cls.of(layer_norm - clamped, wide=True)),
        }


def sandwich(width: int) -> Formula:
    """For cases: a normalised result is added to the residual stream, and the sum normalised."""
    added = (read(wide(width)) + random_norm(width).of(read(wide(width))) * 0.5) * array(1)
    return Formula.of(width, random_norm(width).of(added), added)


def _values(expression: Expression) -> list[Value]:
    met, seen = [expression], {expression}
    for each in met:
        met += [operand for operand in each.operands if operand not in seen]
        seen.update(each.operands)
    return [each.leaf for each in met if isinstance(each.leaf, Value)]
