"""Pools made of plain allocations, for a device that cannot back an address range on demand."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby

import numpy as np
import torch

from mag.errors import MagError, OutOfMemoryError
from mag.kernels.memory import staging
from mag.kernels.memory.pool import HostArena, Pool
from mag.kernels.memory.tables import upload
from mag.kernels.planning.scratch import ALIGNMENT

_SLAB_GRANULES, _LEAST_PAGES = 8, 8  # in a slab of pages


class Slabs:
    """Takes a device's memory a slab at a time. A slab goes with its last reference."""

    def __init__(self, device: torch.device, reason: str, granule: int = 2 << 20) -> None:
        """`reason` is for the user. The device rounds large allocations up to a `granule`."""
        self.device, self.reason, self.granule = device, reason, granule

    def rounded(self, size: int) -> int:
        return -(-size // self.granule) * self.granule

    def take(self, size: int) -> torch.Tensor:
        if self.device.type == "cpu":
            return HostArena(size).data[:size]
        try:
            return torch.empty(size, dtype=torch.uint8, device=self.device)
        except torch.OutOfMemoryError as error:
            raise OutOfMemoryError("the GPU is out of memory") from error

    def give_back(self, slabs: list[torch.Tensor]) -> None:
        """Empties the list, once queued work has finished with them."""
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        slabs.clear()
        torch.cuda.empty_cache()


class _Shelf:
    """An `Arena` whose granules are slabs, wherever they lie. `data` is the one that stays."""

    def __init__(self, slabs: Slabs, lasting: int, granule: int) -> None:
        self.data, self.granule = slabs.take(max(lasting, ALIGNMENT)), granule
        self.taken: dict[int, torch.Tensor] = {}
        self._slabs = slabs

    def back(self, index: int) -> None:
        self.taken[index] = self._slabs.take(self.granule)

    def release(self, indexes: list[int]) -> None:
        self._slabs.give_back([self.taken.pop(index) for index in indexes])

    def close(self) -> None:
        lasting, self.data = [self.data], torch.empty(0, dtype=torch.uint8)
        self._slabs.give_back(lasting)


class SlabPool(Pool):
    """The first `fixed` items are adjacent at `address`, held or not. The others come and go."""

    def __init__(
        self, slabs: Slabs, item_bytes: int, capacity: int, fixed: int = 0, *, paged: bool = False
    ) -> None:
        """Only `paged` items share slabs and have `numbers`, which cost one item's room a slab."""
        self._fixed, self._each, self._paged = fixed, 1, paged
        if paged and item_bytes:
            size = max(
                _SLAB_GRANULES * slabs.granule, slabs.rounded((_LEAST_PAGES + 1) * item_bytes)
            )
            self._each = min(size // item_bytes - 1, capacity)
        self._lasting = slabs.rounded(fixed * item_bytes)
        self._shelf = _Shelf(slabs, self._lasting, slabs.rounded((self._each + paged) * item_bytes))
        super().__init__(self._shelf, item_bytes, capacity)

    @property
    def backed_bytes(self) -> int:
        return super().backed_bytes + self._lasting - self.vacant_bytes

    @property
    def vacant_bytes(self) -> int:
        return self._lasting - len(self._held.intersection(range(self._fixed))) * self.item_bytes

    def bytes_for(self, count: int, *, first: bool = False) -> int:
        """The first `fixed` items share their slab, which `vacant_bytes` accounts for."""
        fixed = min(count, self._fixed)
        rest = count - fixed if self.item_bytes else 0
        latest_start = 0 if first else self._each - 1  # in a slab
        slabs = rest and -(-(latest_start + rest) // self._each)
        slabs = min(slabs, -(-(self.capacity - self._fixed) // max(self._each, 1)))
        return fixed * self.item_bytes + slabs * self._shelf.granule

    def offsets(self, items: Sequence[int]) -> list[int]:
        base = self.address
        return [slab.data_ptr() + start - base for slab, start in map(self._find, items)]

    def numbers(self, items: Sequence[int]) -> Sequence[int]:
        if not self.item_bytes:
            return items
        numbers = [offset // self.item_bytes for offset in self.offsets(items)]
        if max(map(abs, numbers), default=0) >= 2**31:
            raise MagError("the GPU's driver put slabs too far apart: use --device cpu")
        return numbers

    def close(self) -> None:
        self.clear()
        self._shelf.close()
        self._lasting = 0

    def view(self, item: int, count: int = 1) -> torch.Tensor:
        """Across slabs, a copy."""
        pieces = self._pieces(item, count)
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces)

    def read(self, item: int, count: int) -> torch.Tensor:
        """Across slabs, a copy on the host: it is the device's memory that is short."""
        pieces = self._pieces(item, count)
        if len(pieces) == 1:
            return pieces[0]
        whole = torch.empty(count * self.item_bytes, dtype=torch.uint8)
        with staging.together(pieces[0].device):
            for piece, part in zip(pieces, whole.split(list(map(len, pieces))), strict=True):
                staging.read(piece, part.numpy())
        return whole

    @contextmanager
    def writing(self, item: int, count: int) -> Iterator[torch.Tensor]:
        pieces = self._pieces(item, count)
        if len(pieces) == 1:
            yield pieces[0]
            return
        whole = torch.empty(count * self.item_bytes, dtype=torch.uint8)
        yield whole
        with staging.together(pieces[0].device):
            for piece, part in zip(pieces, whole.split(list(map(len, pieces))), strict=True):
                staging.write(piece, part.numpy())

    def fill_with_noise(self, count: int) -> None:
        for piece in self._pieces(0, count):
            piece.random_(0x10, 0x30)

    def _granules(self, item: int) -> range:
        if item < self._fixed or not self.item_bytes:
            return range(0)
        index = (item - self._fixed) // self._each
        return range(index, index + 1)

    def _find(self, item: int) -> tuple[torch.Tensor, int]:
        """A held item's slab, and where in that it starts."""
        if item < self._fixed or not self.item_bytes:
            return self._shelf.data, item * self.item_bytes
        index, place = divmod(item - self._fixed, self._each)
        slab = self._shelf.taken[index]
        skipped = (self.address - slab.data_ptr()) % self.item_bytes if self._paged else 0
        return slab, skipped + place * self.item_bytes

    def _pieces(self, item: int, count: int) -> list[torch.Tensor]:
        pieces = []
        for _, group in groupby(range(item, item + count), self._granules):
            items = list(group)
            slab, start = self._find(items[0])
            pieces.append(slab[start : start + len(items) * self.item_bytes])
        return pieces


class ListedPool(SlabPool):
    """No item has a fixed place. A table on the device has the `offsets` of the first ones."""

    def __init__(self, slabs: Slabs, item_bytes: int, capacity: int, table: torch.Tensor) -> None:
        super().__init__(slabs, item_bytes, capacity)
        self.table = table

    def hold(self, items: Iterable[int]) -> None:
        new = set(items) - self._held
        super().hold(new)
        for item in new.intersection(range(len(self.table))) if self.item_bytes else ():
            upload(self.table[item : item + 1], np.array(self.offsets([item]), np.int64))
