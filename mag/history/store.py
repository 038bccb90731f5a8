"""The file of past requests. Several mags may write it, and anyone of the account may read it."""

import math
import sqlite3
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import astuple, fields
from pathlib import Path
from typing import NamedTuple

from mag import paths
from mag.database import Database
from mag.history.record import ErrorRecord, RequestRecord

VERSION = 1
MOST_ROWS = 1_000_000  # of a table, whatever their age
MOST_LISTED = 10_000  # requests in one answer
_ERROR_SECONDS = 900  # like errors share a row for so long, so that a flood takes no room

_SCHEMA = (
    """CREATE TABLE requests (
        time REAL NOT NULL, person_id TEXT NOT NULL, person TEXT NOT NULL, agent TEXT NOT NULL,
        model TEXT NOT NULL, task TEXT NOT NULL, outcome TEXT NOT NULL,
        prompt_tokens INTEGER NOT NULL, cached_tokens INTEGER NOT NULL,
        output_tokens INTEGER NOT NULL, drafted_tokens INTEGER NOT NULL,
        accepted_tokens INTEGER NOT NULL, queue_seconds REAL NOT NULL, load_seconds REAL NOT NULL,
        prefill_seconds REAL NOT NULL, decode_seconds REAL NOT NULL, first_token_seconds REAL,
        joules REAL, miss_cause TEXT NOT NULL, miss TEXT NOT NULL
    )""",
    "CREATE INDEX requests_by_time ON requests (time)",
    """CREATE TABLE errors (
        period INTEGER NOT NULL, status INTEGER NOT NULL, person_id TEXT NOT NULL,
        person TEXT NOT NULL, agent TEXT NOT NULL, time REAL NOT NULL, count INTEGER NOT NULL,
        UNIQUE (period, status, person_id, person, agent)
    )""",
)
_COLUMNS = [each.name for each in fields(RequestRecord)]
_ADD_REQUEST = f"INSERT INTO requests ({', '.join(_COLUMNS)}) VALUES (?{', ?' * len(_COLUMNS[1:])})"
_ADD_ERRORS = """INSERT INTO errors VALUES (?, ?, ?, ?, ?, ?, ?)
    ON CONFLICT (period, status, person_id, person, agent)
    DO UPDATE SET time = max(time, excluded.time), count = count + excluded.count"""


class Selection(NamedTuple):
    """Which requests: those that ended in a span of time, and everyone's or one person's."""

    since: float = 0.0  # seconds since the epoch
    until: float = math.inf
    person_id: str | None = None

    @property
    def where(self) -> str:
        """SQL, whose parameters are `_asdict()`."""
        own = "" if self.person_id is None else " AND person_id = :person_id"
        return f"WHERE time >= :since AND time < :until{own}"


class ErrorGroup(NamedTuple):
    """What the errors that share a row have in common."""

    period: int
    status: int
    person_id: str
    person: str
    agent: str

    @classmethod
    def of(cls, error: ErrorRecord) -> "ErrorGroup":
        period = int(error.time // _ERROR_SECONDS)
        return cls(period, error.status, error.person_id, error.person, error.agent)


ErrorCounts = Mapping[ErrorGroup, tuple[float, int]]  # the time of the latest, and how many


def history_file() -> Path:
    return paths.data_dir() / "history.sqlite"


class HistoryStore:
    """Every method blocks, and may raise `StorageError`."""

    def __init__(self, path: Path) -> None:
        self.database = Database(path, VERSION, _SCHEMA)

    def add(self, requests: Sequence[RequestRecord], errors: ErrorCounts) -> None:
        """All or none."""

        def write(db: sqlite3.Connection) -> None:
            db.executemany(_ADD_REQUEST, (_storable(astuple(each)) for each in requests))
            db.executemany(_ADD_ERRORS, (_storable(key + tally) for key, tally in errors.items()))

        self.database.run(write, write=True, create=True)

    def sweep(self, days: float) -> None:
        """Delete what is older, and the oldest of too many."""
        oldest = time.time() - days * 86400

        def delete(db: sqlite3.Connection) -> None:
            for table in ("requests", "errors"):
                surplus = f"rowid <= (SELECT max(rowid) FROM {table}) - {MOST_ROWS:d}"
                db.execute(f"DELETE FROM {table} WHERE time < ? OR {surplus}", [oldest])

        with suppress(OSError):
            if self.database.damaged.stat().st_mtime < oldest:
                self.database.damaged.unlink()
        self.database.run(delete, write=True)

    def latest(self, selection: Selection, count: int) -> list[RequestRecord]:
        """Oldest first."""
        query = f"SELECT {', '.join(_COLUMNS)} FROM requests {selection.where}"
        query += f" ORDER BY time DESC LIMIT {count:d}"
        rows = self.database.run(lambda db: db.execute(query, selection._asdict()).fetchall())
        return [RequestRecord(*row) for row in reversed(rows or [])]


def _storable(row: tuple[object, ...]) -> list[object]:
    """A model's name comes from a path, which need not be UTF-8."""
    return [v.encode(errors="replace").decode() if isinstance(v, str) else v for v in row]
