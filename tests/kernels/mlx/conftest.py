import pytest

from tests.support.forcing import keep_mlx_from_fusing

mx = pytest.importorskip("mlx.core")


@pytest.fixture(scope="session", autouse=True)
def traced_but_not_fused():
    keep_mlx_from_fusing()


@pytest.fixture(scope="session")
def backend(traced_but_not_fused):
    """Its steps are compiled, as on a Mac. Its numbers are float32, so that bounds are tight."""
    from mag.kernels.backends.mlx.backend import MlxBackend

    return MlxBackend(dtype=mx.float32, compiled=True)
