"""Places a step's activations in one buffer, reusing the room of those no longer needed."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Protocol

from mag.kernels.ir.ops import Op, Value

ALIGNMENT = 256


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


class Room(Protocol):
    """Memory whose offsets need not be adjacent on the device."""

    def fit(self, start: int, size: int) -> int:
        """The first offset from `start` on at which so many bytes are adjacent."""

    def place(self, start: int, size: int) -> int:
        """The address of an offset that `fit` gave."""


class Scratch:
    """Call `enter` for each op in turn; `temporary` then gives room that lasts for that op."""

    def __init__(
        self,
        room: Room,
        ops: Sequence[Op],
        size_of: Callable[[Value], int],
        kept: Collection[Value],
    ) -> None:
        """`kept` values come first, in order, and stay in place from before the step to after."""
        self.addresses: dict[Value, int] = {}
        self.size = 0
        self._room, self._size_of = room, size_of
        self._live: list[tuple[int, int, int]] = []  # start, end, index of the last op to use it
        self._keyed: dict[Hashable, int] = {}
        self._now, self._end = -1, len(ops)
        self._last_use = {value: i for i, op in enumerate(ops) for value in op.find(Value)}
        for value in kept:
            self.addresses[value] = self.lasting(size_of(value))

    def enter(self, op: Op) -> None:
        self._now += 1
        self._live = [block for block in self._live if block[2] >= self._now]
        for value in op.outputs:
            if value not in self.addresses:
                self.addresses[value] = self._place(self._size_of(value), self._last_use[value])

    def lasting(self, size: int) -> int:
        """Room from now to the end of the step."""
        return self._place(size, self._end)

    def once(self, key: Hashable, size: int) -> tuple[int, bool]:
        """`lasting` room that all who give the key share, and whether it is new."""
        if fresh := key not in self._keyed:
            self._keyed[key] = self.lasting(size)
        return self._keyed[key], fresh

    def forget_keys(self) -> None:
        self._keyed.clear()

    def temporary(self, size: int) -> int:
        return self._place(size, self._now)

    def _place(self, size: int, until: int) -> int:
        size = aligned(size)
        start = self._room.fit(0, size)
        for begin, end, _ in sorted(self._live):
            if begin - start >= size:
                break
            start = self._room.fit(max(start, end), size)
        self._live.append((start, start + size, until))
        self.size = max(self.size, start + size)
        return self._room.place(start, size)
