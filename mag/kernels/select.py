"""Chooses the backend that `--device` asks for."""

import re
from typing import Any

import torch

from mag.errors import MagError
from mag.kernels.backend import Activations, Backend


def open_backend(device: str = "auto", activations: Activations = "auto") -> Backend[Any]:
    if device == "auto":
        device = "cuda:0" if torch.cuda.is_available() else "cpu"
    if device == "cpu":
        from mag.kernels.cpu.backend import CpuBackend

        return CpuBackend(activations)
    match = re.fullmatch(r"cuda(?::(\d+))?", device)
    if not match:
        raise MagError(f"unknown device {device!r}: use auto, cpu or cuda:N")
    index, count = int(match[1] or 0), torch.cuda.device_count()
    if not torch.backends.cuda.is_built():
        raise MagError(f"{device} needs a CUDA build of torch: install one, or use --device cpu")
    if index >= count:
        raise MagError(f"there is no {device}: {count} GPUs are visible; see `mag hardware`")
    from mag.kernels.triton.backend import TritonBackend

    return TritonBackend(index)
