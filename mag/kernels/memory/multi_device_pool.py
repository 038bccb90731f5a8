"""A pool that spans stages, so that the engine sees one."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

import torch

from mag.errors import OutOfMemoryError
from mag.kernels.memory.pool import Pool


class MultiDevicePool(Pool):
    """An item has a part on each stage. Sizes are the first stage's, but for `stored_bytes`."""

    def __init__(self, first: Pool, others: Mapping[str, Pool]) -> None:
        """The `others` are by their devices' labels."""
        vars(self).update(vars(first))
        self._others, self._parts = others, [first, *others.values()]

    @property
    def elsewhere(self) -> Mapping[str, Pool]:
        return self._others

    @property
    def stored_bytes(self) -> int:
        return sum(part.item_bytes for part in self._parts)

    @property
    def backed_bytes(self) -> int:
        return self._parts[0].backed_bytes

    def cost(self, items: Iterable[int]) -> int:
        return self._parts[0].cost(items)

    def bytes_for(self, count: int, *, first: bool = False) -> int:
        return self._parts[0].bytes_for(count, first=first)

    def view(self, item: int, count: int = 1) -> torch.Tensor:
        return self._parts[0].view(item, count)

    def hold(self, items: Iterable[int]) -> None:
        new = set(items) - self._held
        try:
            for part in self._parts:
                part.hold(new)
        except OutOfMemoryError:
            self.drop(new)
            raise

    def drop(self, items: Iterable[int]) -> None:
        items = list(items)
        for part in self._parts:
            part.drop(items)

    def copy(self, source: int, target: int) -> None:
        for part in self._parts:
            part.copy(source, target)

    def read(self, item: int, count: int) -> torch.Tensor:
        pieces = [part.read(item, count).cpu().view(count, part.item_bytes) for part in self._parts]
        return torch.cat(pieces, 1).flatten()

    @contextmanager
    def writing(self, item: int, count: int) -> Iterator[torch.Tensor]:
        whole = torch.empty(count, self.stored_bytes, dtype=torch.uint8)
        yield whole.flatten()
        pieces = whole.split([part.item_bytes for part in self._parts], 1)
        for part, piece in zip(self._parts, pieces, strict=True):
            with part.writing(item, count) as there:
                there.copy_(piece.flatten())
