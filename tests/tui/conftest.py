import asyncio

import pytest
from textual._context import active_app
from textual.screen import ModalScreen


def _at_rest(app):
    if not (app.is_running and app.screen_stack):
        return True
    screen = app.screen
    nodes = [app, *screen.walk_children(with_self=True)]
    if any(node.message_queue_size or not node._is_mounted for node in nodes[1:]):
        return False
    unfocused = isinstance(screen, ModalScreen) and screen.query("Input") and not screen.focused
    return len(nodes) > 2 and not app.message_queue_size and not unfocused


@pytest.fixture(autouse=True)
def quick_keys(monkeypatch):
    """Pilot waits for the whole process to go idle, which one with a busy engine never does.

    This waits for the screen's messages instead, which pass from queue to queue in a few turns.
    """

    async def turn(*_, **__):
        app, quiet = active_app.get(), 0
        while quiet < 6:
            await asyncio.sleep(0.001)
            quiet = quiet + 1 if _at_rest(app) else 0

    monkeypatch.setattr("textual.app.wait_for_idle", turn)
    monkeypatch.setattr("textual.pilot.wait_for_idle", turn)
