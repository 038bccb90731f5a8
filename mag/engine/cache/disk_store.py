"""Prefixes on disk: a file for each stretch of KV or state snapshot, under one cap for all models.

Nothing here raises because of the disk: an entry that cannot be written or read is `lost`.
"""

from __future__ import annotations

import contextlib
import errno
import hashlib
import logging
import math
import os
import shutil
import struct
import threading
import time
import weakref
from collections.abc import Callable, Container, Iterator, Sequence
from pathlib import Path

import torch

from mag.engine.cache.disk_entry import (
    VERSION,
    DiskEntry,
    check_time,
    read_entry,
    read_file,
    write_file,
)
from mag.engine.cache.units import CacheKind, Tokens
from mag.system import private
from mag.system.files import open_to_read, replace

log = logging.getLogger(__name__)

_LEAVE_FREE = 256 << 20  # on the disk, for other programs
_SUFFIX = ".prefix"
_TICK = 100  # nanoseconds, the finest that NTFS dates a file
_ABANDONED = 60e9  # nanoseconds, after which a half-written file is taken for a crash's
_FEW_FILES = 64  # are quick to list before every write
_FILE_BYTES, _FILES_ANYWAY = 4 << 20, 4096  # of the cap for a file; a load reads each one's header
_SLACK = 1 / 32  # of the cap, that is freed at once when there are more
_OWN_SHARE, _LISTING_SECONDS = 1 / 16, 5.0  # of the room at a listing; others may fill the rest


