"""A device's memory as blocks that go with their last reference, and the copies to and from it."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from mag.kernels.backends.vulkan.driver.adapters import Adapter
from mag.kernels.backends.vulkan.driver.api import ffi, lib
from mag.kernels.backends.vulkan.driver.device import Device
from mag.kernels.backends.vulkan.driver.memory import Buffer, BufferAllocator, Where
from mag.kernels.backends.vulkan.driver.queue import Queue
from mag.kernels.planning.scratch import ALIGNMENT, aligned

Bytes = npt.NDArray[np.uint8]
_SMALL, _CHUNK = 256 << 10, 2 << 20  # small blocks share an allocation: drivers allow 4,096 in all
_PIECE, _PIECES = 4 << 20, 4  # of the ring that copies pass through


class Owned:
    """A buffer that is freed after its last reference, once the queue has done with it."""

    def __init__(self, gpu: GpuContext, buffer: Buffer) -> None:
        self.gpu, self.buffer = gpu, buffer
        free = partial(gpu.memory.free, buffer)
        weakref.finalize(self, gpu.queue.afterwards, free).atexit = False


class Location(NamedTuple):
    """A byte of a buffer."""

    owner: Owned
    offset: int

    @property
    def address(self) -> int:
        return self.owner.buffer.address + self.offset

    def plus(self, count: int) -> Location:
        return Location(self.owner, self.offset + count)


class GpuContext:
    """Any thread may use it. Copies are in order with all else on the queue."""

    def __init__(self, adapter: Adapter) -> None:
        self.adapter, self.device = adapter, Device(adapter)
        self.queue, self.memory = Queue(self.device), BufferAllocator(self.device)
        self._ring = self.memory.take(_PIECE * _PIECES, "host")
        self._ring_bytes = self.memory.mapped(self._ring)
        self._passed = 0  # bytes through the ring
        self._left_at = [0] * _PIECES  # for each piece, the last submission that uses it
        self._chunk: weakref.ref[Owned] | None = None
        self._chunk_used = 0

    def take(self, size: int, where: Where = "device") -> Location:
        """An aligned block, whose content is undefined."""
        size = aligned(max(size, 1))
        with self.queue.lock:
            self.queue.reached(0)  # which frees what it can
            if size > _SMALL or where == "host":
                return self._own(size, where)
            chunk = self._chunk and self._chunk()
            if not chunk or self._chunk_used + size > _CHUNK:
                chunk, self._chunk_used = self._own(_CHUNK, where)
                self._chunk = weakref.ref(chunk)
            self._chunk_used += size
            return Location(chunk, self._chunk_used - size)

    def write(self, target: Location, source: Bytes) -> None:
        """`source` is free again at once."""
        for done, at, count in self._through_ring(len(source)):
            self._ring_bytes[at : at + count] = source[done : done + count]
            self._copy(self._ring, at, target.owner.buffer, target.offset + done, count)

    def read(self, source: Location, target: Bytes) -> None:
        """`target` is filled by the time that a later submission has been waited for."""
        for done, at, count in self._through_ring(len(target)):
            self._copy(source.owner.buffer, source.offset + done, self._ring, at, count)
            arrived = self._ring_bytes[at : at + count]
            self.queue.afterwards(partial(np.copyto, target[done : done + count], arrived))

    def copy(self, source: Location, target: Location, count: int) -> None:
        if count:
            self._copy(
                source.owner.buffer, source.offset, target.owner.buffer, target.offset, count
            )

    def fill(self, target: Location, count: int, word: int) -> None:
        """Of whole, aligned words."""
        with self.queue.loose() as commands:
            lib.vkCmdFillBuffer(commands, target.owner.buffer.handle, target.offset, count, word)

    def _own(self, size: int, where: Where) -> Location:
        buffer = self.memory.take(size, where)
        if buffer.address % ALIGNMENT:
            self.memory.free(buffer)
            buffer = self.memory.take(size + ALIGNMENT, where)
        return Location(Owned(self, buffer), -buffer.address % ALIGNMENT)

    def _copy(self, source: Buffer, start: int, target: Buffer, at: int, count: int) -> None:
        with self.queue.loose() as commands:
            region = ffi.new("VkBufferCopy*", (start, at, count))
            lib.vkCmdCopyBuffer(commands, source.handle, target.handle, 1, region)

    def _through_ring(self, size: int) -> Iterator[tuple[int, int, int]]:
        """Stretches of the ring: bytes done, where in the ring, and how many. It holds the lock."""
        done = 0
        while done < size:
            with self.queue.lock:
                piece, used = divmod(self._passed % (_PIECE * _PIECES), _PIECE)
                awaited = self._left_at[piece]
                if free := used or self.queue.reached(awaited):
                    count = min(size - done, _PIECE - used)
                    yield done, piece * _PIECE + used, count
                    done, self._passed = done + count, self._passed + aligned(count)
                    if not self._passed % _PIECE:
                        self._left_at[piece] = self.queue.submit()
            if not free:  # without the lock, so that steps can be queued meanwhile
                self.queue.wait(awaited)


gpu_of = cache(GpuContext)  # drivers allow few devices, so all of a process's backends share one
