"""Lists of JSON values, stored once by content.

A list is a Merkle tree whose nodes end where their content says so, as in content-defined chunking.
So a list that differs from a stored one in a few places, wherever those are, adds its new values
and a few small nodes above each. Nodes are reference-counted.
"""

import hashlib
import json
import sqlite3
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from mag.database import DamagedError

SCHEMA = (
    """CREATE TABLE nodes (
        digest BLOB NOT NULL UNIQUE, owner TEXT NOT NULL, name TEXT, height INTEGER NOT NULL,
        body BLOB NOT NULL
    )""",
    "CREATE INDEX nodes_by_name ON nodes (name) WHERE name IS NOT NULL",
    # Apart from the nodes, since SQLite rewrites a whole row, and one may hold an image.
    "CREATE TABLE uses (digest BLOB PRIMARY KEY, count INTEGER NOT NULL) WITHOUT ROWID",
    "CREATE TABLE owners (owner TEXT PRIMARY KEY, bytes INTEGER NOT NULL)",
    """CREATE TRIGGER node_added AFTER INSERT ON nodes BEGIN
        INSERT INTO owners VALUES (new.owner, length(new.body))
        ON CONFLICT (owner) DO UPDATE SET bytes = bytes + excluded.bytes;
    END""",
    """CREATE TRIGGER node_removed AFTER DELETE ON nodes BEGIN
        UPDATE owners SET bytes = bytes - length(old.body) WHERE owner = old.owner;
        DELETE FROM uses WHERE digest = old.digest;
    END""",
)

_DIGEST = 16  # bytes
_USUAL_CHILDREN, _MOST_CHILDREN = 8, 64


@dataclass(frozen=True)
class ListNode:
    """A value's JSON at height 0. Above that, the digests of its children."""

    digest: bytes
    height: int
    body: bytes
    children: Sequence["ListNode"] = ()
    name: str | None = None  # by which `Lists.named` finds a value


def tree(owner: str, values: Sequence[object], names: Sequence[str] = ()) -> ListNode:
    """The root of a list. No two owners share a node."""
    level, height = list[ListNode](), 0
    for index, value in enumerate(values):
        text = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
        body = text.encode(errors="surrogatepass")
        level.append(
            ListNode(_digest(owner, 0, body), 0, body, name=names[index] if names else None)
        )
    while height == 0 or len(level) > 1:
        groups, level, height = list(_groups(level)), [], height + 1
        for group in groups:
            body = b"".join(child.digest for child in group)
            level.append(ListNode(_digest(owner, height, body), height, body, group))
    return level[0]


class Lists:
    """One owner's lists, within a transaction. Whatever is read is checked against its digest."""

    def __init__(self, db: sqlite3.Connection, owner: str) -> None:
        self._db, self._owner = db, owner

    def hold(self, node: ListNode) -> None:
        if self._count(node.digest, +1):
            return
        row = (node.digest, self._owner, node.name, node.height, node.body)
        self._db.execute("INSERT INTO nodes VALUES (?, ?, ?, ?, ?)", row)
        self._db.execute("INSERT INTO uses VALUES (?, 1)", (node.digest,))
        for child in node.children:
            self.hold(child)

    def release(self, digest: bytes) -> None:
        self._count(digest, -1)
        if self._db.execute("SELECT 1 FROM uses WHERE digest = ? AND count", (digest,)).fetchone():
            return
        height, body = self._read(digest)
        self._db.execute("DELETE FROM nodes WHERE digest = ?", (digest,))
        for child in _split(body) if height else ():
            self.release(child)

    def entries(self, root: bytes) -> list[bytes]:
        """The digests of a list's values, in order."""
        height, body = self._read(root)
        if height == 1:
            return _split(body)
        return [entry for child in _split(body) for entry in self.entries(child)]

    def value(self, digest: bytes) -> bytes:
        """As JSON."""
        return self._read(digest)[1]

    def named(self, name: str) -> bytes | None:
        """A value's digest."""
        query = "SELECT digest FROM nodes WHERE name = ? AND owner = ?"
        row = self._db.execute(query, (name, self._owner)).fetchone()
        return bytes(row[0]) if row else None

    def _count(self, digest: bytes, change: int) -> bool:
        query = "UPDATE uses SET count = count + ? WHERE digest = ?"
        return self._db.execute(query, (change, digest)).rowcount > 0

    def _read(self, digest: bytes) -> tuple[int, bytes]:
        query = "SELECT height, CAST(body AS BLOB) FROM nodes WHERE digest = ?"
        height, body = self._db.execute(query, (digest,)).fetchone() or (0, None)
        if body is None or _digest(self._owner, height, body) != digest:
            raise DamagedError("an item is missing, or does not match its checksum")
        return height, body


def _digest(owner: str, height: int, body: bytes) -> bytes:
    digest = hashlib.sha256(f"{owner}\0{height}\0".encode())
    digest.update(body)
    return digest.digest()[:_DIGEST]


def _split(body: bytes) -> list[bytes]:
    return [body[at : at + _DIGEST] for at in range(0, len(body), _DIGEST)]


def _groups(level: list[ListNode]) -> Iterator[list[ListNode]]:
    """All but the last have at least two nodes, so each level is shorter than the one below."""
    group: list[ListNode] = []
    for node in level:
        ends = len(group) > 1 and group[-1].digest[0] % _USUAL_CHILDREN == 0
        if ends or len(group) == _MOST_CHILDREN:
            yield group
            group = []
        group.append(node)
    yield group
