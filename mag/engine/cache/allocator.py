"""Chooses items of a pool, and counts who uses each."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from mag.kernels.memory.pool import Pool


class Allocator:
    """An item without users stays backed until `trim`, since unmapping waits for the device."""

    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self.users = np.zeros(pool.capacity, np.int32)
        self.used = 0  # items that have users
        self._spare: set[int] = set()

    @property
    def used_bytes(self) -> int:
        return self.used * self.pool.item_bytes

    def choose_run(self, count: int, after: int | None = None) -> list[int] | None:
        """Free items, adjacent to each other and to `after` as far as possible."""
        if self.used + count > self.pool.capacity:
            return None
        items: list[int] = []
        if after is not None:
            ahead = self.users[after + 1 : after + 1 + count]
            free = int(ahead.astype(bool).argmax()) if ahead.any() else len(ahead)
            items += range(after + 1, after + 1 + free)
        while len(items) < count:
            items += self._new_run(count - len(items), items)
        return items

    def choose_one(self, among: range) -> int | None:
        """A free item, backed already if there is such a one."""
        if spare := [item for item in self._spare if item in among]:
            return min(spare)
        free = np.flatnonzero(self.users[among.start : among.stop] == 0)
        return among.start + int(free[0]) if len(free) else None

    def take(self, items: Sequence[int]) -> None:
        """Become the first user of free items, or raise `OutOfMemoryError`."""
        self.pool.hold(items)
        self._spare.difference_update(items)
        self.users[items] = 1
        self.used += len(items)

    def share(self, items: Sequence[int]) -> list[int]:
        self.users[items] += 1
        return list(items)

    def release(self, items: Sequence[int]) -> None:
        indexes = np.asarray(items, np.intp)
        self.users[indexes] -= 1
        unused = indexes[self.users[indexes] == 0].tolist()
        self._spare.update(unused)
        self.used -= len(unused)

    def trim(self) -> bool:
        """Give back what has no users, and say whether there was any."""
        spare, self._spare = self._spare, set()
        self.pool.drop(spare)
        return bool(spare)

    def _new_run(self, count: int, chosen: Sequence[int]) -> range:
        """In the middle of the widest gap, so that both it and the run before it can grow."""
        taken = self.users != 0
        taken[chosen] = True
        edges = np.concatenate(([-1], np.flatnonzero(taken), [len(taken)]))
        widest = int(np.diff(edges).argmax())
        start, stop = int(edges[widest]) + 1, int(edges[widest + 1])
        if start:
            start += max(0, stop - start - count) // 2
        return range(start, min(start + count, stop))


def runs(*lists: Sequence[int]) -> Iterator[tuple[int, int]]:
    """(offset, count) of each stretch over which all of the equally long lists are adjacent."""
    if length := len(lists[0]):
        breaks = np.flatnonzero((np.diff(np.asarray(lists)) != 1).any(0)) + 1
        starts = [0, *breaks.tolist()]
        for start, stop in zip(starts, [*starts[1:], length], strict=True):
            yield start, stop - start
