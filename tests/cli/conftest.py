import pytest

from tests.support.models import tiny_model


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(autouse=True)
def empty_hub(tmp_path, monkeypatch):
    """No model is installed, none can be fetched, and no command can reach a user's server."""
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("MAG_DEVICE", "cpu")
    monkeypatch.setenv("MAG_PORT", "0")
