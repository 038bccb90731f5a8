"""`mag usage`."""

import csv
import json
import sqlite3
import time
from contextlib import closing
from datetime import date

import pytest
from typer.testing import CliRunner

from mag.cli.app import app
from mag.errors import MagError
from mag.history.record import RequestRecord
from mag.history.store import HistoryStore, history_file
from tests.support.engines import until
from tests.support.history import fill
from tests.support.people import add_person, bearer
from tests.support.processes import mag
from tests.support.serving import real_server

pytestmark = pytest.mark.usefixtures("own_home")


def usage(*arguments):
    return CliRunner().invoke(app, ["usage", *arguments], catch_exceptions=False).stdout


def add(*agents):
    records = [RequestRecord(time.time(), agent=agent, prompt_tokens=9) for agent in agents]
    HistoryStore(history_file()).add(records, {})


def test_a_table_and_plots_come_without_a_server_and_without_torch(monkeypatch):
    fill(HistoryStore(history_file()), date.today())
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    result = mag("usage")
    lines = result.stdout.splitlines()
    assert lines[0].split()[:2] == ["PERSON", "REQS"] and "ENERGY" in lines[0]
    assert lines[1].startswith("ana ") and "■" in lines[1]
    assert any(line.startswith("tokens in") and "█" in line for line in lines)
    assert not {"torch", "uvicorn"} & set(result.stderr.split())


@pytest.mark.parametrize("by", ["person", "agent", "model", "day"])
def test_json_and_csv_agree_and_add_up(by):
    fill(HistoryStore(history_file()), date(2026, 3, 31), metered=False)
    chosen = "--by", by, "--since", "2026-03-09", "--until", "2026-03-13"
    data = json.loads(usage(*chosen, "--json"))
    rows = list(csv.DictReader(usage(*chosen, "--csv").splitlines()))
    assert [row[by] for row in rows] == [row[by] for row in data["rows"]]
    assert sum(int(row["prompt_tokens"]) for row in rows) == data["total"]["prompt_tokens"] > 0
    assert data["total"]["joules"] is None and rows[0]["joules"] == ""
    assert "ENERGY" not in usage(*chosen)
    if by == "day":
        assert (rows[0][by], rows[-1][by]) == ("2026-03-09", "2026-03-13")


@pytest.mark.parametrize("more", [("--by", "agent"), ("--requests", "20")])
def test_names_are_no_formulas_and_no_escapes(more):
    names = {
        "=1+1": "'=1+1",
        "\t+1": "'+1",
        "@SUM(A1)": "'@SUM(A1)",
        "-2": "'-2",
        "a;=1": "a;'=1",
        'a,"b"\r\n=1': 'a,"b" =1',
        "\x1b]0;[red]\x07": "␛]0;[red]␇",
        "claude-code": "claude-code",
    }
    add(*names)
    rows = csv.DictReader(usage(*more, "--csv").splitlines())
    assert {row["agent"] for row in rows} == set(names.values())
    assert "␛]0;[red]␇" in usage(*more) and "\x1b" not in usage(*more) + usage(*more, "--json")


def test_no_history_is_no_failure():
    assert usage() == "" and json.loads(usage("--json"))["rows"] == []
    assert usage("--csv").startswith("agent,requests,") and not history_file().exists()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--since", "soon"], "--since must be an age"),
        (["--until", "2026-02-30"], "--until must be"),
        (["--until", "9999-12-31"], "--until must be"),
        (["--since", "1d", "--until", "2d"], "is not after"),
        (["--json", "--csv"], "one of"),
        (["--requests", "3", "--by", "day"], "leave out --by"),
        (["--requests", "9" * 30], "at most"),
    ],
)
def test_a_mistake_is_named(arguments, cause):
    with pytest.raises(MagError, match=cause):
        usage(*arguments)


def test_a_file_of_a_newer_mag_is_named_with_or_without_a_server():
    add("pi")
    with closing(sqlite3.connect(history_file())) as db:
        db.execute("PRAGMA user_version = 2")
    with real_server() as server:
        for arguments in ([], ["--url", server.url]):
            with pytest.raises(MagError, match="has version 2"):
                usage(*arguments)


def test_a_key_shows_its_holder_s_usage_alone(model):
    keys = {name: add_person(name) for name in ("ana", "bo")}
    with real_server(model) as server:
        for key in keys.values():
            body = {"prompt": "Hi", "max_tokens": 2}
            server.http.post("/v1/completions", json=body, headers=bearer(key))

        def people(*more):
            data = json.loads(usage("--port", server.url.rpartition(":")[2], "--json", *more))
            return sorted(row.get("person") for row in data["rows"])

        until(lambda: people() == ["ana", "bo"])
        assert people("--api-key", keys["bo"]) == ["bo"]
        with pytest.raises(MagError, match="key"):
            people("--api-key", "wrong")
        listed = usage("--url", server.url, "--api-key", keys["ana"], "--requests", "5")
    assert listed.count("\n") == 1 and " ana/python-httpx: " in listed and "(queue " in listed
