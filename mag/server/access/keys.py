"""People's keys, of which a file holds the digests. `mag keys` edits it, and servers follow it."""

import contextlib
import hashlib
import json
import logging
import os
import re
import secrets
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from datetime import date
from pathlib import Path
from typing import Annotated, Any, Self

from filelock import FileLock, Timeout
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from mag import paths
from mag.engine.person import Person
from mag.errors import MagError

log = logging.getLogger(__name__)

VERSION = 1
KEY_PREFIX = "mag_"
KEY_PATTERN = re.compile(KEY_PREFIX + "[0-9a-f]{48}")
LEAST_WEIGHT, MOST_WEIGHT = 0.01, 100

_LOCK_SECONDS = 10


class KeysError(MagError):
    """The keys file cannot be used."""


class Entry(BaseModel):
    """One person in the keys file."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    name: Annotated[str, Field(pattern=r"^[^\W_][\w.@+-]{0,63}$")]
    id: Annotated[str, Field(pattern="^[0-9a-f]{16}$")]  # random: a name may be given again
    sha256: Annotated[str, Field(pattern="^[0-9a-f]{64}$")]
    added: date
    weight: Annotated[float, Field(ge=LEAST_WEIGHT, le=MOST_WEIGHT)] = 1.0
    max_running: Annotated[int, Field(ge=1)] | None = None
    max_requests: Annotated[int, Field(ge=1)] | None = None

    @classmethod
    def new(cls, name: str, key: str) -> Self:
        if name.casefold() == "owner":
            raise MagError("owner means the account that runs mag: choose another name")
        if KEY_PATTERN.search(name):
            raise MagError("give the person's name: mag makes the key")
        try:
            return cls(name=name, id=secrets.token_hex(8), sha256=digest(key), added=date.today())
        except ValidationError:
            raise MagError(
                "a name has 1 to 64 letters, digits or _ . @ + -, and begins with a letter or digit"
            ) from None

    @property
    def person(self) -> Person:
        limits = self.max_running, self.max_requests
        return Person(self.name, f"key {self.id}", self.weight, *limits)


def keys_file() -> Path:
    return paths.config_dir() / "keys.json"


def new_key() -> str:
    return KEY_PREFIX + secrets.token_hex(24)


def digest(key: str) -> str:
    """A key is 192 random bits, so a salt or a slow hash would add nothing."""
    return hashlib.sha256(key.encode()).hexdigest()


def read_entries(path: Path) -> list[Entry]:
    content = _content(path)
    return [] if content is None else _parse(path, content)


@contextlib.contextmanager
def editing(path: Path) -> Iterator[list[Entry]]:
    """The entries, to change in place. Edits take turns, and are saved whole or not at all."""
    path = path.resolve()  # a link stays one
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(path.with_suffix(".lock"), timeout=_LOCK_SECONDS, mode=0o600):
            entries = read_entries(path)
            yield entries
            people = [entry.model_dump(mode="json") for entry in entries]
            text = json.dumps({"version": VERSION, "people": people}, indent=2, ensure_ascii=False)
            paths.drop_drafts(path)
            paths.write_atomically(path, f"{text}\n".encode())
    except Timeout:
        raise KeysError(f"another `mag keys` is still changing {path}: try again") from None


@dataclass(frozen=True)
class Keys:
    """The keys that are in force at one moment."""

    people: Mapping[str, Person] = field(default_factory=dict)  # by their keys' digests
    unreadable: bool = False  # and so there are no people

    def holder(self, key: str) -> Person | None:
        return self.people.get(digest(key))


class Keyring:
    """A server's view of the keys file. Any thread may use it."""

    def __init__(self, path: Path) -> None:
        self._path, self._lock = path, threading.Lock()
        self._content: bytes | None = None  # of which `_keys` were made
        self._keys: Keys | None = None
        self._trouble = ""
        if self.current() is not None:  # even if unreadable: the server may now face a network
            self._keys = self._keys or Keys()

    def current(self) -> Keys | None:
        """`None` until there is a file. One that then goes lets nobody in, rather than everybody.

        It reads the file each time, since timestamps are too coarse to show every change.
        """
        with self._lock:
            try:
                if (content := _content(self._path)) != self._content:
                    entries = [] if content is None else _parse(self._path, content)
                    self._keys = Keys({entry.sha256: entry.person for entry in entries})
                    self._content = content
            except KeysError as error:
                if self._trouble != str(error):
                    log.error("no person's key is accepted: %s", error)
                self._trouble = str(error)
                return Keys(unreadable=True)
            self._trouble = ""
            return self._keys


def _content(path: Path) -> bytes | None:
    try:
        return path.read_bytes()
    except OSError as error:
        if isinstance(error, FileNotFoundError | NotADirectoryError) and not os.path.lexists(path):
            return None
        raise KeysError(f"cannot read {path}: {paths.trouble(error)}") from None


def _parse(path: Path, content: bytes) -> list[Entry]:
    def damaged(cause: str) -> KeysError:
        return KeysError(f"{path} is damaged ({cause}): fix it, or delete it and add keys again")

    try:
        table: Any = json.loads(content)
        version, people = table["version"], table.get("people")
    except UnicodeDecodeError:
        raise KeysError(f"{path} is not UTF-8 text: save it as UTF-8") from None
    except (ValueError, RecursionError):
        raise damaged("it is not JSON") from None
    except (KeyError, TypeError):
        raise damaged("it has no version") from None
    if version != VERSION:
        raise KeysError(f"{path} has version {version!s:.20}, and this mag reads {VERSION}")
    if not isinstance(people, list):
        raise damaged("it has no list of people")
    entries = []
    for number, given in enumerate(people, 1):
        try:
            entries.append(Entry.model_validate(given))
        except ValidationError as error:
            what = next(iter(error.errors()[0]["loc"]), "form")
            raise damaged(f"person {number} has a wrong or missing {what!s:.20}") from None
    for unique in ("name", "id", "sha256"):
        if len({getattr(entry, unique) for entry in entries}) < len(entries):
            raise damaged(f"two people have the same {unique}")
    return entries
