"""The paged KV cache as a running sequence sees it: a slot, and a page table that grows."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from mag.engine.cache.budget import MemoryBudget
from mag.engine.cache.eviction import Evictor
from mag.engine.cache.radix_tree import Node
from mag.engine.cache.tiers import Tiers
from mag.engine.cache.units import CacheKind, pages_for
from mag.errors import OutOfMemoryError
from mag.kernels.ir.control import PAGE_TOKENS

MapPages = Callable[[int, int, Sequence[int]], None]  # a slot, its first page, and the pool's


@dataclass(eq=False)
class Lease:
    """What a running sequence holds: a slot, a pinned path, and the pages that it is writing."""

    slot: int
    node: Node
    pages: list[int] = field(default_factory=list)  # from the one that holds position `node.end`
    room: int = 0  # the positions below this have pages
    ready: bool | None = None  # None while being restored, False if that failed
    table: array[int] = field(default_factory=lambda: array("i"))  # as its slot has it
    remapped: int = 0  # times that pages in `table` have been replaced


class PageManager:
    """Hands out pages and states within the memory budget, and keeps the slots' page tables."""

    def __init__(
        self, tiers: Tiers, evictor: Evictor, budget: MemoryBudget, map_pages: MapPages
    ) -> None:
        self._pages, self._states = tiers.device
        self._evictor, self._budget, self._map_pages = evictor, budget, map_pages

    def open(self, lease: Lease) -> None:
        """Point a ready lease's slot at its cached pages."""
        self.map(lease, 0, whole_pages(lease.node.path()))

    def extend(self, lease: Lease, end: int) -> None:
        """Give positions below `end` pages to be written in, or raise `OutOfMemoryError`."""
        first = lease.node.end // PAGE_TOKENS + len(lease.pages)
        count = pages_for(end) - first
        if count <= 0:
            return
        last = next(reversed(lease.pages or lease.node.kv.device), None)
        if lease.pages or lease.node.end % PAGE_TOKENS == 0 or last is None:
            new = self.take_pages(count, last)
        elif self._pages.users[last] == 1:  # nobody needs the rest of the cached page
            new = self.take_pages(count - 1, last)
            new[:0] = self._pages.share([last])
        else:  # copy on write
            new = self.take_pages(count, last)
            self._pages.pool.copy(last, new[0])
        self.map(lease, first, new)
        lease.pages += new
        lease.room = (first + count) * PAGE_TOKENS

    def try_extend(self, lease: Lease, end: int) -> bool:
        """`extend` for what a sequence can do without."""
        try:
            self.extend(lease, end)
        except OutOfMemoryError:
            return False
        return True

    def map(self, lease: Lease, first: int, pages: list[int]) -> None:
        if pages:
            lease.remapped += first < len(lease.table)
            lease.table[first : first + len(pages)] = array("i", pages)
            self._map_pages(lease.slot, first, pages)

    def take_pages(self, count: int, after: int | None) -> list[int]:
        while (items := self._pages.choose_run(count, after)) is None:
            self._free_an_item(CacheKind.KV)
        self._budget.back(self._pages, items, urgent=True)
        return items

    def take_state(self, among: range, *, urgent: bool) -> int:
        while (item := self._states.choose_one(among)) is None:
            self._free_an_item(CacheKind.STATE)
        self._budget.back(self._states, [item], urgent=urgent)
        return item

    def _free_an_item(self, kind: CacheKind) -> None:
        if not (self._evictor.settle() or self._evictor.evict(0, [kind])):
            raise OutOfMemoryError("the KV cache's addresses are used up")


def whole_pages(chain: Iterable[Node]) -> list[int]:
    """The device's pages that a chain fills to their ends."""
    pages = []
    for node in chain:
        pages += node.kv.device[: node.end // PAGE_TOKENS - node.pages.start]
    return pages
