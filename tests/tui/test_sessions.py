"""The sessions table with a team's worth of rows, and the screens of one who is not the owner."""

import re
from dataclasses import replace

import pytest

from mag.tui.app import Workbench
from tests.support.frames import FRAMES, FixedSource, screen_text
from tests.tui.test_screens import SMALL, look, settle

CROWD = FRAMES["crowded"]


def rows(drawn):
    return re.findall(r"^│ [\u203a ] \S+ +\w+ +[●◐○‖·✗] (\w+)", drawn, re.MULTILINE)


def cursor(drawn):
    return re.search(r"\u203a (\S+)", drawn)[1]


async def test_running_sessions_come_before_idle_ones_that_began_earlier():
    states = rows(await look(CROWD, "z"))
    assert states[:5] == ["decode", "prefill", "decode", "queued", "paused"]
    assert set(states[5:]) == {"idle"} and len(states) == 18


async def test_keys_and_clicks_sort_and_the_cursor_stays_on_its_session():
    def contexts():
        return [float(size) for size in re.findall(r"([\d.]+)k +\d+%", screen_text(app))]

    app = Workbench(FixedSource(CROWD))
    async with app.run_test(size=SMALL) as pilot:
        await pilot.press("z", "j")
        await settle(pilot)
        chosen = cursor(screen_text(app))
        await pilot.press("s")
        assert "▼CONTEXT" in screen_text(app) and contexts() == sorted(contexts(), reverse=True)
        await pilot.press("S")
        assert "▲CONTEXT" in screen_text(app) and contexts() == sorted(contexts())
        await pilot.click(offset=(screen_text(app).splitlines()[3].index("PERSON"), 3))
        await settle(pilot)
        assert "PERSON▲" in screen_text(app) and cursor(screen_text(app)) == chosen
        await pilot.press("home")
        name = screen_text(app).splitlines()[6].split()[1]
        await pilot.click(offset=(10, 6))
        await settle(pilot)
        assert cursor(screen_text(app)) == name != chosen


async def test_the_cursor_goes_with_a_session_that_ends_and_drops_down():
    source = FixedSource(CROWD)
    app = Workbench(source)
    async with app.run_test(size=SMALL) as pilot:
        await pilot.press("j")
        chosen = cursor(screen_text(app))
        ended = [
            replace(s, state="resting") if s.agent == chosen else s for s in CROWD.snapshot.sessions
        ]
        source.frame = replace(CROWD, snapshot=replace(CROWD.snapshot, sessions=tuple(ended)))
        await app.poll_once()
        await settle(pilot)
        assert cursor(screen_text(app)) == chosen and rows(screen_text(app))[4] == "idle"


async def test_a_filter_finds_a_person():
    drawn = await look(CROWD, *"/ben", "enter", "z")
    assert len(rows(drawn)) == 18 and " ana " not in drawn and "of 20" in drawn


async def test_one_with_a_persons_key_is_offered_nothing_that_is_the_owners():
    app = Workbench(FixedSource(FRAMES["personal"]))
    async with app.run_test(size=SMALL) as pilot:
        for keys in (["tab", "left", "L"], "2m", "3sr", "4r", ["5", "u", "enter", "d"], "7w"):
            await pilot.press(*keys)
            await settle(pilot)
            assert len(app.screen_stack) == 1
        assert "This screen is for the server's owner." in screen_text(app)
    assert app.source.sent == []


async def test_sorting_shows_the_top_of_the_table_until_the_cursor_has_been_moved():
    by_context = sorted(CROWD.snapshot.sessions, key=lambda session: session.context_tokens)
    for keys, first in (("s", by_context[-1]), ("sS", by_context[0])):
        drawn = await look(CROWD, *keys)
        assert re.search(r" 1-\d+ of 60", drawn) and cursor(drawn) == first.agent


async def test_a_persons_name_takes_the_room_that_agents_names_leave():
    sessions = tuple(replace(s, person="nightly-ci") for s in CROWD.snapshot.sessions)
    drawn = await look(replace(CROWD, snapshot=replace(CROWD.snapshot, sessions=sessions)), "z")
    assert drawn.count(" nightly-ci ") == 18 and " claude-code56 " in drawn and "…" not in drawn


@pytest.mark.parametrize("screen", "23456789")
async def test_help_keeps_keys_and_meanings_in_their_columns(screen):
    drawn = await look(CROWD, screen, *["escape"] * (screen == "9"), "?", size=(80, 40))
    lines = re.findall(r"^.{2}│ (.{13})(.{59}) │", drawn.partition("Help")[2], re.MULTILINE)
    assert len(lines) > 4
    assert all(term.endswith(" ") and (words.strip() or not term.strip()) for term, words in lines)


async def test_help_offers_a_person_no_limits():
    assert "Type exact limits" in await look(CROWD, "5", "?")
    assert "limits" not in await look(FRAMES["personal"], "5", "?")


async def test_among_several_models_the_default_is_not_said_to_answer_unknown_names():
    assert "also answers requests that name no model." in await look(CROWD, "5")


async def test_closing_the_help_leaves_the_chats_keys_as_they_were():
    app = Workbench(FixedSource(CROWD))
    async with app.run_test(size=SMALL) as pilot:
        await pilot.press("9", "escape", "?", "escape", "5")
        await settle(pilot)
        assert "[5 Models]" in screen_text(app)
        await pilot.press("9", *"/help", "enter", "escape", "4", "2")
        await settle(pilot)
        assert "[9 Chat]" in screen_text(app) and "│ 42 " in screen_text(app)
