"""Screens drawn from fixed frames. MAG_TEST_ACCEPT=1 rewrites the snapshots: read the diff."""

import json
import os
import time
from dataclasses import replace
from pathlib import Path

import pytest

from mag.engine.commands import Limit, Load, Measure, Tune, Unload
from mag.errors import MagError
from mag.hardware import PassedOver
from mag.hardware.usable import Obstacle
from mag.library import STARTER
from mag.tui.app import Workbench
from mag.tui.frame import Connect, Disconnect, Installed, LogEntry, Page, RunBench
from mag.tui.screens.view import TABS
from mag.tui.widgets.limits import stops
from tests.support.frames import FRAMES, GIB, MODEL, SESSIONS, FixedSource, frame, screen_text

SNAPSHOTS = Path(__file__).parent / "snapshots"
SMALL, WIDE = (80, 24), (160, 48)
TYPED = {"depth": "64,128", "sessions": "1", "tokens": "256"}


async def look(shown, *keys, size=SMALL, **options):
    app = Workbench(FixedSource(shown), **options)
    async with app.run_test(size=size) as pilot:
        await pilot.press(*keys)
        await settle(pilot)
        return screen_text(app)


@pytest.fixture(autouse=True)
def utc(monkeypatch):
    monkeypatch.setattr(time, "localtime", time.gmtime)


SCREENS = [
    *((state, state, "", SMALL) for state in FRAMES),
    ("busy_wide", "busy", "", WIDE),
    ("throttled_wide", "throttled", ["tab"], WIDE),
    *((tab, "busy", str(n), SMALL) for n, tab in enumerate(TABS[1:], 2)),
    *((f"{tab}_wide", "busy", str(n), WIDE) for n, tab in enumerate(TABS[1:], 2)),
    ("help", "busy", "?", SMALL),
    ("quit", "busy", "q", SMALL),
    ("crowded_wide", "crowded", "", WIDE),
    ("crowded_table", "crowded", "z", SMALL),
    ("crowded_bench", "crowded", "4", SMALL),
    ("crowded_models", "crowded", "5", SMALL),
    ("personal_bench", "personal", "4", SMALL),
    ("personal_models", "personal", "5", SMALL),
]


@pytest.mark.parametrize("colour", [True, False], ids=["colour", "no_colour"])
@pytest.mark.parametrize(("name", "state", "keys", "size"), SCREENS, ids=[s[0] for s in SCREENS])
async def test_snapshot(name, state, keys, size, colour, monkeypatch):
    """One text serves both ways, since no state may show by its colour alone."""
    monkeypatch.delenv("NO_COLOR", raising=False)
    if not colour:
        monkeypatch.setenv("NO_COLOR", "1")
    app, path = Workbench(FixedSource(FRAMES[state])), SNAPSHOTS / f"{name}.txt"
    async with app.run_test(size=size) as pilot:
        await pilot.press(*keys)
        await settle(pilot)
        drawn, strips = screen_text(app), app.screen._compositor.render_strips()
    if os.environ.get("MAG_TEST_ACCEPT") and colour:
        path.write_text(drawn, encoding="utf-8")
    assert drawn == path.read_text(encoding="utf-8")
    inks = {part.style.color for strip in strips for part in strip if part.style} - {None}
    assert any(len(set(ink.triplet or [0])) > 1 for ink in inks) == colour


async def test_an_ascii_terminal_gets_only_ascii():
    app = Workbench(FixedSource(FRAMES["busy"]), ascii_only=True)
    async with app.run_test(size=SMALL) as pilot:
        await pilot.pause()
        drawn = screen_text(app)
    assert drawn.isascii() and "> coder        * decode" in drawn


async def test_markup_and_escape_codes_show_as_text():
    hostile = replace(
        SESSIONS[0], agent="[/x]\x1b[2J\nb", output="[red]a[/] $b \x1b]0;t\x07 漢字", parts=()
    )
    drawn = await look(frame(MODEL, sessions=(hostile,)), "x", size=WIDE)
    assert "\x1b" not in drawn and "\x07" not in drawn
    assert "[red]a[/] $b ␛]0;t␇ 漢字" in drawn and "request of [/x]␛[2J b?" in drawn


