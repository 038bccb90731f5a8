import ctypes
from pathlib import Path

import pytest

mx = pytest.importorskip("mlx.core")


@pytest.fixture(scope="session", autouse=True)
def traced_but_not_fused():
    """On a CPU, each fused kernel costs MLX seconds of g++. Only C++ can set this mode."""
    if not mx.metal.is_available():
        library, no_fuse = ctypes.CDLL(Path(mx.__file__).parent / "lib/libmlx.so"), 2
        library._ZN3mlx4core16set_compile_modeENS0_11CompileModeE(no_fuse)


@pytest.fixture(scope="session")
def backend(traced_but_not_fused):
    """Its steps are compiled, as on a Mac. Its numbers are float32, so that bounds are tight."""
    from mag.kernels.backends.mlx.backend import MlxBackend

    return MlxBackend(dtype=mx.float32, compiled=True)
