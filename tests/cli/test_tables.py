"""`mag status`, `mag ps` and `mag models` for a team, on a terminal of 80 columns."""

import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest

from mag import settings
from mag.cli import listing, models, running
from mag.cli.status import _print_status
from mag.library import catalog
from mag.tui import fit
from tests.support.frames import FRAMES, MODEL

CROWD = FRAMES["crowded"]


@pytest.fixture
def printed(capsys, monkeypatch):
    """Runs a function as on that terminal, and gives its paragraphs, each as lines."""

    def run(function, *arguments):
        monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
        function(*arguments)
        return [part.splitlines() for part in capsys.readouterr().out.split("\n\n")]

    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setenv("TTY_COMPATIBLE", "0")  # no styles
    return run


def test_status_puts_running_sessions_first_in_both_tables_and_names_their_models(printed):
    sessions = (replace(s, model=f"org/m{int(s.id) % 2}") for s in CROWD.snapshot.sessions)
    snapshot = replace(CROWD.snapshot, sessions=tuple(sessions))
    _, table, times = printed(_print_status, "http://box", snapshot, CROWD.machine, CROWD.readings)
    times = [line.split() for line in times if not line.startswith("  cache miss")]
    names = ["ben/pi31", "cy/opencode50", "ben/opencode58", "cy/claude-code20", "ana/opencode42"]
    assert [line.split()[0] for line in table[1:7]] == [*names, "cy/pi59"]
    assert [row[0] for row in times[1:]] == [line.split()[0] for line in table[1:11]]
    assert times[0] == ["REQUEST", "MODEL", "QUEUE", "LOAD", "PREFILL", "DECODE"]
    assert times[1] == ["ben/pi31", "m1", "3.20s", "0.00s", "4.75s", "3.10s"]


def test_status_folds_a_long_line_between_its_figures(printed):
    summary, *_ = printed(
        _print_status, "http://box", CROWD.snapshot, CROWD.machine, CROWD.readings
    )
    at = next(index for index, line in enumerate(summary) if line.startswith("memory"))
    assert summary[at + 1] == "         evictable 2.8 GiB" and max(map(len, summary)) <= 80


def test_ps_says_why_a_model_failed(capsys, monkeypatch):
    failed = replace(MODEL, id="writer", state="failed", error="out of memory")
    client = SimpleNamespace(snapshot=lambda: replace(CROWD.snapshot, models=(failed,)))
    monkeypatch.setattr(running, "connect", lambda *_: client)
    listing.ps(port=None, api_key=None)
    assert capsys.readouterr().err == "writer failed: out of memory\n"


def test_models_keeps_the_catalogs_names_whole(printed):
    _, plan, found = fit.assess(settings.load())
    listed = [each for each in found.listings if each.in_catalog]
    [[titles, *rows]] = printed(models._print_listings, listed, plan)
    assert titles.split() == ["MODEL", "HERE", "FITS", "MEMORY", "TOK/S", "SCORE"]
    assert [row.split()[0] for row in rows] == [each.name for each in listed]
    assert len(rows) >= len(catalog.entries()) and max(map(len, rows)) <= 80
