"""Prefixes on disk: a file for each stretch of KV or checkpoint, under one cap for all models.

    header      `_HEADER`
    tokens      int32 [end], the whole prefix, so that a file means something by itself
    checksums   uint32, a CRC-32 for each unit of the payload
    checksum    uint32, of all the above
    payload     whole pool items, from the next multiple of 4096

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
import tempfile
import threading
import time
import weakref
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from mag.engine.cache.tree import Kind, Tokens, pages_for
from mag.hardware import usable_threads
from mag.kernels import staging
from mag.kernels.control import PAGE_TOKENS

log = logging.getLogger(__name__)

VERSION = 1
_MAGIC = b"magprefx"
_HEADER = struct.Struct("<8sII16sQQQ")  # magic, version, kind, model, start, end, item bytes
_PIECE = 8 << 20  # bytes that one thread moves at a time
_LEAVE_FREE = 256 << 20  # on the disk, for other programs
_SUFFIX = ".prefix"
_ABANDONED = 60e9  # nanoseconds, after which a half-written file is taken for a crash's


@dataclass(eq=False)
class Entry:
    path: Path
    model: bytes
    kind: Kind
    start: int
    end: int
    item_bytes: int
    lost: bool = False
    written: Future[None] | None = None  # while this process writes it

    @property
    def unit(self) -> int:
        """The bytes under one checksum. It divides an item, so any page can be read alone."""
        unit = self.item_bytes
        while unit > _PIECE and unit % 2 == 0:
            unit //= 2
        return unit

    @property
    def payload_bytes(self) -> int:
        items = pages_for(self.end) - self.start // PAGE_TOKENS if self.kind is Kind.KV else 1
        return items * self.item_bytes

    @property
    def units(self) -> int:
        return self.payload_bytes // self.unit

    @property
    def index_bytes(self) -> int:
        return _HEADER.size + 4 * (self.end + self.units + 1)

    @property
    def payload_at(self) -> int:
        return -(-self.index_bytes // 4096) * 4096

    @property
    def size(self) -> int:
        return self.payload_at + self.payload_bytes

    @property
    def header(self) -> bytes:
        fields = self.kind, self.model, self.start, self.end, self.item_bytes
        return _HEADER.pack(_MAGIC, VERSION, *fields)


class Store:
    """Several processes may share a folder. The files used longest ago make room for new ones."""

    def __init__(self, folder: Path, cap: int) -> None:
        self.folder, self.cap = folder, cap
        self.used_bytes = 0
        self._entries: weakref.WeakValueDictionary[Path, Entry] = weakref.WeakValueDictionary()
        self._writing = threading.Lock()
        self._warned: set[int | None] = set()  # the error numbers that the log has had

    @staticmethod
    def model_key(*facts: object) -> bytes:
        """From everything that decides what the bytes of a page mean."""
        return hashlib.blake2b(repr((VERSION, *facts)).encode(), digest_size=16).digest()

    def scan(self, model: bytes, item_bytes: Sequence[int]) -> Iterator[tuple[Entry, Tokens]]:
        """A model's sound entries, those used longest ago first. `item_bytes` is by kind."""
        files = self._files()
        self.used_bytes = sum(size for _, size, _ in files)
        for used, size, path in files:
            if path.suffix != _SUFFIX and time.time_ns() - used > _ABANDONED:
                self._remove(path, size)
            if not (path.name.startswith(model.hex()) and path.suffix == _SUFFIX):
                continue
            try:
                with path.open("rb") as file:
                    header = file.read(_HEADER.size).ljust(_HEADER.size, b"\0")
                    kind, _, start, end, _ = _HEADER.unpack(header)[2:]
                    entry = Entry(path, model, Kind(kind), start, end, item_bytes[Kind(kind)])
                    if not (start < end and entry.item_bytes and entry.size == size):
                        raise ValueError("its size is wrong")
                    tokens, _ = _read_index(file.fileno(), entry)
            except (OSError, ValueError) as error:
                self._drop(path, size, error)
            else:
                self._entries[path] = entry
                yield entry, tokens

    def entry(self, model: bytes, kind: Kind, tokens: Tokens, start: int, item_bytes: int) -> Entry:
        """Names a file for `write`."""
        name = hashlib.blake2b(struct.pack("<QI", start, kind) + tokens.tobytes(), digest_size=16)
        path = self.folder / f"{model.hex()}-{name.hexdigest()}{_SUFFIX}"
        entry = self._entries[path] = Entry(path, model, kind, start, len(tokens), item_bytes)
        return entry

    def write(
        self,
        entry: Entry,
        tokens: Tokens,
        payload: Sequence[torch.Tensor],
        deadline: Callable[[], float] = lambda: math.inf,
    ) -> None:
        """Blocks, but not past the monotonic time that `deadline` gives."""
        with self._writing:
            try:
                _check_time(deadline)
                self._make_room(entry.size)
                handle, name = tempfile.mkstemp(dir=self.folder, suffix=".partial")
                try:
                    _write_file(handle, entry, tokens, payload, deadline)
                    Path(name).replace(entry.path)
                finally:
                    os.close(handle)
                    Path(name).unlink(missing_ok=True)
                self.used_bytes += entry.size
            except OSError as error:
                entry.lost = True
                level = logging.DEBUG if error.errno in self._warned else logging.WARNING
                log.log(level, "a prefix was not saved in %s: %s", self.folder, error)
                self._warned.add(error.errno)

    def read(self, entry: Entry, first: int, targets: Sequence[torch.Tensor]) -> bool:
        """Fill `targets` with the entry's items from its `first` on, and say if they were sound."""
        if entry.written:
            entry.written.result()
        try:
            with entry.path.open("rb") as file:
                _read_file(file.fileno(), entry, first * entry.item_bytes, targets)
        except (OSError, ValueError) as error:
            entry.lost = True
            self._drop(entry.path, entry.size, error)
        return not entry.lost

    def touch(self, entries: Sequence[Entry]) -> None:
        """Mark entries as used, in this order."""
        now = time.time_ns()
        for i, entry in enumerate(entries):
            with contextlib.suppress(OSError):
                os.utime(entry.path, ns=(now + i, now + i))

    def _files(self) -> list[tuple[int, int, Path]]:
        """Time of last use, size and path. What a crash left half written is among them."""
        files = []
        with contextlib.suppress(OSError):
            for path in self.folder.iterdir():
                with contextlib.suppress(OSError):
                    if path.suffix in (_SUFFIX, ".partial"):
                        status = path.stat()
                        files.append((status.st_mtime_ns, status.st_size, path))
        return sorted(files)

    def _make_room(self, size: int) -> None:
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        files = self._files()
        self.used_bytes = sum(size for _, size, _ in files)
        most = min(self.cap, self.used_bytes + shutil.disk_usage(self.folder).free - _LEAVE_FREE)
        if size > most:
            full = errno.ENOSPC, "the disk is nearly full; free some of it, or use --disk off"
            raise OSError(*full if size <= self.cap else (errno.EFBIG, "it is larger than --disk"))
        for _, old_size, path in files:
            if self.used_bytes + size <= most:
                break
            self._remove(path, old_size)
            if old := self._entries.get(path):
                old.lost = True

    def _drop(self, path: Path, size: int, error: Exception) -> None:
        if not isinstance(error, FileNotFoundError):  # anyone may delete them
            log.warning("the saved prefix %s is dropped, to be computed again: %s", path, error)
        self._remove(path, size)

    def _remove(self, path: Path, size: int) -> None:
        with contextlib.suppress(OSError):
            path.unlink()
            self.used_bytes -= size


