"""What mag has put in one repository's folder of the Hugging Face cache.

Other programs share the cache. So each file that mag makes is recorded with its size and time,
before it is in place, and only a file that still matches its record is ever deleted. The record
lies in the folder itself, so that it goes when someone else deletes the folder.
"""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path, PurePosixPath, PureWindowsPath

from filelock import FileLock, Timeout

from mag import paths
from mag.errors import MagError

_VERSION = 1
_RECORD = "mag-downloads.json"
_WAIT_SECONDS = 0.25


def is_inside(name: str) -> bool:
    """Whether a path from a server or a file stays below the folder that it is joined to."""
    path = PureWindowsPath(name)  # which splits at either slash, and knows drives
    return bool(path.parts) and name.isprintable() and not path.anchor and ".." not in path.parts


def partial_path(blob: Path) -> Path:
    return blob.with_name(f"{blob.name}.mag.incomplete")


def _stamp(path: Path) -> list[int]:
    status = path.lstat()
    return [status.st_size, status.st_mtime_ns]


class Ledger:
    """The record of what mag has downloaded into one repository's folder.

    Change it only within `Ledger.held`. Stored paths are relative to the folder.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.models: dict[str, dict[str, str]] = {}  # id -> each snapshot file -> its blob
        self._made: dict[str, list[int]] = {}
        record = folder / _RECORD
        if not record.exists():
            return
        try:
            stored = json.loads(record.read_bytes())
            if stored["version"] != _VERSION:
                raise MagError(f"{record} was written by another version of mag: upgrade mag")
            self.models, self._made = dict(stored["models"]), dict(stored["made"])
            named = (n for files in self.models.values() for pair in files.items() for n in pair)
            if not all(map(is_inside, (*named, *self._made))):
                raise ValueError("a path leads out of the folder")
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            fix = "delete it, and mag treats the files there as another program's"
            raise MagError(f"{record} is damaged: {fix}") from error

    @classmethod
    @contextlib.contextmanager
    def held(cls, folder: Path, waiting: Callable[[], None]) -> Iterator[Ledger]:
        """`waiting` is called while another mag has the folder, and may raise to give up."""
        path = folder.parent / ".locks" / folder.name / "mag.lock"
        path.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(path)
        while not lock.is_locked:
            try:
                lock.acquire(_WAIT_SECONDS)
            except Timeout:
                waiting()
        try:
            yield cls(folder)
        finally:
            lock.release()

    def intend(self, model: str, blobs: Mapping[Path, Path]) -> None:
        """Before the first byte, so that an unfinished download can be removed too."""
        files = {self._name(file): self._name(blob) for file, blob in blobs.items()}
        self.models[model] = self.models.get(model, {}) | files
        self._save()

    def place(self, finished: Path, target: Path) -> None:
        """Rename a file or a link that mag made, unless another program was quicker."""
        if target.exists():
            finished.unlink()
            return
        self._made[self._name(target)] = _stamp(finished)
        self._save()
        target.parent.mkdir(parents=True, exist_ok=True)
        finished.replace(target)

    def remove(self, model: str, within: str = "") -> int:
        """Returns the bytes freed. What another model or snapshot links to stays.

        Only files whose paths start with `within` go.
        """
        every = self.models.pop(model)
        files = {file: blob for file, blob in every.items() if file.startswith(within)}
        if rest := {file: blob for file, blob in every.items() if file not in files}:
            self.models[model] = rest
        needed = {n for others in self.models.values() for pair in others.items() for n in pair}
        freed = sum(self._delete(file) for file in files if file not in needed)
        linked = {os.path.realpath(path) for path in (self.folder / "snapshots").rglob("*")}
        for blob in set(files.values()) - needed:
            if os.path.realpath(self.folder / blob) not in linked:
                freed += self._delete(blob)
            with contextlib.suppress(FileNotFoundError):
                freed += (partial := partial_path(self.folder / blob)).stat().st_size
                partial.unlink()
        self._prune(files)
        self._save()
        return freed

    def _prune(self, files: Mapping[str, str]) -> None:
        """Folders that are empty now, and mag's own branch files once their snapshot is gone."""
        branches = [name for name in self._made if name.startswith("refs/")]
        for name in (*files, *branches):
            with contextlib.suppress(OSError, ValueError):
                if name in branches and not self._has_snapshot(name):
                    self._delete(name)
            for parent in PurePosixPath(name).parents[:-2]:
                with contextlib.suppress(OSError):
                    (self.folder / parent).rmdir()

    def _has_snapshot(self, branch: str) -> bool:
        return (self.folder / "snapshots" / (self.folder / branch).read_text("utf-8")).exists()

    def _delete(self, name: str) -> int:
        path, stamp = self.folder / name, self._made.pop(name, None)
        if not os.path.lexists(path) or stamp != _stamp(path):
            return 0
        size = 0 if path.is_symlink() else path.stat().st_size
        path.unlink()
        return size

    def _name(self, path: Path) -> str:
        return path.relative_to(self.folder).as_posix()

    def _save(self) -> None:
        if self.models:
            stored = {"version": _VERSION, "models": self.models, "made": self._made}
            paths.write_atomically(self.folder / _RECORD, json.dumps(stored).encode(), secret=False)
            return
        (self.folder / _RECORD).unlink(missing_ok=True)
        if not any(path.is_symlink() or path.is_file() for path in self.folder.rglob("*")):
            for empty in ("blobs", "refs", "snapshots", "."):
                with contextlib.suppress(OSError):
                    (self.folder / empty).rmdir()
