"""Expressions over a row's numbers. Backends generate their code, so a new one needs no kernel.

    gate = read(x)
    swish = gate * sigmoid(1.702 * gate) * (read(up) + 1)

A value of width 1 stands for each of a row's columns. A weight is a vector of float32, which is
repeated along the row. Arithmetic is in float32, and every function hands a NaN on.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from mag.kernels.ir.ops.base import Value
from mag.kernels.ir.weights import Weight

Function = Literal[
    "add", "subtract", "multiply", "divide", "maximum", "minimum", "exp", "sigmoid", "rsqrt", "mean"
]


@dataclass(frozen=True, eq=False)
class Expression:
    """A function of its operands, or with none a leaf: a value, weight, number or product."""

    function: Function | None
    operands: tuple[Expression, ...] = ()
    leaf: Value | Weight | float | int | None = None  # an int numbers a product
    run: int = 0  # of a mean

    def __add__(self, other: Operand) -> Expression:
        return _apply("add", self, other)

    def __sub__(self, other: Operand) -> Expression:
        return _apply("subtract", self, other)

    def __rsub__(self, other: Operand) -> Expression:
        return _apply("subtract", other, self)

    def __mul__(self, other: Operand) -> Expression:
        return self if other == 1 else _apply("multiply", self, other)

    def __truediv__(self, other: Operand) -> Expression:
        return _apply("divide", self, other)

    __radd__, __rmul__ = __add__, __mul__


Operand = Expression | Value | Weight | float

# In a product's epilogue: its own sum, and that of its up matrix.
PRODUCT, UP = Expression(None, leaf=0), Expression(None, leaf=1)


def read(operand: Operand) -> Expression:
    if isinstance(operand, Expression):
        return operand
    return Expression(None, leaf=float(operand) if isinstance(operand, int | float) else operand)


def _apply(function: Function, *operands: Operand) -> Expression:
    return Expression(function, tuple(map(read, operands)))


def maximum(x: Operand, y: Operand) -> Expression:
    return _apply("maximum", x, y)


def minimum(x: Operand, y: Operand) -> Expression:
    return _apply("minimum", x, y)


def exp(x: Operand) -> Expression:
    return _apply("exp", x)


def sigmoid(x: Operand) -> Expression:
    return _apply("sigmoid", x)


def rsqrt(x: Operand) -> Expression:
    return _apply("rsqrt", x)


def mean(x: Operand, run: int) -> Expression:
    """Over each `run` adjacent columns. All the means of one op have the same."""
    return Expression("mean", (read(x),), run=run)


def tanh(x: Expression) -> Expression:
    return 2 * sigmoid(2 * x) - 1


Activation = Literal["linear", "silu", "gelu", "relu2"]

ACTIVATIONS: dict[Activation, Callable[[Expression], Expression]] = {
    "linear": lambda x: x,
    "silu": lambda x: x * sigmoid(x),
    "gelu": lambda x: x * sigmoid(x * (1.5957691216057308 + 0.07135481627260025 * (x * x))),  # tanh
    "relu2": lambda x: maximum(x, 0) * x,
}
