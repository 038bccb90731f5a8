import os
from pathlib import Path

import pytest

if not any(Path(device).exists() for device in ("/dev/nvidiactl", "/dev/dxg")):
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this when it is first imported


@pytest.fixture(scope="session", autouse=True)
def mag_home(tmp_path_factory):
    """Keeps tests away from the user's settings, tuning and caches."""
    for name in [name for name in os.environ if name.startswith("MAG_")]:
        if not name.startswith("MAG_TEST_"):
            del os.environ[name]
    home = tmp_path_factory.mktemp("home")
    os.environ["MAG_HOME"] = str(home)
    return home


def pytest_runtest_setup(item):
    if item.get_closest_marker("amd") and not os.environ.get("MAG_TEST_AMD"):
        pytest.skip("takes minutes: set MAG_TEST_AMD=1")
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs an NVIDIA GPU")
