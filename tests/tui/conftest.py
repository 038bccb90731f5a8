import asyncio

import pytest


@pytest.fixture(autouse=True)
def quick_keys(monkeypatch):
    """Pilot waits for the whole process to go idle, which one with a busy engine never does."""

    async def turn(*_, **__):
        await asyncio.sleep(0.01)

    monkeypatch.setattr("textual.app.wait_for_idle", turn)
    monkeypatch.setattr("textual.pilot.wait_for_idle", turn)
