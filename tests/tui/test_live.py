"""Real keys against a real engine, in this process and over HTTP."""

import asyncio

import pytest

from mag import library
from mag.engine import Engine, EngineOptions, Finished, Request
from mag.engine.commands import Pause
from mag.errors import MagError
from mag.server import ServerOptions, ServerThread
from mag.tui.app import Workbench
from mag.tui.source import Client, HttpSource, LocalSource
from tests.support.frames import screen_text
from tests.support.models import tiny_model

CONTEXT = 1 << 18  # room for a reply that outlasts any test


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return library.resolve(str(tiny_model(tmp_path_factory.mktemp("model"), context=CONTEXT)))


@pytest.fixture
def engine(model):
    with Engine(EngineOptions(device="cpu", tune=False)) as engine:
        engine.add_model(model)
        yield engine


@pytest.fixture(params=["local", "http"])
def source(request, engine):
    if request.param == "local":
        yield LocalSource(engine, "http://127.0.0.1:10100")
        return
    server = ServerThread(engine, ServerOptions(port=0))
    server.start()
    yield HttpSource(Client(server.url))
    server.stop()


def endless_reply(engine, agent):
    events = []
    engine.submit(Request(engine.model().id, [1, 2, 3], agent=agent, feed_seed=0), events.extend)
    return events


async def see(pilot, words):
    async with asyncio.timeout(120):
        while words not in screen_text(pilot.app):
            await pilot.app.poll_once()
            await pilot.pause(0.05)


async def test_pause_resume_and_cancel_reach_the_engine(engine, source):
    async with Workbench(source).run_test(size=(80, 24)) as pilot:
        await pilot.press("l")
        await see(pilot, "serving")
        events = endless_reply(engine, "coder")
        await see(pilot, "● decode")
        await pilot.press("p")
        await see(pilot, "‖ paused")
        assert [session.state for session in engine.snapshot.sessions] == ["paused"]
        await pilot.press("p")
        await see(pilot, "● decode")
        await pilot.press("x", "y")
        await see(pilot, "cancelled")
    assert isinstance(events[-1], Finished) and events[-1].reason == "cancelled"


async def test_quitting_asks_first_only_if_it_would_cut_off_a_request(engine, source):
    app = Workbench(source)
    async with app.run_test(size=(80, 24)) as pilot:
        endless_reply(engine, "coder")
        await see(pilot, "● decode")
        await pilot.press("q")
        if source.owns_server:
            await see(pilot, "cuts off 1 running request")
            await pilot.press("n")
            assert app.return_value is None
            await pilot.press("ctrl+c", "y")
    assert app.return_value is True


def test_a_refused_command_gives_the_engines_reason(source):
    with pytest.raises(MagError, match="nobody"):
        source.send(Pause("nobody"))


async def test_tuning_starts_and_stops_from_its_screen(engine):
    async with Workbench(LocalSource(engine, "")).run_test(size=(80, 24)) as pilot:
        await pilot.press("3")
        await see(pilot, "Press s to start")
        await pilot.press("s")
        await see(pilot, "r redo")
        await pilot.press("s")
        await see(pilot, "tuning is stopped")
        assert not engine.snapshot.models[0].tuning_enabled