class DiskStore:
    """Several processes may share a folder. The files used longest ago make room for new ones."""

    def __init__(self, folder: Path, cap: int) -> None:
        self.folder, self.cap = folder, cap
        self.used_bytes = 0
        self._entries: weakref.WeakValueDictionary[Path, DiskEntry] = weakref.WeakValueDictionary()
        self._writing = threading.Lock()
        self._allowance, self._listed = 0.0, 0.0  # bytes to write without listing the folder again
        self._scanned = -math.inf  # when `scan` last looked at every file
        self._warned: set[int | None] = set()  # the error numbers that the log has had

    @staticmethod
    def model_key(*facts: object) -> bytes:
        """From everything that decides what the bytes of a page mean."""
        return hashlib.blake2b(repr((VERSION, *facts)).encode(), digest_size=16).digest()

    def scan(
        self, model: bytes, item_bytes: Sequence[int], known: Container[str] = ()
    ) -> Iterator[tuple[DiskEntry, Tokens]]:
        """A model's sound entries, those used longest ago first, but for the `known` names.

        `item_bytes` is by kind.
        """
        if time.monotonic() - self._scanned < _LISTING_SECONDS:  # as for each person after a load
            files = self._files(model.hex())
        else:
            files, self._scanned = self._files(), time.monotonic()
            self.used_bytes = sum(size for _, size, _ in files)
        for used, size, name in files:
            whole = name.endswith(_SUFFIX)
            if not whole and time.time_ns() - used > _ABANDONED:
                self._remove(self.folder / name, size)
            if name in known or not (whole and name.startswith(model.hex())):
                continue
            path = self.folder / name
            try:
                with _closing(open_to_read(path)) as handle:
                    entry, tokens = read_entry(handle, path, model, item_bytes)
            except (OSError, ValueError) as error:
                self._drop(path, size, error)
            else:
                self._entries[path] = entry
                yield entry, tokens

    def entry(
        self, model: bytes, kind: CacheKind, tokens: Tokens, start: int, item_bytes: int
    ) -> DiskEntry:
        """Names a file for `write`."""
        name = hashlib.blake2b(struct.pack("<QI", start, kind) + tokens.tobytes(), digest_size=16)
        path = self.folder / f"{model.hex()}-{name.hexdigest()}{_SUFFIX}"
        entry = self._entries[path] = DiskEntry(path, model, kind, start, len(tokens), item_bytes)
        return entry

    def write(
        self,
        entry: DiskEntry,
        tokens: Tokens,
        payload: Sequence[torch.Tensor],
        deadline: Callable[[], float] = lambda: math.inf,
    ) -> None:
        """Blocks, but not past the monotonic time that `deadline` gives."""
        with self._writing:
            try:
                check_time(deadline)
                self._make_room(entry.size)
                handle, draft = private.draft(self.folder, "tmp", ".partial")
                try:
                    with _closing(handle):
                        os.ftruncate(handle, entry.size)  # so that other processes count it all
                        write_file(handle, entry, tokens, payload, deadline)
                    replace(draft, entry.path)
                finally:
                    draft.unlink(missing_ok=True)
                self.used_bytes += entry.size
            except OSError as error:
                entry.lost = True
                level = logging.DEBUG if error.errno in self._warned else logging.WARNING
                log.log(
                    level, "a prefix was not saved in %s: %s", self.folder, error.strerror or error
                )
                self._warned.add(error.errno)

    def read(self, entry: DiskEntry, first: int, targets: Sequence[torch.Tensor]) -> bool:
        """Fill `targets` with the entry's items from its `first` on, and say if they were sound."""
        if written := entry.written:
            written.result()
        try:
            with _closing(open_to_read(entry.path)) as handle:
                read_file(handle, entry, first * entry.item_bytes, targets)
        except (OSError, ValueError) as error:
            entry.lost = True
            self._drop(entry.path, entry.size, error)
        return not entry.lost

    def remove(self, entry: DiskEntry) -> None:
        """Blocks."""
        self._remove(entry.path, entry.size)

    def touch(self, entries: Sequence[DiskEntry]) -> None:
        """Mark entries as used, in this order."""
        now = time.time_ns()
        for i, entry in enumerate(entries):
            with contextlib.suppress(OSError):
                os.utime(entry.path, ns=(now + _TICK * i,) * 2)

    def _files(self, start: str = "") -> list[tuple[int, int, str]]:
        """Time of last use, size and name. What a crash left half written is among them."""
        files = []
        with contextlib.suppress(OSError), os.scandir(self.folder) as found:
            for file in found:
                with contextlib.suppress(OSError):
                    if file.name.startswith(start) and file.name.endswith((_SUFFIX, ".partial")):
                        status = file.stat()
                        files.append((status.st_mtime_ns, status.st_size, file.name))
        return sorted(files)

    def _make_room(self, size: int) -> None:
        """Decoding may wait for a write, so thousands of files are not listed for each."""
        private.make_folder(self.folder)
        self._allowance -= size
        if self._allowance >= 0 and time.monotonic() - self._listed < _LISTING_SECONDS:
            return
        files, self._allowance = self._files(), 0.0
        self.used_bytes = sum(size for _, size, _ in files)
        most = min(self.cap, self.used_bytes + shutil.disk_usage(self.folder).free - _LEAVE_FREE)
        if size > most:
            full = errno.ENOSPC, "the disk is nearly full; free some of it, or use --disk off"
            raise OSError(*full if size <= self.cap else (errno.EFBIG, "it is larger than --disk"))
        many = len(files) > _FEW_FILES
        slack = _SLACK * most if many and self.used_bytes + size > most else 0
        most_files = max(_FILES_ANYWAY, self.cap // _FILE_BYTES)
        surplus = len(files) - (1 - _SLACK) * most_files if len(files) >= most_files else 0
        for removed, (_, old_size, name) in enumerate(files):
            if self.used_bytes + size + slack <= most and removed >= surplus:
                break
            path = self.folder / name
            self._remove(path, old_size)
            if old := self._entries.get(path):
                old.lost, old.evicted = True, time.monotonic()
        if many:
            self._allowance = _OWN_SHARE * (most - self.used_bytes - size)
            self._listed = time.monotonic()

    def _drop(self, path: Path, size: int, error: Exception) -> None:
        if not isinstance(error, FileNotFoundError):  # anyone may delete them
            log.warning("the saved prefix %s is dropped, to be computed again: %s", path, error)
        self._remove(path, size)

    def _remove(self, path: Path, size: int) -> None:
        with contextlib.suppress(OSError):
            path.unlink()
            self.used_bytes -= size


@contextlib.contextmanager
def _closing(descriptor: int) -> Iterator[int]:
    try:
        yield descriptor
    finally:
        os.close(descriptor)