def _read_index(handle: int, entry: Entry) -> tuple[Tokens, list[int]]:
    index = os.pread(handle, entry.index_bytes, 0)
    sound = len(index) == entry.index_bytes and index.startswith(entry.header)
    if not sound or zlib.crc32(index[:-4]) != int.from_bytes(index[-4:], "little"):
        raise ValueError("its header is damaged")
    tokens = np.frombuffer(index, np.int32, entry.end, _HEADER.size)
    return tokens, np.frombuffer(index, "<u4", entry.units, _HEADER.size + tokens.nbytes).tolist()


def _read_file(handle: int, entry: Entry, offset: int, targets: Sequence[torch.Tensor]) -> None:
    _, checksums = _read_index(handle, entry)

    def read(at: int, piece: torch.Tensor, data: staging.Bytes) -> None:
        count = os.preadv(handle, [data.data], entry.payload_at + at)
        found, first = _checksums(data, entry.unit), at // entry.unit
        if count != len(data) or found != checksums[first : first + len(found)]:
            raise ValueError("its content is damaged")
        if piece.is_cuda:
            staging.write(piece, data)

    _each_piece(read, targets, offset, entry.unit)


def _write_file(
    handle: int,
    entry: Entry,
    tokens: Tokens,
    payload: Sequence[torch.Tensor],
    deadline: Callable[[], float],
) -> None:
    checksums = np.zeros(entry.units, "<u4")

    def write(at: int, piece: torch.Tensor, data: staging.Bytes) -> None:
        _check_time(deadline)
        if piece.is_cuda:
            staging.read(piece, data)
        found, first = _checksums(data, entry.unit), at // entry.unit
        checksums[first : first + len(found)] = found
        _write_all(handle, data.data, entry.payload_at + at)

    _each_piece(write, payload, 0, entry.unit)
    index = entry.header + tokens.tobytes() + checksums.tobytes()
    _write_all(handle, memoryview(index + struct.pack("<I", zlib.crc32(index))), 0)


