"""A formula as MLX's own operations, which `mx.compile` fuses."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

import mlx.core as mx

from mag.kernels.backends.mlx.step import MlxStep
from mag.kernels.ir import ops
from mag.kernels.ir.ops.expression import Expression
from mag.kernels.ir.ops.formula import arity
from mag.kernels.ir.weights import Weight


def evaluate(
    s: MlxStep,
    formula: ops.Formula,
    width: int,
    products: Sequence[mx.array] = (),
    experts: mx.array | None = None,
) -> list[mx.array]:
    """A product that is left as it is keeps its type. All else is in float32.

    `experts` has each row's, where weights run over all the experts' columns.
    """
    if products and not formula.code.functions:
        return [products[0]]

    def runs(x: Expression) -> mx.array:
        whole = mx.broadcast_to(of(x), (*of(x).shape[:-1], width))
        return mx.unflatten(whole, -1, (-1, formula.code.run))

    @cache
    def of(e: Expression) -> mx.array:
        match e:
            case Expression(leaf=ops.Value() as value):
                return s[value]
            case Expression(leaf=Weight() as weight) if experts is not None:
                return s.array(weight)[
                    (experts[..., None] * width + mx.arange(width)) % weight.size
                ]
            case Expression(leaf=Weight(size=size) as weight):
                whole = size in (1, width)
                return s.array(weight) if whole else mx.tile(s.array(weight), width // size)
            case Expression(leaf=float(number)):
                return mx.array(number)
            case Expression(leaf=int(number)):
                return products[number].astype(mx.float32)
            case Expression("multiply", (x, Expression(leaf=Weight() as gains))) if (
                norm := _rms_norm(x)
            ) and gains.size == formula.code.run:
                return mx.fast.rms_norm(runs(norm[0]), s.array(gains), norm[1]).flatten(-2)
            case _ if norm := _rms_norm(e):
                return mx.fast.rms_norm(runs(norm[0]), None, norm[1]).flatten(-2)
            case Expression("mean", (x, *_)):
                return mx.repeat(runs(x).mean(-1), formula.code.run, -1)
        assert e.function
        result: mx.array = getattr(mx, e.function)(*map(of, e.operands[: arity(e.function)]))
        return result

    results = [of(expression) for expression in formula.expressions()]
    of.cache_clear()  # it is in a cycle, and would hold its arrays until that is collected
    return results


def _rms_norm(e: Expression) -> tuple[Expression, float] | None:
    """The x and eps of x * rsqrt(mean(x * x) + eps), for which MLX has one kernel."""
    match e:
        case Expression("multiply", (x, Expression("rsqrt", (Expression("add", (m, eps)), *_)))):
            squared = m.operands[0] if m.function == "mean" else m
            fits = squared is not m and (squared.function, *squared.operands) == ("multiply", x, x)
            if fits and isinstance(eps.leaf, float):
                return x, eps.leaf
    return None
