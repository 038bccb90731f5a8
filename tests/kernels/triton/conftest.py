import os

import pytest

pytest.importorskip("triton")


@pytest.fixture(scope="session")
def gpu():
    from mag.kernels.backends.triton.backend import TritonBackend

    backend = TritonBackend(0)
    yield backend
    backend.close()


@pytest.fixture(scope="session")
def interpreter():
    from tests.support.triton import Interpreted

    if os.environ.get("TRITON_INTERPRET") != "1":
        pytest.skip("with a GPU, kernels run for real")
    return Interpreted()
