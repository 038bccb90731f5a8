"""Declares a CUDA C kernel's arguments in C++, and packs their values to match.

As for Triton, an argument with an upper-case name is compiled in, and so is None:

    a number                      static constexpr int
    a formula's Code              a struct with its function, for `cuda/formula.cuh`
    a tuple of numbers            Ints<...>
    a mapping, or a dataclass     a struct of such constants, in upper case
    None                          Nothing

Any other is a field of 8 bytes: a `Pointer`, an int or a float. A mapping is a nested struct, and a
list of mappings that read alike is an array.
"""

from __future__ import annotations

import struct
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

from mag.kernels.ir import ops

_TYPES = {"fp16": "half", "bf16": "bfloat", "fp32": "float", "i32": "int", "i64": "i64"}


@dataclass(frozen=True)
class Pointer:
    """A device address as a kernel's argument."""

    address: int
    element: str  # Triton's name of the type


class Constants:
    """A mapping of constants as text, which those that many launches have keep."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._text = " ".join(_constant(name.upper(), value) for name, value in values.items())

    def __repr__(self) -> str:
        return self._text


class CudaVariant(NamedTuple):
    """All that a compiled CUDA C kernel depends on. It crosses to compiler processes."""

    name: str  # of its file in `cuda/`, which defines `run(arguments)`
    declarations: str
    threads: int
    blocks: int  # that a processor must have registers for
    cluster: int
    shared_bytes: int
    registers: int = 0  # of a thread at most, in place of `blocks`
    eager: bool = False  # the next kernel may start at once, and not only when the inputs are ready

    @property
    def source(self) -> str:
        bounds = f"__launch_bounds__({self.threads}, {self.blocks})"
        bounds = f"__maxnreg__({self.registers})" if self.registers else bounds
        cluster = f" __cluster_dims__({self.cluster}, 1, 1)" if self.cluster > 1 else ""
        return (
            f'constexpr int THREADS = {self.threads};\n#include "{self.name}.cu"\n'
            f"struct Arguments {{{self.declarations}}};\nKERNEL({self.name}, {bounds}{cluster})"
            f" {{ {'launch_dependents(); ' * self.eager}run(arguments); }}\n"
        )


@dataclass(frozen=True)
class CudaLaunch:
    """A call of a CUDA C kernel. Each of them calls `await_inputs`."""

    variant: CudaVariant
    grid: tuple[int, int, int]
    arguments: bytes
    early: bool  # it may start while the launch before it runs
    aside: int = 0  # as of a `KernelLaunch`

    @property
    def parameters(self) -> list[bytes]:
        return [self.arguments]


def declared(arguments: Mapping[str, Any], packed: bytearray, depth: int = 0) -> str:
    """The body of their struct. Their values are added to `packed`."""
    members = []
    for name, value in arguments.items():
        if name.isupper():
            members.append(_constant(name, value))
        elif value is None:
            members.append(f"static constexpr Nothing {name}{{}};")
        elif isinstance(value, Mapping):
            body = declared(value, packed, depth + 1)
            members.append(f"struct {name}_{depth} {{{body}}} {name};")
        elif isinstance(value, list):
            (body,) = {declared(item, packed, depth + 1) for item in value}
            members.append(f"struct {name}_t {{{body}}} {name}[{len(value)}];")
        elif isinstance(value, Pointer):
            members.append(f"{_TYPES[value.element]} *{name};")
            packed += struct.pack("Q", value.address)
        else:
            kind = type(value).__name__
            members.append(f"alignas(8) {kind} {name};")
            packed += struct.pack(f"{kind[0]}4x", value)
    return "\n".join(members)


def _constant(name: str, value: Any) -> str:
    if isinstance(value, int):
        return f"static constexpr int {name} = {int(value)};"
    if value is None:
        return f"using {name} = Nothing;"
    if isinstance(value, ops.Code):
        return f"struct {name} {{{_generated(value)}}};"
    if isinstance(value, tuple):
        return f"using {name} = Ints<{', '.join(map(str, value))}>;"
    if not isinstance(value, Mapping | Constants):  # a dataclass's strings are labels
        value = {key: field for key, field in vars(value).items() if not isinstance(field, str)}
    return f"struct {name} {{{value if isinstance(value, Constants) else Constants(value)}}};"


@cache
def _generated(code: ops.Code) -> str:
    """`mean(i, x)` gives mean number i, of which x is one term."""
    operands, means = code.given - len(code.numbers), 0
    registers = [*(f"in[{i}]" for i in range(operands)), *(f"{n!r}f" for n in code.numbers)]
    for function, first, second in code.instructions:
        if function == "mean":
            registers.append(f"mean({means}, r{first})")
            means += 1
        else:
            registers.append(f"functions::{function}(r{first}, r{second})")
    lines = [f"[[maybe_unused]] const float r{i} = {each};" for i, each in enumerate(registers)]
    lines += [f"out[{i}] = r{result};" for i, result in enumerate(code.results)]
    sizes = {"OPERANDS": operands, "RESULTS": len(code.results), "MEANS": means, "RUN": code.run}
    head = "template <class Mean> static DEVICE void of(const float *in, float *out, Mean mean)"
    return "\n".join([*map(_constant, sizes, sizes.values()), head, "{", *lines, "}"])


def operand_list(formula: ops.Formula) -> dict[str, Any] | None:
    """Its `operands`, as `cuda/formula.cuh` takes them."""
    operands, code = (*formula.weights, *formula.values), formula.code
    periods, listed = code.weight_periods + code.value_periods, None
    for i in reversed(range(len(operands))):
        own = {"at": operands[i], "REGISTER": 2 + i, "PERIOD": periods[i]}
        listed = own | {"WEIGHT": i < len(formula.weights), "operands": listed}
    return listed


def epilogue_of(formula: ops.Formula) -> dict[str, Any]:
    return {"EPILOGUE": formula.code, "operands": operand_list(formula)}
