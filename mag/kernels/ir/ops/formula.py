"""Expressions as a backend takes them: a list of instructions, and the operands that it reads."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import astuple, dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

from mag.kernels.ir.ops.base import OpPart, ReferenceState, Value, Values
from mag.kernels.ir.ops.expression import PRODUCT, UP, Expression, Function, read
from mag.kernels.ir.weights import Weight

if TYPE_CHECKING:
    import torch

T = TypeVar("T")
MOST_REGISTERS = 96


@dataclass(frozen=True)
class Code:
    """All that a generated kernel depends on.

    Each register is written once. They hold the two products, the weights, the values, the numbers,
    and then each instruction's result. A function of one operand has it as its second too.
    """

    weight_periods: tuple[int, ...]  # in columns; 0 for an operand that spans the row
    value_periods: tuple[int, ...]
    numbers: tuple[float, ...]
    functions: tuple[Function, ...]
    firsts: tuple[int, ...]
    seconds: tuple[int, ...]
    results: tuple[int, ...]
    run: int  # of its means, or 0

    def __repr__(self) -> str:
        return "code" + hashlib.sha256(repr(astuple(self)).encode()).hexdigest()[:16]

    @property
    def instructions(self) -> list[tuple[Function, int, int]]:
        return list(zip(self.functions, self.firsts, self.seconds, strict=True))

    @property
    def given(self) -> int:
        """The registers before the instructions' results."""
        return 2 + len(self.weight_periods) + len(self.value_periods) + len(self.numbers)

    @property
    def outline(self) -> str:
        """For a description, which leaves numbers out."""
        steps = (f"{function[:3]}{a}.{b}" for function, a, b in self.instructions)
        return ",".join([*steps, *map(str, (*self.results, self.run))])


@dataclass(frozen=True)
class Formula(OpPart):
    """One or more expressions over rows of one width, with what they have in common done once."""

    code: Code
    weights: tuple[Weight, ...] = ()
    values: tuple[Value, ...] = ()

    tag = "formula"

    @classmethod
    def of(cls, width: int, *results: Expression) -> Formula:
        nodes: dict[tuple[Any, ...], int] = {}  # in the order in which they can be worked out
        seen: dict[Expression, int] = {}
        runs = set()

        def number(e: Expression) -> int:
            if e not in seen:
                runs.add(e.run)
                key = (
                    (e.function, *map(number, e.operands)) if e.function else (type(e.leaf), e.leaf)
                )
                seen[e] = nodes.setdefault(key, len(nodes))
            return seen[e]

        *_, ends = number(PRODUCT), number(UP), [number(result) for result in results]
        weights, values, numbers = (
            [key for key in nodes if key[0] is kind] for kind in (Weight, Value, float)
        )
        steps = [key for key in nodes if isinstance(key[0], str)]
        order = [(int, 0), (int, 1), *weights, *values, *numbers, *steps]
        register = {nodes[key]: place for place, key in enumerate(order)}
        sizes = [w.size for _, w in weights], [v.width for _, v in values]
        if len(runs - {0}) > 1 or any(n and width % n for n in (*runs, *sizes[0])):
            raise ValueError(f"runs of {runs} or weights of {sizes[0]} do not tile {width} columns")
        if not set(sizes[1]) <= {1, width} or len(order) > MOST_REGISTERS:
            raise ValueError(f"values of {sizes[1]} columns, or too long an expression")
        code = Code(
            tuple(size % width for size in sizes[0]),
            tuple(size % width for size in sizes[1]),
            tuple(leaf for _, leaf in numbers),
            tuple(step[0] for step in steps),
            tuple(register[step[1]] for step in steps),
            tuple(register[step[-1]] for step in steps),
            tuple(register[end] for end in ends),
            max(runs),
        )
        return cls(code, tuple(w for _, w in weights), tuple(v for _, v in values))

    @cached_property
    def spanning(self) -> list[Value]:
        """Its values that have a number for each column."""
        return [
            v for v, period in zip(self.values, self.code.value_periods, strict=True) if not period
        ]

    def evaluate(
        self,
        apply: Callable[[Function, T, T], T],
        operand: Callable[[Any], T],
        products: Sequence[T] = (),
    ) -> list[T]:
        """Its results, in any kind of array."""
        registers: list[Any] = [*products, None, None][:2]
        registers += map(operand, (*self.weights, *self.values, *self.code.numbers))
        for function, first, second in self.code.instructions:
            registers.append(apply(function, registers[first], registers[second]))
        return [registers[result] for result in self.code.results]

    def expressions(
        self, given: Mapping[Value, Expression] = {}, products: Sequence[Expression] = (PRODUCT, UP)
    ) -> list[Expression]:
        """Its results, with other expressions in the place of some values, or of the products."""

        def apply(function: Function, x: Expression, y: Expression) -> Expression:
            return Expression(function, (x, y), run=self.code.run * (function == "mean"))

        return self.evaluate(apply, lambda it: given.get(it) or read(it), products)

    def reference(
        self,
        s: ReferenceState,
        v: Values,
        width: int,
        products: Sequence[torch.Tensor] = (),
        first: int = 0,
    ) -> list[torch.Tensor]:
        """For `width` columns, which meet its weights from column `first` on."""
        import torch

        def operand(it: Weight | Value | float) -> torch.Tensor:
            if isinstance(it, Weight):
                return s.read(it)[torch.arange(first, first + width, device=s.device) % it.size]
            return v[it] if isinstance(it, Value) else torch.tensor(it, device=s.device)

        def apply(function: Function, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
            if function == "mean":
                runs: torch.Tensor = x.expand(*x.shape[:-1], width).unflatten(
                    -1, (-1, self.code.run)
                )
                return runs.mean(-1).repeat_interleave(self.code.run, -1)
            result: torch.Tensor = getattr(torch, function)(*(x, y)[: arity(function)])
            return result

        return self.evaluate(apply, operand, products)


def arity(function: Function) -> int:
    return 1 if function in ("exp", "sigmoid", "rsqrt", "mean") else 2


UNCHANGED = Formula.of(1, PRODUCT)  # the epilogue of a plain product


def faint(normal: Values, *epilogues: Formula) -> Values:
    """Inputs for a check, so small that they hide no mistake in a product that is added to them."""
    return {v: (normal[v] / 32).half().float() for each in epilogues for v in each.spanning}
