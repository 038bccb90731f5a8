"""The Triton backend, before it is opened."""

from __future__ import annotations

from typing import TYPE_CHECKING

from mag.errors import MagError
from mag.kernels.backends.spec import BackendSpec

if TYPE_CHECKING:
    from mag.kernels.runtime.backend import Activations, Backend


class TritonSpec(BackendSpec):
    """NVIDIA's and AMD's GPUs. Torch calls both `cuda`."""

    device = "cuda"
    numbered = splits = True
    packages = ("triton", "triton-windows", "cuda-bindings")

    def open(self, index: int, activations: Activations) -> Backend:
        _require_gpu(index)
        from mag.kernels.backends.triton.backend import TritonBackend

        return TritonBackend(index)

    def usable(self) -> list[str]:
        from mag.hardware import describe, usable_gpus

        return [gpu.device for gpu in usable_gpus(describe().gpus)]

    def undetected(self) -> list[str]:
        """NVML can be missing where CUDA works."""
        from mag.hardware import describe

        if describe().gpus:
            return []
        import torch

        return ["cuda:0"] if torch.cuda.is_available() else []


def _require_gpu(index: int) -> None:
    import torch

    from mag.hardware import PassedOver, describe, number_gpus_by_bus

    number_gpus_by_bus()  # or torch could mean another card by this number
    device, gpu = f"cuda:{index}", next((g for g in describe().gpus if g.index == index), None)
    if card := gpu and PassedOver.of(gpu):
        raise MagError(str(card))
    if not torch.backends.cuda.is_built():
        raise MagError(f"{device} needs a CUDA build of torch: install one, or use --device cpu")
    if gpu and not torch.cuda.is_available():
        raise MagError(
            f"torch cannot start {gpu.name} ({device}), though its driver answers: "
            "restart the machine or reinstall the driver, or use --device cpu"
        )
    if index >= (count := torch.cuda.device_count()):
        raise MagError(f"there is no {device}: {count} GPUs are visible; see `mag hardware`")


SPEC = TritonSpec()
