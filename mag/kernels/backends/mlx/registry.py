"""Where this backend's modules register, for each type of op, the function that traces it."""

from collections.abc import Callable
from typing import Any

from mag.kernels.backends.mlx.step import MlxStep
from mag.kernels.ir.registry import OpRegistry

LOWERINGS = OpRegistry[Callable[[MlxStep, Any], None]](__package__)
