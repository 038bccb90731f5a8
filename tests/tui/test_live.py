"""Real keys against a real engine, over HTTP."""

import asyncio
import contextlib
import re

import pytest

from mag import bench, library, paths
from mag.engine import Engine, EngineOptions, Finished, Request
from mag.engine.commands import Cancel, Pause
from mag.errors import MagError
from mag.server import ServerOptions, ServerThread
from mag.settings import Settings
from mag.tui import fit
from mag.tui.app import Workbench
from mag.tui.client import ControlClient
from mag.tui.frame import RunBench
from mag.tui.host import Host
from mag.tui.routes import routes
from mag.tui.screens.view import TABS
from mag.tui.source import HttpSource
from tests.support.frames import screen_text
from tests.support.models import tiny_model
from tests.support.processes import mag

CONTEXT = 1 << 18  # room for a reply that outlasts any test


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return library.resolve(str(tiny_model(tmp_path_factory.mktemp("model"), context=CONTEXT)))


@pytest.fixture
def engine(model):
    with Engine(EngineOptions(device="cpu", tune=False)) as engine:
        engine.add_model(model)
        yield engine


@pytest.fixture
def source(engine):
    host = Host(engine)
    with (
        contextlib.closing(host),
        ServerThread(engine, ServerOptions(port=0, api_key="k"), routes(host)) as server,
    ):
        yield HttpSource(ControlClient(server.url, "k"))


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


@pytest.mark.parametrize(
    ("keys", "outcome"),
    [(["enter"], "leave"), (["ctrl+c"], "leave"), (["s"], "stop"), (["escape", "s"], None)],
)
async def test_quitting_offers_to_leave_the_server_running(engine, source, keys, outcome):
    source.owns_server = True
    app = Workbench(source)
    async with app.run_test(size=(80, 24)) as pilot:
        endless_reply(engine, "coder")
        await see(pilot, "● decode")
        await pilot.press("q")
        await see(pilot, "cuts off 1 running request")
        await pilot.press(*keys)
    assert app.return_value == outcome


async def test_a_workbench_that_attached_quits_without_asking(source):
    app = Workbench(source)
    async with app.run_test(size=(80, 24)) as pilot:
        await pilot.press("q")
    assert app.return_value == "leave"


def test_a_refused_command_gives_the_engines_reason(source):
    with pytest.raises(MagError, match="nobody"):
        source.send(Pause("nobody"))


async def test_tuning_starts_and_stops_from_its_screen(engine, source, tmp_path, monkeypatch):
    monkeypatch.setattr(paths, "data_dir", lambda: tmp_path)  # where no tuning has ended yet
    async with Workbench(source).run_test(size=(80, 24)) as pilot:
        endless_reply(engine, "coder")  # or a tiny model's tuning could end between two keys
        await see(pilot, "decode")
        await pilot.press("3")
        for words, enabled in (("s start", False), ("s stop", True), ("s start", False)):
            await see(pilot, words)
            assert engine.snapshot.models[0].tuning_enabled == enabled
            await pilot.press("s")
        engine.command(Cancel(engine.snapshot.sessions[0].id))
        await see(pilot, "r redo")


async def test_a_slider_throttles_the_engine_and_says_so(engine, source):
    async with Workbench(source).run_test(size=(80, 24)) as pilot:
        endless_reply(engine, "coder")
        await pilot.press("tab", "shift+left", "left", "left", "right")
        await see(pilot, "Held back by the compute limit: resting 30% of the time.")
        assert engine.snapshot.limits.compute == 70
        await pilot.press("o")
        await see(pilot, "No limit is set.")
        await pilot.press("escape", "L", "shift+tab", *"1MiB", "enter")
        await see(pilot, "No limit is set.")
        while not any("too low" in note.message for note in pilot.app._notifications):
            await pilot.pause(0.05)
    assert (engine.snapshot.limits.compute, engine.snapshot.limits.memory) == (100, None)


async def test_a_tried_prompt_streams_in_its_own_row_and_reaches_the_log(engine, source):
    async with Workbench(source).run_test(size=(80, 24)) as pilot:
        await pilot.press("t", *"hi q1", "enter")
        await see(pilot, "workbench · turn 1")
        await see(pilot, "say ")
        [session] = engine.snapshot.sessions
        engine.command(Cancel(session.id))
        await pilot.press("7")
        await see(pilot, f"workbench: {session.prompt_tokens} tokens in")


