"""Writes a formula as Slang, in a namespace that `formula.slang` completes."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from functools import cache

from mag.kernels.backends.vulkan.site import Piece
from mag.kernels.ir.ops import Code, Formula, Value
from mag.kernels.ir.ops.formula import arity

_OPERATORS = {"add": "+", "subtract": "-", "multiply": "*", "divide": "/"}


def formula(name: str, of: Formula, width: int, outs: Sequence[Value | None] = ()) -> Piece:
    """Its `store` writes each result that has one of `outs`."""
    given = {
        **{f"{name}_w{i}": weight for i, weight in enumerate(of.weights)},
        **{f"{name}_v{i}": value for i, value in enumerate(of.values)},
        **{f"{name}_y{i}": out for i, out in enumerate(outs) if out},
    }
    width = width if of.values or outs else 0  # so that more products share a kernel
    return Piece(_code(name, of.code, width, tuple(i for i, out in enumerate(outs) if out)), given)


@cache
def _code(name: str, code: Code, width: int, stored: tuple[int, ...]) -> str:
    registers = [
        "product",
        "up",
        *(
            f"args.{name}_w{i}[column{f' % {period}' if period else ''}]"
            for i, period in enumerate(code.weight_periods)
        ),
        *(
            f"float(args.{name}_v{i}[{'row' if period else 'row * WIDTH + column'}])"
            for i, period in enumerate(code.value_periods)
        ),
        *(f"asfloat(0x{struct.pack('>f', number).hex()}u)" for number in code.numbers),
    ]
    means = 0
    for function, a, b in code.instructions:
        if function == "mean":
            registers.append(f"terms.means[{means}]; terms.summed[{means}] = r{a}")
            means += 1
        elif function in _OPERATORS:
            registers.append(f"r{a} {_OPERATORS[function]} r{b}")
        else:
            registers.append(f"{function}({', '.join([f'r{a}', f'r{b}'][: arity(function)])})")
    room, count = max(means, 1), len(code.results)
    return "\n".join(
        [
            f"namespace {name} {{",
            f"static const int WIDTH = {width}, MEANS = {means}, RUN = {code.run or 1};",
            f"struct Terms {{ float means[{room}], summed[{room}], results[{count}]; }}",
            "void evaluate(int row, int column, float product, float up, inout Terms terms) {",
            *(f"    float r{i} = {text};" for i, text in enumerate(registers)),
            *(f"    terms.results[{i}] = r{result};" for i, result in enumerate(code.results)),
            "}",
            "void store(int row, int column, Terms terms) {",
            *(
                f"    put(args.{name}_y{i}, row * WIDTH + column, terms.results[{i}]);"
                for i in stored
            ),
            "}",
            '#include "formula.slang"',
            "}",
        ]
    )