async def test_a_terminal_that_is_too_small_is_told_until_it_grows():
    app = Workbench(FixedSource(FRAMES["busy"]))
    async with app.run_test(size=(40, 8)) as pilot:
        await pilot.pause()
        assert "too small" in screen_text(app)
        await pilot.resize_terminal(*SMALL)
        await pilot.pause()
        assert screen_text(app) == (SNAPSHOTS / "busy.txt").read_text(encoding="utf-8")


async def test_the_cursor_stays_with_its_session_and_in_view():
    many = tuple(replace(SESSIONS[0], id=str(n), agent=f"agent{n}") for n in range(30))
    source = FixedSource(frame(MODEL, sessions=many))
    app = Workbench(source)
    async with app.run_test(size=SMALL) as pilot:
        await pilot.press("pagedown", "j", "down", "k")
        source.frame = frame(MODEL, sessions=many[3:])
        await app.poll_once()
        await pilot.pause()
        assert "\u203a agent11" in screen_text(app) and "of 27" in screen_text(app)


async def test_a_filter_takes_letters_that_are_keys_and_escape_clears_it():
    drawn = await look(FRAMES["busy"], *"/docs", "enter")
    assert "\u203a docs" in drawn and "reviewer" not in drawn
    assert "No session matches" in await look(FRAMES["busy"], *"/q2")
    assert "reviewer" in await look(FRAMES["busy"], *"/docs", "enter", "escape")


@pytest.mark.parametrize(
    ("state", "keys", "commands"),
    [
        ("no_model", "d", [Load(STARTER)]),
        ("failed", "l", [Load(MODEL.id)]),
        ("ready", "dlpx", []),
        ("busy", "xn", []),
        ("busy", ["tab", "left", "tab", "tab", "left"], [Limit(95.0), Limit(power=575.0)]),
        ("throttled", ["shift+tab", "right", "o"], [Limit(memory=30.5 * GIB), Limit(memory="off")]),
        ("busy", ["L", *"0", "enter", "backspace", *"40", "enter"], [Limit(40.0)]),
        ("busy", "2m", [Measure()]),
        ("ready", ["4", "r", *"64,128", "enter"], [RunBench("speed", TYPED)]),
        ("ready", ["4", "r", *"deep", "enter", "escape"], []),
        ("busy", ["4", "r", "enter", "n"], []),
        ("busy", ["5", "u", "j", "enter"], [Unload(MODEL.id), Load("example/Small-2B:Q8_0")]),
        ("no_model", ["5", "enter", "d", *"a/b", "enter"], [Load(STARTER), Load("a/b")]),
        ("downloading", "5x", [Unload(MODEL.id)]),
        ("busy", ["6", "u", "j", "u", "enter", "y"], [Disconnect("codex"), Connect("hermes")]),
        ("busy", "3sr", [Tune("stop"), Tune("redo")]),
        ("busy", ["3", "ctrl+p", *"stop tun", "wait", "enter"], [Tune("stop")]),
    ],
)
async def test_keys_send_only_what_applies(state, keys, commands):
    app = Workbench(FixedSource(FRAMES[state]))
    async with app.run_test(size=SMALL) as pilot:
        for key in keys:
            await (pilot.press(key) if key != "wait" else until(pilot, "tuning  (s)", "(r)"))
            await settle(pilot)
    assert app.source.sent == commands


async def until(pilot, shown, gone):
    while shown not in screen_text(pilot.app) or gone in screen_text(pilot.app):
        await pilot.pause(0.05)


async def settle(pilot):
    await pilot.pause()
    if sending := [worker for worker in pilot.app.workers if worker.group == "send"]:
        await pilot.app.workers.wait_for_complete(sending)
    before = None
    while before != (before := screen_text(pilot.app)) or not before.splitlines()[-1]:
        await pilot.pause(0.03)  # the footer is rebuilt over several turns of the loop


async def test_a_lost_server_is_shown_until_it_answers_again():
    source = FixedSource(FRAMES["busy"])
    app = Workbench(source)

    def refuse(topic):
        raise MagError("no server answers")

    async with app.run_test(size=SMALL) as pilot:
        source.read = refuse
        await app.poll_once()
        await pilot.pause()
        assert "no server answers" in screen_text(app)
        del source.read
        await app.poll_once()
        await pilot.pause()
        assert "138 tok/s" in screen_text(app)


