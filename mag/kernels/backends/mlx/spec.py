"""The MLX backend, before it is opened."""

from __future__ import annotations

from importlib.util import find_spec
from typing import TYPE_CHECKING

from mag.errors import MagError
from mag.kernels.backends.spec import BackendSpec

if TYPE_CHECKING:
    from mag.kernels.ir.weights import Layout
    from mag.kernels.runtime.backend import Activations, Backend

_UNKNOWN_GROWTH = 1.5  # bits a weight, for a layout that stands for a file that is not here


class MlxSpec(BackendSpec):
    """Metal on Apple Silicon, whose GPU shares the host's memory."""

    device = "mlx"
    packages = ("mlx",)

    def open(self, index: int, activations: Activations) -> Backend:
        if not find_spec("mlx"):
            raise MagError(
                "MLX is missing: `pip install mlx` (on Linux, 'mlx[cpu]'), or use --device cpu"
            )
        from mag.kernels.backends.mlx.backend import MlxBackend

        return MlxBackend()

    def usable(self) -> list[str]:
        from mag.hardware import apple_silicon

        return [self.device] if apple_silicon() else []

    def bits_per_weight(self, layout: Layout) -> float:
        from mag.kernels.backends.mlx import sizes
        from mag.kernels.ir.weights import WEIGHT_LAYOUTS

        if layout not in WEIGHT_LAYOUTS:
            return layout.bits_per_weight + _UNKNOWN_GROWTH
        return sizes.bits_per_weight(layout)


SPEC = MlxSpec()
