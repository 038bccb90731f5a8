"""The file of past requests, and the sums over it."""

import os
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import datetime

import pytest

from mag import database
from mag.database import StorageError
from mag.history import store as store_module
from mag.history.record import ErrorRecord, RequestRecord
from mag.history.report import Report, report
from mag.history.store import HistoryStore, Selection
from mag.history.writer import HistoryWriter

DAY = 86400


@pytest.fixture
def store(tmp_path):
    return HistoryStore(tmp_path / "history.sqlite")


def write(store, *records):
    writer = HistoryWriter(store, 90)
    for record in records:
        (writer.add if isinstance(record, RequestRecord) else writer.add_error)(record)
    writer.flush()
    return writer


def agents(store):
    return [record.agent for record in store.latest(Selection(), 1000)]


def test_sums_by_each_grouping(store):
    late, early = datetime(2026, 3, 1, 23, 59).timestamp(), datetime(2026, 3, 2, 0, 1).timestamp()
    ana, bo = ("key 1", "ana"), ("key 2", "bo")
    write(
        store,
        RequestRecord(late, *ana, "pi", "big", prompt_tokens=100, load_seconds=4, miss_cause="x"),
        RequestRecord(early, *ana, "pi", "big", prompt_tokens=300, cached_tokens=100, joules=7),
        RequestRecord(early, *ana, "rag", "small", "embed", prompt_tokens=900, queue_seconds=2),
        RequestRecord(early, *bo, "pi", "big", outcome="error", output_tokens=5),
        *[ErrorRecord(early, status, *bo, "pi") for status in (429, 429, 500)],
    )
    found = report(store, Selection())
    first, second = found.rows["person"]
    assert (first.name, first.requests, first.prompt_tokens, first.joules) == ("ana", 3, 1300, 7)
    assert (first.cache_share, first.mean_wait_seconds, first.longest_wait_seconds) == (0.25, 2, 4)
    assert (second.failed, second.refused, second.joules, second.cache_share) == (2, 2, None, None)
    assert [(d.name, d.requests) for d in found.rows["day"]] == [
        ("2026-03-01", 1),
        ("2026-03-02", 3),
    ]
    assert [row.name for row in found.rows["model"]] == ["small", "big", ""]
    assert found.total.misses == {"x": 1}
    assert report(store, Selection(until=early)).total.requests == 1
    own = report(store, Selection(person_id="key 1")).total
    assert (own.requests, own.refused) == (3, 0)


def test_reading_makes_no_file(store):
    assert report(store, Selection()) == Report() and not store.database.path.exists()


def test_a_record_comes_back_as_it_was(store):
    record = RequestRecord(1.5, "key 1", "ana", "'); DROP TABLE requests; --", miss="é", joules=0.0)
    write(store, record)
    assert store.latest(Selection(), 5) == [record]


def test_the_old_and_the_surplus_are_deleted_for_good(store, monkeypatch):
    now = time.time()
    old = RequestRecord(now - 8 * DAY, agent="ancient"), ErrorRecord(now - 8 * DAY, 400)
    write(store, *old, *(RequestRecord(now + n, agent=str(n)) for n in range(5)))
    store.database.damaged.touch()
    os.utime(store.database.damaged, (0, 0))
    store.sweep(7)
    assert agents(store) == list("01234") and not report(store, Selection()).total.refused
    assert b"ancient" not in store.database.path.read_bytes()
    assert not store.database.damaged.exists()
    monkeypatch.setattr(store_module, "MOST_ROWS", 2)
    store.sweep(7)
    assert agents(store) == ["3", "4"]


def test_records_wait_out_a_full_disk_with_one_warning(store, monkeypatch, caplog):
    write(store, RequestRecord(0, agent="before"))
    connect = sqlite3.connect

    def full(*arguments, **options):
        db = connect(*arguments, **options)
        db.execute("PRAGMA max_page_count = 1")  # which means no more than it has
        return db

    with monkeypatch.context() as patched:
        patched.setattr(sqlite3, "connect", full)
        during = [RequestRecord(1, agent="during" * 30)] * 100
        writer = write(store, *during, ErrorRecord(1, 401))
        writer.add_error(ErrorRecord(2, 401))
        writer.flush()
    assert len(caplog.records) == 1 and "disk is full" in caplog.text
    assert agents(store) == ["before"]
    writer.flush()
    total = report(store, Selection()).total
    assert (total.requests, total.refused) == (101, 2)


def test_a_damaged_file_is_set_aside_and_a_new_one_begun(store, caplog):
    store.database.path.write_bytes(b"no database" * 500)
    write(store, RequestRecord(0, agent="after"))
    assert agents(store) == ["after"] and "set aside" in caplog.text
    assert store.database.damaged.read_bytes() == b"no database" * 500


def test_a_newer_version_is_left_as_it_is(store, caplog):
    write(store, RequestRecord(0))
    with closing(sqlite3.connect(store.database.path)) as db:
        db.execute("PRAGMA user_version = 2")
    content = store.database.path.read_bytes()
    writer = write(store, RequestRecord(1))
    writer.start()
    writer.stop()
    assert store.database.path.read_bytes() == content and len(caplog.records) == 1
    with pytest.raises(StorageError, match="has version 2, and this mag reads 1"):
        report(store, Selection())


def test_several_servers_lose_nothing_of_each_other_s(store, monkeypatch):
    monkeypatch.setattr(database, "_LOCK_SECONDS", 60)

    def serve(name):
        for _ in range(10):
            write(
                HistoryStore(store.database.path), RequestRecord(1, agent=name), ErrorRecord(1, 401)
            )

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(serve, "abc"))
    assert sorted(agents(store)) == sorted("abc" * 10)
    assert report(store, Selection()).total.refused == 30
