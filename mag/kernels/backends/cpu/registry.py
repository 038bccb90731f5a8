"""Where this backend's modules register, for each type of op, how it is launched and tuned."""

from collections.abc import Callable, Sequence
from typing import Any

from mag.kernels.backends.cpu.builder import Builder
from mag.kernels.backends.cpu.records import Record
from mag.kernels.ir.graph import Shape
from mag.kernels.ir.registry import OpRegistry
from mag.kernels.runtime.step import Config

LOWERINGS = OpRegistry[Callable[[Builder, Any], list[Record]]](__package__)
# Points of `Tiling` in c/launch.h, the default first.
CANDIDATES = OpRegistry[Callable[[Any, Shape], Sequence[Config]]](__package__, lambda *_: [{}])


def around(**choices: list[int]) -> list[Config]:
    """The first choice of each, and then that with one of them changed."""
    default = {name: values[0] for name, values in choices.items()}
    changes = [(i, name, v) for name, values in choices.items() for i, v in enumerate(values) if i]
    return [default, *(default | {name: value} for _, name, value in sorted(changes))]