async def test_a_model_is_opened_by_path_and_unloaded(engine, source, tmp_path):
    other = tiny_model(tmp_path, "granitemoe")
    async with Workbench(source).run_test(size=(80, 24)) as pilot:
        await pilot.press("5", "d")
        await see(pilot, "enter gets it")
        pilot.app.screen.query_one("Input").value = str(other)
        await pilot.press("enter")
        await see(pilot, "● loaded, default")
        assert engine.model().path == other
        await pilot.press("u")
        await see(pilot, "○ default")
        assert engine.snapshot.memory.weights == 0


async def test_the_models_screen_has_the_figures_of_mag_models(engine, source):
    _, plan, found = fit.assess(Settings(device="cpu"))
    listed = next(listing for listing in found.listings if listing.name == "lfm2.5-1.2b:Q4_K_M")
    async with Workbench(source).run_test(size=(100, 60)) as pilot:
        await pilot.press("5")
        await see(pilot, "for 1 agent at 32,768 tokens")
        rows = {line.split()[1]: line for line in screen_text(pilot.app).splitlines()[4:-9]}
    cells = fit.fits(listed, plan), fit.memory(listed)
    assert all(f" {cell} " in rows["lfm2.5-1.2b"] for cell in cells)
    assert re.search(r" ~[\d,.]+ │$", rows["lfm2.5-1.2b"])  # from a bandwidth that is measured anew
    assert "tiny-llama" in rows["\u203a"] and " yes " in rows["\u203a"]


async def test_a_person_sees_their_own_sessions_and_no_error_on_any_screen(engine, own_home):
    key = mag("keys", "add", "ana").stdout.strip()
    options = ServerOptions(port=0)
    with (
        contextlib.closing(Host(engine)) as host,
        ServerThread(engine, options, routes(host)) as at,
    ):
        endless_reply(engine, "owners-agent")
        async with Workbench(HttpSource(ControlClient(at.url, key))).run_test(
            size=(80, 24)
        ) as pilot:
            await pilot.press("t", *"hi", "enter")
            await see(pilot, "● decode")
            assert "Sessions of ana" in screen_text(pilot.app)
            assert "owners-agent" not in screen_text(pilot.app)
            await pilot.press("x", "y")
            await see(pilot, "cancelled")
            for number in range(1, len(TABS) + 1):
                await pilot.press("escape", str(number))
                await pilot.app.poll_once()
                assert not pilot.app.frame.problem and not pilot.app._notifications


async def test_an_agent_is_connected_and_disconnected(source, tmp_path, monkeypatch):
    monkeypatch.setenv("CODEX_HOME", str(tmp_path))
    async with Workbench(source).run_test(size=(80, 24)) as pilot:
        await pilot.press("6")
        await see(pilot, "codex")
        await pilot.press("j", "enter")
        await see(pilot, "the default of codex?")
        await pilot.press("y")
        await see(pilot, "● connected")
        assert source.client.url in (tmp_path / "config.toml").read_text()
        await pilot.press("u")
        await see(pilot, "Press enter to make mag its default")
        assert not (tmp_path / "config.toml").exists()


async def test_a_benchmark_runs_is_cancelled_and_is_exported(source, tmp_path, own_home):
    async with Workbench(source).run_test(size=(80, 24)) as pilot:
        await pilot.press("4")
        await see(pilot, "r run")
        await pilot.press("r", *"16,32", "tab", "2", "tab", "4", "enter")
        await see(pilot, "e export")
        [run] = bench.history()
        assert [(row["depth"], row["sessions"]) for row in run.rows] == [(16, 2), (32, 2)]
        await pilot.press("e")
        await see(pilot, "enter saves")
        pilot.app.screen.query_one("Input").value = str(tmp_path / "run.md")
        await pilot.press("enter")
        await see(pilot, "r run")
        assert (tmp_path / "run.md").read_text() == bench.to_markdown([run])
        await pilot.press("r", "tab", "tab", *"250000", "enter")
        await see(pilot, "x cancel")
        with pytest.raises(MagError, match="running already"):
            source.send(RunBench("speed"))
        await pilot.press("x")
        await see(pilot, "r run")


async def test_the_hardware_screen_measures_bandwidth(engine, source):
    async with Workbench(source).run_test(size=(160, 48)) as pilot:
        await pilot.press("2", "m")
        await see(pilot, "measured, reading")
        assert engine.snapshot.bandwidths.ram > 1e8 and "free of" in screen_text(pilot.app)
