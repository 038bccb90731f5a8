"""Equal-sized items in one reserved address range that is backed only where it is used."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Protocol

import torch

from mag.errors import OutOfMemoryError, cause_of
from mag.system.memory import Reservation


class Arena(Protocol):
    """An address range that never moves, so compiled steps stay valid as memory comes and goes."""

    granule: int  # bytes backed or released at a time
    data: torch.Tensor  # uint8, the whole range

    def back(self, index: int) -> None:
        """Put memory behind a granule, or raise `OutOfMemoryError`."""

    def release(self, indexes: list[int]) -> None:
        """Give granules back, after any queued work has finished with them."""


class HostArena:
    """An `Arena` in the host's memory."""

    granule = 1 << 16

    def __init__(self, size: int) -> None:
        size = -(-size // self.granule) * self.granule
        try:
            self._addresses = Reservation(size)
        except OSError as error:
            problem = f"cannot reserve {size} bytes of addresses: {cause_of(error)}"
            raise OutOfMemoryError(problem) from error
        self.data = torch.frombuffer(self._addresses.buffer, dtype=torch.uint8)

    def back(self, index: int) -> None:
        try:
            self._addresses.back(index * self.granule, self.granule)
        except OSError as error:
            raise OutOfMemoryError(f"the system has no memory left: {error.strerror}") from error

    def release(self, indexes: list[int]) -> None:
        for index in indexes:
            self._addresses.discard(index * self.granule, self.granule)


class Pool:
    """The caller chooses indexes. A newly held item's content is undefined."""

    def __init__(self, arena: Arena, item_bytes: int, capacity: int) -> None:
        self.item_bytes = item_bytes
        self.capacity = capacity
        self._arena = arena
        self._held: set[int] = set()
        self._users: Counter[int] = Counter()  # held items in each granule

    @property
    def address(self) -> int:
        return self._arena.data.data_ptr()

    @property
    def stored_bytes(self) -> int:
        """Of an item that leaves the pool for RAM or disk."""
        return self.item_bytes

    @property
    def backed_bytes(self) -> int:
        return len(self._users) * self._arena.granule

    @property
    def vacant_bytes(self) -> int:
        """What it takes beyond `backed_bytes`, for items that must keep their place."""
        return 0

    @property
    def elsewhere(self) -> Mapping[str, Pool]:
        """Its parts on further devices, by their labels."""
        return {}

    def on(self, device: str) -> Pool:
        """Its part on the further device of that label, or else itself."""
        return self.elsewhere.get(device, self)

    def offsets(self, items: Sequence[int]) -> list[int]:
        """Bytes from `address` to each of some held items."""
        return [item * self.item_bytes for item in items]

    def numbers(self, items: Sequence[int]) -> Sequence[int]:
        """The same, counted in items. They may be negative."""
        return items

    def cost(self, items: Iterable[int]) -> int:
        """The further bytes that holding `items` would take."""
        needed = {granule for item in items for granule in self._granules(item)}
        return sum(granule not in self._users for granule in needed) * self._arena.granule

    def bytes_for(self, count: int, *, first: bool = False) -> int:
        """The most that so many adjacent items take: wherever they start, or if `first`, from 0."""
        if not (size := count * self.item_bytes):
            return 0
        granule = self._arena.granule
        latest_start = 0 if first else granule - math.gcd(self.item_bytes, granule)  # in a granule
        return -(-(latest_start + size) // granule) * granule

    def hold(self, items: Iterable[int]) -> None:
        """Back all of `items`, or none of them."""
        new = set(items) - self._held
        if new and not (min(new) >= 0 and max(new) < self.capacity):
            raise IndexError(f"the pool has {self.capacity} items")
        uses = Counter(granule for item in new for granule in self._granules(item))
        backed: list[int] = []
        try:
            for granule in sorted(g for g in uses if g not in self._users):
                self._arena.back(granule)
                backed.append(granule)
        except OutOfMemoryError:
            self._arena.release(backed)
            raise
        self._users.update(uses)
        self._held |= new

    def drop(self, items: Iterable[int]) -> None:
        empty = []
        for item in self._held.intersection(items):
            self._held.remove(item)
            for granule in self._granules(item):
                self._users[granule] -= 1
                if not self._users[granule]:
                    del self._users[granule]
                    empty.append(granule)
        if empty:
            self._arena.release(empty)

    def clear(self) -> None:
        self.drop(list(self._held))

    def close(self) -> None:
        self.clear()

    def view(self, item: int, count: int = 1) -> torch.Tensor:
        """Adjacent held items as bytes on the device. Copies are ordered with queued steps."""
        return self._arena.data[item * self.item_bytes : (item + count) * self.item_bytes]

    def read(self, item: int, count: int) -> torch.Tensor:
        """Adjacent items as they are stored. It may be a copy."""
        return self.view(item, count)

    @contextmanager
    def writing(self, item: int, count: int) -> Iterator[torch.Tensor]:
        """Bytes to fill with what `read` gave. They are in the pool once the block has ended."""
        yield self.view(item, count)

    def copy(self, source: int, target: int) -> None:
        self.view(target).copy_(self.view(source))

    def fill_with_noise(self, count: int) -> None:
        """For timing: read as codes, scales or floats, the first items hold small numbers."""
        self.view(0, count).random_(0x10, 0x30)

    def _granules(self, item: int) -> range:
        if not self.item_bytes:
            return range(0)
        start, granule = item * self.item_bytes, self._arena.granule
        return range(start // granule, (start + self.item_bytes - 1) // granule + 1)
