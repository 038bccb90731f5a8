"""A private SQLite file with a format version, which several processes may share."""

import logging
import os
import sqlite3
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import TypeVar

from mag import paths
from mag.errors import MagError
from mag.system import private

log = logging.getLogger(__name__)

T = TypeVar("T")

_LOCK_SECONDS = 5.0  # that a transaction waits for another process's
_DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


class StorageError(MagError):
    """The file cannot be read or written now. The message names no path."""


class DamagedError(StorageError):
    """The file does not hold what was written to it."""


class Database:
    """Runs transactions, for one thread.

    Each has a connection of its own, so the file may be deleted or replaced at any time. The
    journal is a rollback journal: a write-ahead log would keep deleted text, and fails on NFS.
    """

    def __init__(self, path: Path, version: int, schema: Sequence[str]) -> None:
        self.path, self.damaged = path, path.with_suffix(f".damaged{path.suffix}")
        self._version, self._schema = version, schema

    def run(
        self, work: Callable[[sqlite3.Connection], T], *, write: bool = False, create: bool = False
    ) -> T | None:
        """`None` if there is no file, and `create` is not set. A damaged one is set aside."""
        inode = self._inode()
        try:
            return self._transact(work, write, create)
        except DamagedError as error:
            with suppress(OSError):
                if self._inode() == inode:  # or another process has seen to it
                    self.path.replace(self.damaged)
                    log.warning("%s is set aside as %s: %s", self.path, self.damaged.name, error)
            return self._transact(work, write, create)

    def _transact(
        self, work: Callable[[sqlite3.Connection], T], write: bool, create: bool
    ) -> T | None:
        try:
            if create:
                self._create()
            elif not self.path.exists():
                return None
            address = f"{self.path.absolute().as_uri()}?mode=rw"
            with closing(
                sqlite3.connect(address, _LOCK_SECONDS, isolation_level=None, uri=True)
            ) as db:
                if create and not self.path.stat().st_size:
                    db.execute("PRAGMA auto_vacuum = FULL")
                db.execute("PRAGMA secure_delete = ON")
                db.execute("BEGIN IMMEDIATE" if write else "BEGIN")
                result = work(db) if self._has_tables(db, create) else None
                db.execute("COMMIT")  # closing rolls back whatever does not get here
                return result
        except OSError as error:
            raise StorageError(paths.trouble(error)) from error
        except sqlite3.DatabaseError as error:
            damaged = getattr(error, "sqlite_errorcode", 0) & 0xFF in _DAMAGE
            raise (DamagedError if damaged else StorageError)(str(error)) from error

    def _create(self) -> None:
        """SQLite would make it readable by all."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError):
            os.close(private.create(self.path))
        if self.path.is_file():
            private.restrict_with_journal(self.path)

    def _has_tables(self, db: sqlite3.Connection, create: bool) -> bool:
        [version] = db.execute("PRAGMA user_version").fetchone()
        if version not in (0, self._version):
            raise StorageError(
                f"{self.path.name} has version {version}, and this mag reads {self._version}"
            )
        if not version and create:
            for statement in (*self._schema, f"PRAGMA user_version = {self._version:d}"):
                db.execute(statement)
        return bool(version) or create

    def _inode(self) -> int | None:
        with suppress(OSError):
            return self.path.stat().st_ino
        return None


def used_bytes(db: sqlite3.Connection) -> int:
    """The size that the file will have once this transaction is committed."""
    pages, free, size = (
        int(db.execute(f"PRAGMA {name}").fetchone()[0])
        for name in ("page_count", "freelist_count", "page_size")
    )
    return (pages - free) * size
