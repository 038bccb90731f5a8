"""Responses with their whole histories, each private to its owner, and bounded in age and size."""

import asyncio
import json
import logging
import re
import sqlite3
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar

from mag.database import Database, StorageError, used_bytes
from mag.server.errors import ApiError, Json
from mag.server.storage import lists
from mag.server.storage.lists import Lists, tree

log = logging.getLogger(__name__)

T = TypeVar("T")

VERSION = 1
KEPT_DAYS = 30
MAX_HISTORY_BYTES = 64 << 20  # of stored items that one request brings in

_SWEEP_SECONDS = 3600
_SCHEMA = (
    *lists.SCHEMA,
    # The last three are lists. `fields` has the response, its instructions and its tools.
    """CREATE TABLE responses (
        id TEXT NOT NULL UNIQUE, owner TEXT NOT NULL, stored REAL NOT NULL,
        input BLOB NOT NULL, output BLOB NOT NULL, fields BLOB NOT NULL
    )""",
    "CREATE INDEX responses_by_age ON responses (stored)",
    "CREATE INDEX responses_by_owner ON responses (owner, stored)",
)
_ID = re.compile(r"[a-z]{1,8}_[0-9a-f]{24}")  # as mag makes them, so that nobody can guess one
_INPUT_ID = re.compile(r"item_([0-9a-f]{24})_([0-9]{1,9})")


def input_id(response_id: str, index: int) -> str:
    """The id of an input item that came without one."""
    return f"item_{response_id.removeprefix('resp_')}_{index}"


class ResponseStore:
    """Its work is done on a thread of its own. Any method may raise `StorageError`.

    An `owner` is a caller's cache salt. To anyone else, a response is as one that never was.
    """

    def __init__(self, path: Path, most_bytes: int) -> None:
        self.most_bytes = most_bytes
        self._database = Database(path, VERSION, _SCHEMA)
        self._thread = ThreadPoolExecutor(1, "mag-store")

    async def save(self, owner: str, response: Json, items: Sequence[Json]) -> None:
        """`items` are all of its input. It is on the disk when this returns."""
        await self._on_thread(partial(self._save, owner, response, items))

    async def response(self, owner: str, response_id: str) -> Json | None:
        def read(db: sqlite3.Connection) -> Json | None:
            if not (roots := _roots(db, owner, response_id)):
                return None
            reader = _Reader(db, owner)
            fields, instructions, tools = reader.values(roots[2])
            parts = {"instructions": instructions, "tools": tools}
            return {**fields, **parts, "output": reader.values(roots[1])}

        return await self._run(read)

    async def input_items(self, owner: str, response_id: str) -> list[Json] | None:
        def read(db: sqlite3.Connection) -> list[Json] | None:
            roots = _roots(db, owner, response_id)
            return _Reader(db, owner).values(roots[0]) if roots else None

        return await self._run(read)

    async def recall(
        self, owner: str, response_id: str, item_ids: Sequence[str]
    ) -> tuple[list[Json] | None, list[Json]]:
        """A response's input and output, and the items up to the first that is not stored."""

        def read(db: sqlite3.Connection) -> tuple[list[Json] | None, list[Json]]:
            reader, items = _Reader(db, owner, MAX_HISTORY_BYTES), list[Json]()
            roots = _roots(db, owner, response_id)
            history = reader.values(roots[0]) + reader.values(roots[1]) if roots else None
            for item_id in item_ids:
                if (item := reader.item(item_id)) is None:
                    break
                items.append(item)
            return history, items

        return await self._run(read) or (None, [])

    async def delete(self, owner: str, response_id: str) -> bool:
        """Its items stay only as far as other responses have them too."""

        def remove(db: sqlite3.Connection) -> bool:
            if found := _roots(db, owner, response_id) is not None:
                _remove(db, response_id)
            return found

        return bool(await self._run(remove, write=True))

    async def keep_sweeping(self) -> None:
        """Delete what is too old, also while nothing new is stored."""
        while True:
            try:
                await self._on_thread(self._sweep)
            except StorageError as error:
                log.warning("old responses were not deleted: %s", error)
            await asyncio.sleep(_SWEEP_SECONDS)

    def close(self) -> None:
        self._thread.shutdown()

    async def _run(
        self, work: Callable[[sqlite3.Connection], T], *, write: bool = False
    ) -> T | None:
        return await self._on_thread(partial(self._database.run, work, write=write))

    async def _on_thread(self, work: Callable[[], T]) -> T:
        return await asyncio.wrap_future(self._thread.submit(work))

    def _save(self, owner: str, response: Json, items: Sequence[Json]) -> None:
        fields = dict(response)
        output, *repeated = (fields.pop(key) for key in ("output", "instructions", "tools"))
        roots = (
            tree(owner, items),
            tree(owner, output, [item["id"] for item in output]),
            tree(owner, [fields, *repeated]),
        )

        def write(db: sqlite3.Connection) -> None:
            for root in roots:
                Lists(db, owner).hold(root)
            row = (response["id"], owner, time.time(), *(root.digest for root in roots))
            db.execute("INSERT INTO responses VALUES (?, ?, ?, ?, ?, ?)", row)
            while used_bytes(db) > self.most_bytes:
                if (oldest := _next_to_go(db)) == response["id"]:
                    raise StorageError("it does not fit in --response-store")
                _remove(db, oldest)

        self._database.run(write, write=True, create=True)

    def _sweep(self) -> None:
        def expire(db: sqlite3.Connection) -> None:
            old = db.execute("SELECT id FROM responses WHERE stored <= ?", (_horizon(),))
            for [response_id] in old.fetchall():
                _remove(db, response_id)

        with suppress(OSError):
            if self._database.damaged.stat().st_mtime <= _horizon():
                self._database.damaged.unlink()
        self._database.run(expire, write=True)


