import pytest
from huggingface_hub import constants

from mag.agents import AGENTS
from mag.system.folders import HAS_SYMLINKS
from tests.support.homes import make_home
from tests.upgrade import homes


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    """The home that 0.1.0 left, for this process and for those that it starts."""
    if not HAS_SYMLINKS:
        pytest.skip("0.1.0 did not run on Windows")
    make_home((root := tmp_path / "home") / "mag")
    homes.unpack(root, tmp_path)
    for name in (*(agent.variable for agent in AGENTS), "OLLAMA_MODELS", "LLAMA_CACHE"):
        monkeypatch.delenv(name, raising=False)
    for name, value in homes.environment(root).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(root / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    return root
