"""Chooses the backend that `--device` asks for, and what runs graphs on it."""

from __future__ import annotations

import re
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import torch

from mag.errors import MagError
from mag.hardware import PassedOver, apple_silicon, describe, number_gpus_by_bus, usable_gpus
from mag.kernels.ir.graph import Graph
from mag.kernels.runtime.backend import Activations, Backend
from mag.kernels.runtime.executor import Executor, Weights

if TYPE_CHECKING:
    from mag.kernels.checks.harness import Harness


def default_device() -> str:
    """What `auto` stands for."""
    if apple_silicon():
        return "mlx"
    if gpus := describe().gpus:
        return next((f"cuda:{gpu.index}" for gpu in usable_gpus(gpus)), "cpu")
    return "cuda:0" if torch.cuda.is_available() else "cpu"  # NVML can be missing where CUDA works


def open_backend(device: str = "auto", activations: Activations = "auto") -> Backend[Any]:
    if device == "auto":
        device = default_device()
    if device == "cpu":
        from mag.kernels.backends.cpu.backend import CpuBackend

        return CpuBackend(activations)
    if device == "mlx":
        if not find_spec("mlx"):
            raise MagError(
                "MLX is missing: `pip install mlx` (on Linux, 'mlx[cpu]'), or use --device cpu"
            )
        from mag.kernels.backends.mlx.backend import MlxBackend

        return MlxBackend()
    match = re.fullmatch(r"cuda(?::(\d+))?", device)
    if not match:
        raise MagError(f"unknown device {device!r}: use auto, cpu, mlx or cuda:N")
    index = int(match[1] or 0)
    _require_gpu(index)
    from mag.kernels.backends.triton.backend import TritonBackend

    return TritonBackend(index)


def _require_gpu(index: int) -> None:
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


def executor_for(backend: Backend[Any], graph: Graph, weights: Weights, **options: Any) -> Executor:
    """`options` are those of `Executor`."""
    if backend.name == "mlx":
        from mag.kernels.backends.mlx.executor import MlxExecutor

        return MlxExecutor(backend, graph, weights, **options)
    return Executor(backend, graph, weights, **options)


def harness_type(backend: Backend[Any]) -> type[Harness]:
    from mag.kernels.checks.harness import Harness  # which imports this module

    if backend.name == "mlx":
        from mag.kernels.backends.mlx.harness import MlxHarness

        return MlxHarness
    return Harness