class _Reader:
    """Reads one owner's items, up to a number of bytes."""

    def __init__(self, db: sqlite3.Connection, owner: str, most: float = float("inf")) -> None:
        self._db, self._owner, self._left = db, owner, most
        self._lists = Lists(db, owner)
        self._entries = cache(self._lists.entries)

    def values(self, root: bytes) -> list[Any]:
        return list(map(self._value, self._entries(root)))

    def item(self, item_id: str) -> Json | None:
        digest = self._lists.named(item_id) if _ID.fullmatch(item_id) else None
        if place := _INPUT_ID.fullmatch(item_id):
            roots, index = _roots(self._db, self._owner, f"resp_{place[1]}"), int(place[2])
            entries = self._entries(roots[0]) if roots else []
            digest = entries[index] if index < len(entries) else None
        return self._value(digest) if digest else None

    def _value(self, digest: bytes) -> Any:
        body = self._lists.value(digest)
        self._left -= len(body)
        if self._left < 0:
            problem = f"its stored items are over the limit of {MAX_HISTORY_BYTES >> 20} MiB"
            raise ApiError(400, f"input: {problem}: send a shorter history", "input")
        return json.loads(body)


def _horizon() -> float:
    return time.time() - KEPT_DAYS * 86400


def _roots(db: sqlite3.Connection, owner: str, response_id: str) -> tuple[bytes, ...] | None:
    if not _ID.fullmatch(response_id):
        return None
    query = "SELECT input, output, fields FROM responses WHERE id = ? AND owner = ? AND stored > ?"
    row = db.execute(query, (response_id, owner, _horizon())).fetchone()
    return tuple(row) if row else None


def _remove(db: sqlite3.Connection, response_id: str) -> None:
    query = "SELECT owner, input, output, fields FROM responses WHERE id = ?"
    owner, *roots = db.execute(query, (response_id,)).fetchone()
    db.execute("DELETE FROM responses WHERE id = ?", (response_id,))
    for root in roots:
        Lists(db, owner).release(root)


def _next_to_go(db: sqlite3.Connection) -> str:
    """The oldest of the owner who holds the most, so that nobody can push out another's few."""
    query = """SELECT id FROM responses WHERE owner = (
        SELECT owner FROM owners WHERE owner IN (SELECT owner FROM responses)
        ORDER BY bytes DESC LIMIT 1
    ) ORDER BY stored LIMIT 1"""
    return str(db.execute(query).fetchone()[0])
