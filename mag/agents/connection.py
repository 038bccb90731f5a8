"""Connects an agent for good, and undoes that.

A record is saved before any file changes. With the backups beside it, it holds all that an undo
needs, also after a crash half-way.
"""

import contextlib
import hashlib
import json
import logging
import os
import shutil
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from filelock import FileLock

from mag import paths
from mag.agents.description import Agent, Target
from mag.agents.editing import with_entries, without_entries
from mag.agents.user_files import mode_of, read, write
from mag.errors import MagError
from mag.system import files

log = logging.getLogger(__name__)

_VERSION = 1
_RECORD = "record.json"


@dataclass(frozen=True)
class Change:
    """What `connect` did to one file."""

    path: str
    backup: str | None  # None: there was no file
    mode: int  # the user's, which mag narrows while the file holds a key
    folders: list[str]  # those that mag made for it, innermost first
    written: str  # the digest of what mag wrote
    entries: list[tuple[list[str], Any]]

    def is_sound(self) -> bool:
        """Of one that was read from a record. What is no path or no list at all raises."""
        named = map(os.fsencode, (self.path, self.backup or self.path, *self.folders))
        return (
            all(os.path.isabs(name) and b"\0" not in name for name in named)  # noqa: PTH117
            and isinstance(self.mode, int)
            and 0 <= self.mode <= 0o7777
            and all(keys and all(isinstance(key, str) for key in keys) for keys, _ in self.entries)
        )

    def is_in_place(self) -> bool:
        return _digest(read(Path(self.path)) or b"") == self.written

    def with_mode_since(self, saved: int) -> "Change":
        """A file that was edited or `chmod`ed after that time is never made less private."""
        path = Path(self.path)
        if not path.exists():
            return self
        mode = mode_of(path)
        untouched = files.status(path)[1] <= saved and self.is_in_place()
        return self if untouched and mode == self.mode & 0o700 else replace(self, mode=mode)

    def undone(self) -> bytes | None:
        """The file without mag's entries; `None` if there should be no file."""
        path = Path(self.path)
        if (content := read(path)) is None:
            return None
        original = read(Path(self.backup)) if self.backup else None
        if self.backup and (original is None or Path(self.backup).name != _name(path, original)):
            log.warning("%s is lost or damaged: set again what mag had replaced", self.backup)
            original = None
        elif _digest(content) == self.written:
            return original
        entries = {tuple(keys): value for keys, value in self.entries}
        return without_entries(path, content, original or b"", entries)


def connect(agent: Agent, target: Target) -> list[Change]:
    with _locked(agent) as folder:
        earlier = {change.path: change for change in _load(folder)}
        changes, contents = [], []
        for file in agent.files(target):
            path = file.path(agent.folder())
            old = earlier.get(str(path))
            original = old.undone() if old else read(path)
            content = with_entries(path, original or b"", file)
            if path.exists() and not os.access(path, os.W_OK):
                raise MagError(f"{path} is read-only: use `mag launch`, or --print")
            backup = None if original is None else folder / _name(path, original)
            made = [str(parent) for parent in path.parents if not parent.exists()]
            entries = [(list(keys), value) for keys, value in file.entries.items()]
            mode, made = (old.mode, old.folders) if old else (mode_of(path), made)
            change = Change(
                str(path), str(backup) if backup else None, mode, made, _digest(content), entries
            )
            changes.append(change)
            contents.append((backup, original, content))
        for backup, original, _ in contents:
            if backup and original is not None:
                paths.write_atomically(backup, original)
        _save(folder, [*earlier.values(), *changes])
        allowed = 0o700 if target.api_key else 0o777
        try:
            for change, (_, _, content) in zip(changes, contents, strict=True):
                write(Path(change.path), content, change.mode & allowed)
        except OSError:
            if not earlier:
                with contextlib.suppress(OSError):  # the record then stays, for `disconnect`
                    _undo(folder, changes)
            raise
        # Files that an earlier connect edited elsewhere stay on the record.
        _save(folder, (earlier | {change.path: change for change in changes}).values())
        return changes


def disconnect(agent: Agent) -> list[Change]:
    """The changes that were undone: none if the agent was not connected."""
    with _locked(agent) as folder:
        return _undo(folder, _load(folder))


def _undo(folder: Path, changes: list[Change]) -> list[Change]:
    for change, content in [(change, change.undone()) for change in changes]:
        if content is None:
            paths.drop_drafts(path := Path(change.path).resolve())
            path.unlink(missing_ok=True)
        else:
            write(Path(change.path), content, change.mode)
    for made in (made for change in changes for made in change.folders):
        with contextlib.suppress(OSError):  # the agent has put its own files there
            Path(made).rmdir()
    (folder / _RECORD).unlink(missing_ok=True)  # before the backups that it names
    shutil.rmtree(folder, ignore_errors=True)
    return changes


def edited(agent: Agent) -> list[str]:
    """The files that hold mag's entries: none if the agent is not connected."""
    return [change.path for change in _load(_folder(agent))]


def _folder(agent: Agent) -> Path:
    return paths.state_dir() / "connections" / agent.name


@contextlib.contextmanager
def _locked(agent: Agent) -> Iterator[Path]:
    folder = _folder(agent)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        yield folder


def _save(folder: Path, changes: Iterable[Change]) -> None:
    record = {"version": _VERSION, "changes": [asdict(change) for change in changes]}
    paths.write_atomically(folder / _RECORD, json.dumps(record, indent=1).encode())


def _load(folder: Path) -> list[Change]:
    """Of two changes to one file, which a crash leaves, the later counts only if it was made."""
    path = folder / _RECORD
    if (content := read(path)) is None:
        return []
    try:
        record = json.loads(content)
        if record["version"] != _VERSION:
            raise MagError(f"{path} was written by another version of mag: use that one")
        changes: dict[str, Change] = {}
        for change in (Change(**fields) for fields in record["changes"]):
            if not change.is_sound():
                raise ValueError("not a change")
            if change.path not in changes or change.is_in_place():
                changes[change.path] = change
        saved = path.stat().st_mtime_ns
        return [change.with_mode_since(saved) for change in changes.values()]
    except (ValueError, KeyError, TypeError, RecursionError):
        raise MagError(f"{path} is damaged: restore the backups beside it, and remove it") from None


def _name(path: Path, content: bytes) -> str:
    """Of the backup of `path` with this content."""
    return f"{_digest(content)[:12]}-{path.name}"


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
