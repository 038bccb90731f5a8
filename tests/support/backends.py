"""Any backend that this machine can run, by a test's name for it."""

import os
from dataclasses import replace

import pytest

from mag.kernels.backends.cpu.backend import CpuBackend

VULKAN = pytest.param("vulkan", marks=pytest.mark.vulkan)
VULKAN_WHOLE = pytest.mark.vulkan(whole=True)


def vulkan(activations="f16", **lesser):
    """The first Vulkan device, or one like it that offers less."""
    from mag.kernels.backends.vulkan.backend import VulkanBackend
    from mag.kernels.backends.vulkan.driver.adapters import adapters

    return VulkanBackend(replace(adapters()[0], **lesser), 0, activations)


def opened(where):
    """All but "cpu" hold a `half` in float16."""
    if where == "cpu":
        return CpuBackend("f16", threads=1)
    if where == "vulkan":
        return vulkan()
    if where == "mlx":
        mx = pytest.importorskip("mlx.core")
        from mag.kernels.backends.mlx.backend import MlxBackend

        return MlxBackend(dtype=mx.float16)
    pytest.importorskip("triton")
    from mag.kernels.backends.triton.backend import TritonBackend
    from tests.support.triton import Interpreted

    if where == "gpu":
        return TritonBackend(0)
    if os.environ.get("TRITON_INTERPRET") != "1":
        pytest.skip("with a GPU, kernels run for real")
    return Interpreted(cuda_c=where == "emulator")
