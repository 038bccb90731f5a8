"""The file that holds a stretch of KV, or a state snapshot.

header      `_HEADER`
tokens      int32 [end], the whole prefix, so that a file means something by itself
checksums   uint32, a CRC-32 for each unit of the payload
checksum    uint32, of all the above
payload     whole pool items, from the next multiple of 4096
"""

from __future__ import annotations

import os
import struct
import time
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from mag.engine.cache.transfers import beside_steps
from mag.engine.cache.units import CacheKind, Tokens, pages_for
from mag.hardware import usable_threads
from mag.kernels.ir.control import PAGE_TOKENS
from mag.kernels.memory import staging
from mag.system import files

VERSION = 1
_MAGIC = b"magprefx"
_HEADER = struct.Struct("<8sII16sQQQ")  # magic, version, kind, model, start, end, item bytes
_PIECE = 8 << 20  # bytes that one thread moves at a time


@dataclass(eq=False, slots=True, weakref_slot=True)
class DiskEntry:
    """One file of the disk tier: positions `start` to `end` of a prefix."""

    path: Path
    model: bytes
    kind: CacheKind
    start: int
    end: int
    item_bytes: int
    lost: bool = False
    evicted: float | None = None  # when, in monotonic seconds, if it was lost on purpose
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
        items = pages_for(self.end) - self.start // PAGE_TOKENS if self.kind is CacheKind.KV else 1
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


def read_entry(
    handle: int, path: Path, model: bytes, item_bytes: Sequence[int]
) -> tuple[DiskEntry, Tokens]:
    """What a file says of itself. Like `read_file`, it raises `ValueError` at damage."""
    header = files.read_at(handle, _HEADER.size, 0).ljust(_HEADER.size, b"\0")
    kind, _, start, end, _ = _HEADER.unpack(header)[2:]
    entry = DiskEntry(path, model, CacheKind(kind), start, end, item_bytes[CacheKind(kind)])
    if not (start < end and entry.item_bytes and entry.size == os.fstat(handle).st_size):
        raise ValueError("its size is wrong")
    return entry, _read_index(handle, entry)[0]


def _read_index(handle: int, entry: DiskEntry) -> tuple[Tokens, list[int]]:
    index = files.read_at(handle, entry.index_bytes, 0)
    sound = len(index) == entry.index_bytes and index.startswith(entry.header)
    if not sound or zlib.crc32(index[:-4]) != int.from_bytes(index[-4:], "little"):
        raise ValueError("its header is damaged")
    tokens = np.frombuffer(index, np.int32, entry.end, _HEADER.size)
    return tokens, np.frombuffer(index, "<u4", entry.units, _HEADER.size + tokens.nbytes).tolist()


def read_file(handle: int, entry: DiskEntry, offset: int, targets: Sequence[torch.Tensor]) -> None:
    _, checksums = _read_index(handle, entry)

    def read(at: int, piece: torch.Tensor, data: staging.Bytes) -> None:
        count = files.read_into(handle, data.data, entry.payload_at + at)
        found, first = _checksums(data, entry.unit), at // entry.unit
        if count != len(data) or found != checksums[first : first + len(found)]:
            raise ValueError("its content is damaged")
        if not staging.in_ram(piece):
            staging.write(piece, data)

    _each_piece(read, targets, offset, entry.unit)


def write_file(
    handle: int,
    entry: DiskEntry,
    tokens: Tokens,
    payload: Sequence[torch.Tensor],
    deadline: Callable[[], float],
) -> None:
    checksums = np.zeros(entry.units, "<u4")

    def write(at: int, piece: torch.Tensor, data: staging.Bytes) -> None:
        check_time(deadline)
        if not staging.in_ram(piece):
            staging.read(piece, data)
        elif at + len(data) == entry.payload_bytes:
            data = data.copy()  # a running sequence may be writing in the rest of the last page
        found, first = _checksums(data, entry.unit), at // entry.unit
        checksums[first : first + len(found)] = found
        files.write_at(handle, data.data, entry.payload_at + at)

    _each_piece(write, payload, 0, entry.unit)
    index = entry.header + tokens.tobytes() + checksums.tobytes()
    files.write_at(handle, memoryview(index + struct.pack("<I", zlib.crc32(index))), 0)


def check_time(deadline: Callable[[], float]) -> None:
    if time.monotonic() > deadline():
        raise TimeoutError("there was no time left")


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
                work(at, piece, piece.numpy() if staging.in_ram(piece) else buffer[: len(piece)])

    if count == 1:
        return work_through(0)
    with ThreadPoolExecutor(count, thread_name_prefix="mag-store") as threads:
        list(threads.map(work_through, range(count)))
