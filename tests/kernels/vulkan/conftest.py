import pytest

from tests.support.backends import vulkan


@pytest.fixture(scope="session")
def backend():
    """Activations keep their 16 bits, so that limits are those of float16."""
    return vulkan()
