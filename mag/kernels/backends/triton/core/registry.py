"""Where this backend's modules register, for each type of op, how it is launched and tuned."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from mag.kernels.backends.triton.core.launch import Card, Site
from mag.kernels.ir.graph import Shape
from mag.kernels.ir.registry import OpRegistry
from mag.kernels.ir.weights import KvType

Configs = Sequence[Mapping[str, int]]  # the default first

LOWERINGS = OpRegistry[Callable[[Any, Site], object]]("mag.kernels.backends.triton")
CANDIDATES = OpRegistry[Callable[[Any, Shape, KvType, Card], Configs]](
    "mag.kernels.backends.triton", lambda *_: [{}]
)
