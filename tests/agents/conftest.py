import pytest

from mag.agents import AGENTS


@pytest.fixture(autouse=True)
def home(tmp_path, own_home, monkeypatch):
    """An empty home, so that no test can touch the user's agents or reach their server."""
    folder = tmp_path / "home"
    folder.mkdir()
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(folder))
    monkeypatch.delenv("LOCALAPPDATA", raising=False)
    monkeypatch.setenv("MAG_PORT", "0")
    for agent in AGENTS:
        monkeypatch.delenv(agent.variable, raising=False)
    return folder
