"""Pages and states behind `Pool`'s surface, where arrays have no lasting address.

MLX updates an array in place only if nothing else refers to its buffer, and queued work that reads
it does. An update of a pool would then copy all of it. So no step writes to a pool. It returns what
is new, and the host stores that through a NumPy view, which unified memory allows.
"""

from __future__ import annotations

import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np
import numpy.typing as npt
import torch

from mag.errors import OutOfMemoryError
from mag.kernels.backends.mlx.records import record_words
from mag.kernels.ir import ops
from mag.kernels.ir.control import PAGE_TOKENS
from mag.kernels.ir.weights import KvType
from mag.kernels.memory.pool import Pool

Bytes = npt.NDArray[np.uint8]
Ints = npt.NDArray[np.int32]


def bucket(pages: int, per_doubling: int) -> int:
    """Rounded up to one of a few sizes, each of which is traced by itself."""
    step = max(4, (1 << pages.bit_length()) // (2 * per_doubling))
    return -(-pages // step) * step


class _ArrayPool(Pool, ABC):
    """`read` and `writing` run on other threads, and touch only the host's views."""

    def __init__(self, item_bytes: int, capacity: int, settle: Callable[[], None]) -> None:
        """`settle` returns once the results of all queued steps are stored."""
        self.item_bytes, self.capacity, self._held = item_bytes, capacity, set()
        self._settle, self._lock = settle, threading.RLock()

    def view(self, item: int, count: int = 1) -> torch.Tensor:
        """A copy."""
        with self._lock:
            return torch.from_numpy(np.concatenate([self._get(item + i) for i in range(count)]))

    @contextmanager
    def writing(self, item: int, count: int) -> Iterator[torch.Tensor]:
        whole = np.empty((count, self.item_bytes), np.uint8)
        yield torch.from_numpy(whole).flatten()
        with self._lock:
            for i, data in enumerate(whole):
                self._put(item + i, data)

    def copy(self, source: int, target: int) -> None:
        self._settle()
        with self._lock:
            self._put(target, self._get(source))

    def fill_with_noise(self, count: int) -> None:
        with self.writing(0, count) as data:
            data.random_(0x10, 0x30)

    def _new(self, items: Iterable[int]) -> list[int]:
        new = sorted(set(items) - self._held)
        if new and not (new[0] >= 0 and new[-1] < self.capacity):
            raise IndexError(f"the pool has {self.capacity} items")
        return new

    @abstractmethod
    def _get(self, item: int) -> Bytes: ...

    @abstractmethod
    def _put(self, item: int, data: Bytes) -> None: ...


class Pages(_ArrayPool):
    """An array [places * PAGE_TOKENS + 1, heads, words] for each KV cache. Its last row stays zero.

    Held items are packed into places. The arrays grow and shrink in steps of at most an eighth, one
    KV cache at a time.
    """

    def __init__(
        self,
        kv_caches: Sequence[ops.KVCache],
        kv: KvType,
        capacity: int,
        settle: Callable[[], None],
    ) -> None:
        self.kv_caches = [kv_cache for kv_cache in kv_caches if not kv_cache.window]
        self.arrays = [
            mx.zeros((1, s.heads, record_words(s, kv)), mx.uint32) for s in self.kv_caches
        ]
        self.places = np.full(capacity, -1, np.int32)  # by item
        self.size = 0  # in places
        self._views = [np.asarray(array) for array in self.arrays]
        self._free: list[int] = []
        super().__init__(PAGE_TOKENS * sum(view.nbytes for view in self._views), capacity, settle)

    @property
    def backed_bytes(self) -> int:
        return self.size * self.item_bytes

    def bytes_for(self, count: int, *, first: bool = False) -> int:
        return bucket(count, 8) * self.item_bytes

    def cost(self, items: Iterable[int]) -> int:
        wanted = bucket(len(self._held) + len(set(items) - self._held), 8)
        return max(0, wanted - self.size) * self.item_bytes

    def hold(self, items: Iterable[int]) -> None:
        new = self._new(items)
        if len(new) > len(self._free):
            self._resize(bucket(len(self._held) + len(new), 8))
        self.places[new] = [self._free.pop() for _ in new]
        self._held.update(new)

    def drop(self, items: Iterable[int]) -> None:
        if not (gone := list(self._held.intersection(items))):
            return
        self._settle()
        self._held.difference_update(gone)
        self._free += self.places[gone].tolist()
        self.places[gone] = -1
        if (size := bucket(len(self._held), 8)) < self.size:
            with self._lock:
                free = (place for place in self._free if place < size)
                for item in np.flatnonzero(self.places >= size).tolist():
                    data, self.places[item] = self._get(item), next(free)
                    self._put(item, data)
                with suppress(OutOfMemoryError):  # the larger arrays serve until the next change
                    self._resize(size)

    def store(self, items: Ints, positions: Ints, records: Iterable[npt.NDArray[Any]]) -> None:
        """Write tokens' records, [tokens, heads, words] for each KV cache, into their pages."""
        places = self.places[items]
        held = places >= 0  # a session may have ended since its step was queued
        rows = (places * PAGE_TOKENS + positions % PAGE_TOKENS)[held]
        for view, new in zip(self._views, records, strict=True):
            view[rows] = new[held]

    def _resize(self, size: int) -> None:
        """No item has a place from `size` on."""
        with self._lock:
            self._set_size(min(size, self.size))
            for i in range(len(self.arrays)):
                self._reallocate(i, size)
                mx.clear_cache()
            self._set_size(size)

    def _reallocate(self, i: int, size: int) -> None:
        old, kept = self._views[i], self.size * PAGE_TOKENS
        try:
            array = mx.zeros((size * PAGE_TOKENS + 1, *old.shape[1:]), mx.uint32)
            view = np.asarray(array)
        except (RuntimeError, MemoryError) as error:
            raise OutOfMemoryError(f"MLX has no room for {size} pages: {error}") from error
        view[:kept] = old[:kept]
        self.arrays[i], self._views[i] = array, view

    def _set_size(self, size: int) -> None:
        self.size = size
        self._free = np.setdiff1d(np.arange(size), self.places)[::-1].tolist()

    def _parts(self, item: int) -> list[Bytes]:
        first = int(self.places[item]) * PAGE_TOKENS
        return [view[first : first + PAGE_TOKENS].view(np.uint8).ravel() for view in self._views]

    def _get(self, item: int) -> Bytes:
        return _joined(self._parts(item))

    def _put(self, item: int, data: Bytes) -> None:
        for part in self._parts(item):
            part[:], data = data[: len(part)], data[len(part) :]


class StatePart(NamedTuple):
    """One op's share of a session's state. Its numbers have 32 bits."""

    shape: tuple[int, ...]
    dtype: type[np.generic] = np.float32


def state_parts(steps: Sequence[ops.Op], kv: KvType) -> Mapping[object, StatePart]:
    """By KV cache, or by the op's key. Windows and convolutions keep last inputs, oldest first."""
    parts: dict[object, StatePart] = {}
    for op in steps:
        for kv_cache in (kv_cache for kv_cache in op.find(ops.KVCache) if kv_cache.window):
            parts[kv_cache] = StatePart(
                (kv_cache.window, kv_cache.heads, record_words(kv_cache, kv)), np.uint32
            )
        for key, shape in op.states.items():
            conv = isinstance(key, ops.CausalConv1d) and key
            parts[key] = StatePart((conv.span, shape[1]) if conv else shape)
    return parts


@dataclass(eq=False)
class Group:
    """The states of sessions that step together: an array [sessions, ...] for each part."""

    slots: tuple[int, ...]
    size: int
    arrays: list[mx.array]


class States(_ArrayPool):
    """A running session's state is a row of a group, which passes from step to step uncopied.

    Snapshots, and sessions whose group has broken up, are bytes that are never changed.
    """

    def __init__(
        self, parts: Mapping[object, StatePart], capacity: int, settle: Callable[[], None]
    ) -> None:
        self.parts = parts
        self._sizes = [4 * math.prod(part.shape) for part in parts.values()]
        self._homes: dict[int, Group | Bytes] = {}
        super().__init__(sum(self._sizes), capacity, settle)

    @property
    def backed_bytes(self) -> int:
        return len(self._held) * self.item_bytes

    def bytes_for(self, count: int, *, first: bool = False) -> int:
        return count * self.item_bytes

    def cost(self, items: Iterable[int]) -> int:
        return len(set(items) - self._held) * self.item_bytes

    def hold(self, items: Iterable[int]) -> None:
        self._held.update(self._new(items))

    def drop(self, items: Iterable[int]) -> None:
        if gone := self._held.intersection(items):
            self._held -= gone
            with self._lock:
                self._break_up(gone)
            mx.clear_cache()

    def group(self, slots: tuple[int, ...], size: int, fresh: Sequence[int]) -> Group:
        """With `size` rows. The `fresh` slots start from zero."""
        with self._lock:
            found = self._homes.get(slots[0])
            same = isinstance(found, Group) and (found.slots, found.size) == (slots, size)
            if same and not fresh and all(self._homes.get(slot) is found for slot in slots):
                assert isinstance(found, Group)
                return found
            rows = np.zeros((size, self.item_bytes), np.uint8)
            for row, slot in enumerate(slots):
                if slot not in fresh:
                    rows[row] = self._get(slot)
            self._break_up(slots)
            pieces = np.split(rows, np.cumsum(self._sizes, dtype=int), 1)
            arrays = [
                mx.array(piece.view(part.dtype).reshape(size, *part.shape))
                for piece, part in zip(pieces, self.parts.values(), strict=False)
            ]
            group = Group(slots, size, arrays)
            self._homes |= dict.fromkeys(slots, group)
            return group

    def _break_up(self, leaving: Iterable[int]) -> None:
        """Those who stay behind would keep all rows of their group's arrays alive."""
        for home in [self._homes.pop(slot, None) for slot in leaving]:
            for slot in home.slots if isinstance(home, Group) else ():
                if self._homes.get(slot) is home:
                    self._homes[slot] = self._get(slot)

    def _get(self, item: int) -> Bytes:
        home = self._homes.get(item)
        if not isinstance(home, Group):
            return np.zeros(self.item_bytes, np.uint8) if home is None else home
        row = home.slots.index(item)
        return _joined([np.asarray(array)[row].ravel().view(np.uint8) for array in home.arrays])

    def _put(self, item: int, data: Bytes) -> None:
        self._homes[item] = data


def _joined(parts: Sequence[Bytes]) -> Bytes:
    return np.concatenate([np.empty(0, np.uint8), *parts])
