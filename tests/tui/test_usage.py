"""The Usage screen, from a real file of history."""

from dataclasses import replace
from datetime import datetime

import pytest

from mag.history.record import RequestRecord
from mag.history.report import Report, Sums
from mag.history.store import HistoryStore, history_file
from mag.tui import usage
from mag.tui.app import Workbench
from mag.tui.client import ControlClient
from mag.tui.frame import Page
from mag.tui.screens.view import TABS
from mag.tui.source import HttpSource
from tests.support.frames import FRAMES, FixedSource, screen_text
from tests.support.history import reports
from tests.support.people import add_person
from tests.support.serving import real_server
from tests.tui.test_screens import settle

KEY = str(TABS.index("usage") + 1)


async def look(shown, *keys, size=(80, 24)):
    app = Workbench(FixedSource(replace(FRAMES["ready"], page=Page(usage=shown))))
    async with app.run_test(size=size) as pilot:
        await pilot.press(KEY, *keys)
        await settle(pilot)
        return screen_text(app)


def cells(drawn, name):
    return next(line.split()[2:-1] for line in drawn.splitlines() if line.startswith(f"│ {name} "))


async def test_keys_choose_the_rows_the_time_and_the_plot():
    today, _, month = shown = reports()
    drawn = await look(shown)
    assert cells(drawn, "ana")[0] == str(month.rows["person"][0].requests)
    assert "0%" in cells(drawn, "cy") and "Wh" in cells(drawn, "total")
    assert "changed prompt" in drawn and "03-02" in drawn and "█" in drawn
    drawn = await look(shown, "b", "t", "p", "p")
    assert "[agent]" in drawn and "[today]" in drawn and "Cache share by day" in drawn
    assert cells(drawn, "total")[0] == str(today.total.requests)


async def test_the_bars_are_titled_with_what_they_show():
    assert "TOKENS IN" in await look(reports(), size=(160, 48))
    assert "TOKENS OUT" in await look(reports(), "p", size=(160, 48))


async def test_many_rows_scroll_above_their_total_and_names_stay_text():
    senders = tuple((f"p{n}", f"[/x]\x1b[2J{n}") for n in range(60))
    shown = reports(senders=senders, metered=False)
    drawn = await look(shown, "b", "pagedown")
    assert "11-" in drawn and "of 60" in drawn and cells(drawn, "total") and "[/x]␛[2J" in drawn
    assert "ENERGY" not in drawn and "energy n/a" in drawn


@pytest.mark.parametrize("size", [(60, 20), (80, 24), (160, 48)])
async def test_an_empty_history_says_so(size):
    assert "No requests" in await look((Report(),) * 3, "b", "p", size=size)


def test_a_plot_starts_at_zero_and_keeps_the_days_without_requests():
    days = [Sums("2026-02-27", prompt_tokens=800), Sums("2026-03-01", prompt_tokens=1)]
    assert usage.chart(usage.PROMPT, usage.every_day(days, 9), 3, 2) == ["█  ", "█ ▁"]


def test_an_attached_workbench_gets_its_own_person_s_usage(own_home):
    key = add_person("ana")
    HistoryStore(history_file()).add([RequestRecord(datetime.now().timestamp(), "key 2", "bo")], {})
    with real_server() as server:
        own, owner = (HttpSource(ControlClient(server.url, k)).read("usage") for k in (key, None))
    assert [each.total.requests for each in own.page.usage] == [0, 0, 0]
    assert owner.page.usage[-1].rows["person"][0].name == "bo"
