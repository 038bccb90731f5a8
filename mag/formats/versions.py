"""Reading one version of a model's files, which other programs may rewrite at any time.

Files are read, not mapped: a mapping shows another program's writes, and kills the process with
SIGBUS once its file is cut short.
"""

from __future__ import annotations

import hashlib
import os
import stat
import time
import weakref
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from mag.errors import FileChangedError, MagError
from mag.hardware import usable_threads
from mag.system import files

_PIECE = 4 << 20  # bytes that one thread reads at a time
_SAMPLES, _SAMPLE_BYTES = 8, 4096
_SECOND = 10**9


class Stamp(NamedTuple):
    """What tells one version of a file from another. No program can set `changed` back."""

    inode: int
    size: int
    modified: int
    changed: int

    @classmethod
    def of(cls, file: Path | int) -> Stamp | None:
        """`None` where there is no such file."""
        try:
            status, changed = files.status(file)
        except OSError:
            return None
        return cls(status.st_ino, status.st_size, status.st_mtime_ns, changed)

    def wait_out_tick(self) -> None:
        """Two writes in one tick of the clock get one date, so content is read after that tick."""
        # FAT counts in twos of seconds.
        tick = files.CLOCK_LAG_NS if self.changed % _SECOND else 2 * _SECOND
        while -_SECOND // 50 < files.file_clock_ns() - self.changed <= tick:
            time.sleep(0.001)


class OpenFile:
    """A file as it was when opened. A read gives those bytes, or raises `FileChangedError`."""

    def __init__(self, path: Path) -> None:
        if not stat.S_ISREG(path.stat().st_mode):
            raise MagError(f"{path} is not a regular file")
        self.path, self._handle = path, files.open_to_read(path)
        weakref.finalize(self, os.close, self._handle)
        if not (stamp := Stamp.of(self._handle)):
            raise _changed(path)
        stamp.wait_out_tick()
        self.stamp, self.size = stamp, stamp.size

    def read(self, start: int = 0, count: int | None = None) -> bytes:
        """Fewer than `count` bytes only at the end of the file."""
        left = max(0, self.size - start)
        content = bytearray(left if count is None else min(count, left))
        self.read_into(start, memoryview(content))
        return bytes(content)

    def read_into(self, start: int, target: memoryview) -> None:
        """One thread cannot copy out of the page cache as fast as a GPU takes the bytes."""
        if len(target) <= 2 * _PIECE:
            self._fill(start, target)
        else:
            pieces = range(0, len(target), _PIECE)
            list(_readers().map(lambda at: self._fill(start + at, target[at:][:_PIECE]), pieces))
        self._check()  # a write dates the file before it changes a byte

    def gather(self, starts: Sequence[int], count: int) -> bytes:
        """So many bytes from each place, for a model that is serving.

        It goes on after the file was renamed, replaced or deleted, but not after a write to it.
        """
        try:
            files.read_ahead(self._handle, starts, count)
            content = b"".join(map(partial(files.read_at, self._handle, count), starts))
        except OSError as error:
            raise MagError(f"cannot read {self.path}: {error.strerror}") from error
        now = Stamp.of(self._handle)
        if not now or now._replace(changed=self.stamp.changed) != self.stamp:
            raise _changed(self.path)
        return content

    def _fill(self, start: int, target: memoryview) -> None:
        while target:
            try:
                count = files.read_into(self._handle, target, start)
            except OSError as error:
                self._check()
                raise MagError(f"cannot read {self.path}: {error.strerror}") from error
            if not count:
                raise _changed(self.path)
            start, target = start + count, target[count:]

    def _check(self) -> None:
        if Stamp.of(self._handle) != self.stamp:
            raise _changed(self.path)


class FileSet:
    """The files of one model, each held to the version that it had when it was first looked at.

    A file that was absent then must stay absent.
    """

    def __init__(self) -> None:
        self._stamps: dict[Path, Stamp | None] = {}

    def has(self, path: Path) -> bool:
        """Whether the file was there. From this call on, it is one of the set."""
        stamp = Stamp.of(path) if path.exists() else None  # which raises if it may not look
        return self._stamps.setdefault(path.absolute(), stamp) is not None

    def open(self, path: Path) -> OpenFile:
        if self.has(path) and not path.exists():
            raise _changed(path)
        file = OpenFile(path)
        if file.stamp != self._stamps[path.absolute()]:
            raise _changed(path)
        return file

    def changed(self) -> bool:
        return any(Stamp.of(path) != stamp for path, stamp in list(self._stamps.items()))

    def identity(self, weights: Iterable[OpenFile], *more: str) -> str:
        """Differs when content may, without reading gigabytes to find out.

        A few samples of `weights` stand in where dates say nothing, as in a read-only image.
        """
        for stamp in filter(None, self._stamps.values()):
            stamp.wait_out_tick()
        stamps = sorted((os.path.realpath(p), s) for p, s in self._stamps.items() if s)
        digest = hashlib.sha256(repr((stamps, more)).encode())
        for file in weights:
            for sample in range(_SAMPLES):
                digest.update(file.read(file.size * sample // _SAMPLES, _SAMPLE_BYTES))
        return digest.hexdigest()[:32]


def fingerprint(paths: Iterable[Path], *more: str) -> str:
    """Changes when one of the files is replaced or written to. None of them is read."""
    file_set = FileSet()
    for path in paths:
        file_set.has(path)
    return file_set.identity((), *more)


def _changed(path: Path) -> FileChangedError:
    return FileChangedError(
        f"{path} has changed since it was opened: try again once it is completely written"
    )


@cache
def _readers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(min(8, usable_threads()), thread_name_prefix="mag-read")
