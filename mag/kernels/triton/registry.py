"""Where this backend's modules register, for each type of op, how it is launched and tuned."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from mag.kernels.graph import Shape
from mag.kernels.registry import OpRegistry
from mag.kernels.triton.launch import Card, Site
from mag.kernels.weights import KvType

Configs = Sequence[Mapping[str, int]]  # the default first

LOWERINGS = OpRegistry[Callable[[Any, Site], object]](__package__)
CANDIDATES = OpRegistry[Callable[[Any, Shape, KvType, Card], Configs]](__package__, lambda *_: [{}])
