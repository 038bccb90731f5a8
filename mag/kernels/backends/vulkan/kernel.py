"""A kernel's text, and one dispatch of it with its arguments."""

from __future__ import annotations

import struct
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from mag.kernels.backends.vulkan.driver.adapters import Adapter
from mag.kernels.backends.vulkan.packing import BAND
from mag.kernels.ir import control

_CODES = {"int": "i", "float": "f"}  # any other type is an address
_ENUMS = {"PLAN": control.PlanField, "BATCH": control.BatchField, "SESSION": control.SessionField}
_NUMBERS = "PAGE_TOKENS ROW_FIELDS SESSION_FIELDS MAX_STOPS PREVIOUS NOTHING NOT_FINITE"


class Kernel(NamedTuple):
    """All that a pipeline depends on."""

    name: str  # of its file in `shaders/`
    threads: int
    subgroup: int
    constants: tuple[tuple[str, int], ...]
    parameters: tuple[tuple[str, str], ...]  # (name, type) of `args`, with addresses first
    generated: str = ""  # code that comes before its file

    @property
    def layout(self) -> struct.Struct:
        return _layout(self.parameters)

    def source(self, adapter: Adapter) -> str:
        """Arguments that do not fit the push constants are behind an address in them."""
        fields = " ".join(f"{kind} {name};" for name, kind in self.parameters)
        if self.layout.size <= adapter.push_bytes:
            arguments = "[[vk::push_constant]] ConstantBuffer<Args> args;"
        else:
            arguments = (
                "struct Pushed { Args* all; }\n"
                "[[vk::push_constant]] ConstantBuffer<Pushed> pushed;\n#define args pushed.all[0]"
            )
        modes = "".join(
            f"OpCapability {mode.split()[0]}; OpExecutionMode __entryPoint {mode}; "
            for mode in adapter.float_modes
        )
        own = {"THREADS": self.threads, "SUBGROUP": self.subgroup, **dict(self.constants)}
        return "\n".join(
            [
                _shared_constants(),
                defines(own),
                f"#define FLOAT_MODES {f'spirv_asm {{ {modes} }}' if modes else ''}",
                f"struct Args {{ {fields} }}",
                arguments,
                '#include "common.slang"',
                self.generated,
                f'#include "{self.name}.slang"\n',
            ]
        )


@dataclass(frozen=True)
class Dispatch:
    """One launch."""

    kernel: Kernel
    grid: tuple[int, int, int]
    arguments: bytes
    beside: bool = False  # it needs nothing of the dispatch before, so no barrier comes between
    flops: float = 0.0  # of its op, in the op's last dispatch


def defines(constants: Mapping[str, object]) -> str:
    return "\n".join(f"#define {name} ({value})" for name, value in constants.items())


def is_address(kind: str) -> bool:
    return kind not in _CODES


@cache
def _layout(parameters: tuple[tuple[str, str], ...]) -> struct.Struct:
    codes = "".join(_CODES.get(kind, "Q") for _, kind in parameters)
    return struct.Struct(f"<{codes}{-struct.calcsize('<' + codes) % 8}x")


@cache
def _shared_constants() -> str:
    fields = {f"{table}_{f.name}": f.value for table, enum in _ENUMS.items() for f in enum}
    numbers = {name: getattr(control, name) for name in _NUMBERS.split()}
    return defines({**fields, **numbers, "BAND": BAND})