def _check_time(deadline: Callable[[], float]) -> None:
    if time.monotonic() > deadline():
        raise TimeoutError("there was no time left")


def _write_all(handle: int, data: memoryview, offset: int) -> None:
    while data:
        count = os.pwrite(handle, data, offset)
        data, offset = data[count:], offset + count


def _checksums(data: staging.Bytes, unit: int) -> list[int]:
    return [zlib.crc32(data[at : at + unit].data) for at in range(0, len(data), unit)]


def _each_piece(
    work: Callable[[int, torch.Tensor, staging.Bytes], None],
    views: Sequence[torch.Tensor],
    offset: int,
    unit: int,
) -> None:
    """On several threads, call `work(payload offset, piece, host memory for that piece)`."""
    size = max(1, _PIECE // unit) * unit
    pieces = []
    for view in views:
        pieces += [(offset + at, view[at : at + size]) for at in range(0, len(view), size)]
        offset += len(view)
    count = min(8, usable_threads(), len(pieces))

    def work_through(first: int) -> None:
        buffer = np.empty(size, np.uint8)  # takes no memory unless a piece is on a GPU
        for at, piece in pieces[first::count]:
            with beside_steps(piece):
                work(at, piece, buffer[: len(piece)] if piece.is_cuda else piece.numpy())

    with ThreadPoolExecutor(count, thread_name_prefix="mag-store") as threads:
        list(threads.map(work_through, range(count)))


def beside_steps(tensor: torch.Tensor) -> contextlib.AbstractContextManager[object]:
    """Lets a copy go ahead of queued steps, once a fence has shown that they are not in its way."""
    if not tensor.is_cuda:
        return contextlib.nullcontext()
    torch.cuda.set_device(tensor.device)  # or a new thread would open a context on GPU 0
    # Streams come from a pool for each priority, and graphs are captured on one of the usual.
    stream = torch.cuda.Stream(tensor.device, priority=-1)
    return torch.cuda.stream(stream)
