"""The memory behind a stage's scratch. It only grows, and what is in it never moves."""

from __future__ import annotations

from bisect import bisect_right

import torch

from mag.kernels.memory.pool import Arena, Pool
from mag.kernels.memory.slabs import Slabs

ADDRESSES, _ITEM = 16 << 30, 2 << 20
_LEAST_GRANULES = 8  # of a slab


class Workspace:
    """A `Room` in one reserved range."""

    def __init__(self, arena: Arena) -> None:
        self._pool = Pool(arena, _ITEM, ADDRESSES // _ITEM)
        self.address = self._pool.address

    @property
    def backed_bytes(self) -> int:
        return self._pool.backed_bytes

    def fit(self, start: int, size: int) -> int:
        return start

    def place(self, start: int, size: int) -> int:
        return self.address + start

    def reserve(self, size: int) -> None:
        self._pool.hold(range(-(-size // _ITEM)))

    def view(self, address: int, size: int) -> torch.Tensor:
        start = address - self.address
        return self._pool.view(0, self._pool.capacity)[start : start + size]

    def close(self) -> None:
        self._pool.close()


class SlabWorkspace:
    """A `Room` of slabs, counted end to end. A block that fits in none adds one."""

    def __init__(self, slabs: Slabs) -> None:
        self._slabs = slabs
        self._taken: list[torch.Tensor] = []
        self._edges = [0]
        self.place(0, 0)

    @property
    def backed_bytes(self) -> int:
        return self._edges[-1]

    def fit(self, start: int, size: int) -> int:
        for edge in self._edges[bisect_right(self._edges, start) :]:
            if start + size <= edge:
                break
            start = edge
        return start

    def place(self, start: int, size: int) -> int:
        if start == self.backed_bytes:
            size = max(self._slabs.rounded(size), _LEAST_GRANULES * self._slabs.granule)
            self._taken.append(self._slabs.take(size))
            self._edges.append(start + size)
        index = bisect_right(self._edges, start) - 1
        return self._taken[index].data_ptr() + start - self._edges[index]

    def reserve(self, size: int) -> None:
        """`place` has done that."""

    def view(self, address: int, size: int) -> torch.Tensor:
        slab = next(s for s in self._taken if 0 <= address - s.data_ptr() < len(s))
        return slab[address - slab.data_ptr() :][:size]

    def close(self) -> None:
        self._slabs.give_back(self._taken)
        self._edges = [0]
