import pytest

from mag.engine import Engine, EngineOptions
from mag.library import LocalModel
from tests.support.models import tiny_model


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"), "qwen35moe", context=4096)


@pytest.fixture(scope="module")
def engine(model):
    with Engine(EngineOptions("cpu", sessions=4, tune=False, disk=0)) as engine:
        engine.add_model(LocalModel("tiny", model))
        yield engine


@pytest.fixture(autouse=True)
def results(tmp_path, monkeypatch):
    """Each test has its own history, and its agents' tools answer at once."""
    monkeypatch.setattr("mag.paths.bench_dir", lambda: tmp_path / "runs")
    monkeypatch.setattr("mag.bench.agents.PAUSE_SECONDS", (0, 0))
    return tmp_path / "runs"