@pytest.mark.parametrize("key", "457")
async def test_names_from_files_and_servers_show_as_text(key):
    hostile, shown = "[/x]\x1b[2J", FRAMES["busy"]
    run = shown.page.bench.runs[0]
    benches = replace(
        shown.page.bench, runs=(replace(run, setup=replace(run.setup, model="[b]\x1b[2J")),)
    )
    page = Page(benches, (Installed(hostile, 1),), None, (), (LogEntry(0, "error", hostile),))
    drawn = await look(replace(shown, page=page), key)
    assert "]␛[2J" in drawn and "\x1b" not in drawn


@pytest.mark.parametrize("state", ["no_model", "busy"])
async def test_every_screen_survives_every_size(state):
    app = Workbench(FixedSource(FRAMES[state]))
    async with app.run_test(size=SMALL) as pilot:
        for size in ((60, 20), (140, 20), (5, 3), (250, 70)):
            await pilot.resize_terminal(*size)
            for n, tab in enumerate(TABS, 1):
                await pilot.press("escape", str(n))
                assert size[0] < 60 or f"[{n} {tab.title()}]" in screen_text(app)


async def test_marked_runs_are_compared_and_exported_without_losing_a_file(tmp_path):
    path = tmp_path / "runs.json"
    path.write_text("mine")
    app = Workbench(FixedSource(FRAMES["ready"]))
    async with app.run_test(size=SMALL) as pilot:
        await pilot.press("4")
        await settle(pilot)
        assert "-20%" in screen_text(app)
        await pilot.press("j", "j", "space", "k", "k")
        assert "-60%" in screen_text(app) and "-20%" not in screen_text(app)
        for answer in "ny":
            assert path.read_text() == "mine"
            await pilot.press("e")
            app.screen.query_one("Input").value = str(path)
            await pilot.press("enter", answer)
    assert [run["id"] for run in json.loads(path.read_text())] == ["9000.0", "1000.0"]


async def test_the_log_narrows_to_trouble_or_to_words():
    trouble = await look(FRAMES["busy"], "7", "w")
    assert "a constraint failed" in trouble and "91288" not in trouble
    found = await look(FRAMES["busy"], "7", *"/912", "enter")
    assert "91288" in found and "a constraint failed" not in found


async def test_a_card_of_any_backend_is_shown_as_the_gpu_that_it_is():
    busy = FRAMES["busy"]
    (first,), reading = busy.machine.gpus, replace(busy.readings.gpus[0], celsius=51)
    arc = replace(first, index=1, name="Arc B580", driver="Mesa 26.2")
    arc = replace(arc, device="vulkan:0", power_limit_watts=190)
    shown = replace(
        busy,
        snapshot=replace(busy.snapshot, device="vulkan:0"),
        machine=replace(busy.machine, gpus=(first, arc)),
        readings=replace(busy.readings, gpus=(*busy.readings.gpus, reading)),
    )
    main, hardware = await look(shown), await look(shown, "2", size=WIDE)
    assert all(words in main for words in ("GPU1  Arc B580", "51°C", "Memory GPU1"))
    assert "5090" not in main and stops("power", shown)[-1] == 190
    assert all(words in hardware for words in ("Arc B580 · vulkan:0", "Mesa 26.2"))


async def test_a_gpu_that_is_not_used_is_named_and_its_fix_is_a_key_away():
    fix = "update the NVIDIA driver to 580 or later, or install a build of torch for CUDA 12"
    card = PassedOver("RTX 5090 (cuda:0)", Obstacle("the driver runs only 12.8", fix))
    shown = replace(FRAMES["busy"], machine=replace(FRAMES["busy"].machine, passed_over=(card,)))
    assert "Not used (2 says why, and the fix): RTX 5090" in await look(shown)
    for size in (SMALL, WIDE):
        left = [
            line.split("│")[1]
            for line in (await look(shown, "2", size=size)).split("\n")[3:8]
            if "│" in line
        ]
        assert str(card) in " ".join(" ".join(left).split())
