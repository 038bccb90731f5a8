"""Any backend that this machine can run, by a test's name for it."""

import os

import pytest

from mag.kernels.backends.cpu.backend import CpuBackend


def opened(where):
    """All but "cpu" hold a `half` in float16."""
    if where == "cpu":
        return CpuBackend("f16", threads=1)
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
