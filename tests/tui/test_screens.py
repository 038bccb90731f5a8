"""Screens drawn from fixed frames. MAG_TEST_ACCEPT=1 rewrites the snapshots: read the diff."""

import os
from dataclasses import replace
from pathlib import Path

import pytest

from mag.engine.commands import Load, Tune
from mag.errors import MagError
from mag.library import STARTER
from mag.tui.app import Workbench
from tests.support.frames import FRAMES, MODEL, SESSIONS, FixedSource, frame, screen_text

SNAPSHOTS = Path(__file__).parent / "snapshots"
SMALL, WIDE = (80, 24), (160, 48)


async def look(shown, *keys, size=SMALL, **options):
    app = Workbench(FixedSource(shown), **options)
    async with app.run_test(size=size) as pilot:
        await pilot.press(*keys)
        await pilot.pause()
        return screen_text(app)


@pytest.mark.parametrize(
    ("name", "state", "keys", "size"),
    [
        *((state, state, "", SMALL) for state in FRAMES),
        ("busy_wide", "busy", "", WIDE),
        ("hardware", "busy", "2", SMALL),
        ("tuning", "busy", "3", SMALL),
        ("help", "busy", "?", SMALL),
    ],
)
async def test_snapshot(name, state, keys, size):
    drawn, path = await look(FRAMES[state], *keys, size=size), SNAPSHOTS / f"{name}.txt"
    if os.environ.get("MAG_TEST_ACCEPT"):
        path.write_text(drawn, encoding="utf-8")
    assert drawn == path.read_text(encoding="utf-8")


async def test_without_colour_nothing_is_lost(monkeypatch):
    monkeypatch.setenv("NO_COLOR", "1")
    assert await look(FRAMES["busy"]) == (SNAPSHOTS / "busy.txt").read_text(encoding="utf-8")


async def test_an_ascii_terminal_gets_only_ascii():
    app = Workbench(FixedSource(FRAMES["busy"]), ascii_only=True)
    async with app.run_test(size=SMALL) as pilot:
        await pilot.pause()
        drawn = screen_text(app)
    assert drawn.isascii() and "> coder        * decode" in drawn


async def test_markup_and_escape_codes_show_as_text():
    hostile = replace(SESSIONS[0], agent="[/x]\x1b[2J\nb", output="[red]a[/] $b \x1b]0;t\x07 漢字")
    drawn = await look(frame(MODEL, sessions=(hostile,)), "x")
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
        ("busy", "3sr", [Tune("stop"), Tune("redo")]),
        ("busy", ["3", "ctrl+p", *"stop tun", "wait", "enter"], [Tune("stop")]),
    ],
)
async def test_keys_send_only_what_applies(state, keys, commands):
    app = Workbench(FixedSource(FRAMES[state]))
    async with app.run_test(size=SMALL) as pilot:
        for key in keys:
            await (pilot.press(key) if key != "wait" else until(pilot, "key: s", "key: r"))
            await settle(pilot)
    assert app.source.sent == commands


async def until(pilot, shown, gone):
    while shown not in screen_text(pilot.app) or gone in screen_text(pilot.app):
        await pilot.pause(0.05)


async def settle(pilot):
    await pilot.pause()
    if sending := [worker for worker in pilot.app.workers if worker.group == "send"]:
        await pilot.app.workers.wait_for_complete(sending)


async def test_a_lost_server_is_shown_until_it_answers_again():
    source = FixedSource(FRAMES["busy"])
    app = Workbench(source)

    def refuse():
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
