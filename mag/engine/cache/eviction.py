"""Which cached KV or state snapshot leaves the device next: the least recently used."""

from __future__ import annotations

import math
from collections.abc import Iterable

from mag.engine.cache.radix_tree import Node, last_use
from mag.engine.cache.tiers import Tiers
from mag.engine.cache.units import CacheKind
from mag.kernels.ir.control import PAGE_TOKENS

_LEAST_EVICTION = 32 << 20  # bytes; smaller pieces would only make many small files


class Evictor:
    """Frees device memory that no running sequence needs, from the ends of prefixes."""

    def __init__(self, tiers: Tiers) -> None:
        self._tiers, self._tree = tiers, tiers.tree
        self._pages, self._states = tiers.device
        self._queue: list[tuple[float, Node, CacheKind]] = []  # by last use, the oldest at its end
        self._placements = 0  # the tree's, when that was sorted

    def oldest(self) -> float | None:
        """When the next thing to be evicted was last used."""
        victim = self._victim(CacheKind)
        return victim[0].copies(victim[1]).used if victim else None

    def evict(self, size: float = math.inf, kinds: Iterable[CacheKind] = CacheKind) -> bool:
        """Move the least recently used thing down a tier, or about `size` bytes of its end."""
        if not (victim := self._victim(kinds)):
            return False
        node, kind = victim
        if node.state.device:
            self._tiers.offload(node, CacheKind.STATE)
        if kind is CacheKind.STATE:
            return True
        if self._useless(node):
            self._tiers.drop(node, CacheKind.KV)
            return True
        surplus = len(node.pages) - max(size, _LEAST_EVICTION) / self._pages.pool.stored_bytes
        if surplus >= 1:
            self._tree.split(node, (node.pages.start + int(surplus)) * PAGE_TOKENS)
        self._tiers.offload(node, CacheKind.KV)
        return True

    def relieve(self, size: float) -> bool:
        """While transfers hold device memory: evict what needs no copy, or else wait for one."""
        if not self._tiers.transfers.reading_device:
            return False
        victim = self._victim(CacheKind)
        return self.evict(size) if victim and self._leaves_at_once(*victim) else self.settle()

    def copy_ahead(self, size: float) -> None:
        """Copy the next `size` bytes to be evicted to RAM, so that no step waits for that."""
        if self._tiers.transfers.reading_device:
            return
        nodes = self._tree.on_device()
        cached = [(node, CacheKind.STATE) for node in nodes if node.state.device]
        cached += [(node, CacheKind.KV) for node in nodes if node.kv.device and not node.pins]
        for node, kind in sorted(cached, key=last_use):
            if size <= 0:
                return
            size -= len(node.copies(kind).device) * self._tiers.device[kind].pool.item_bytes
            if self._tiers.resumable(node):
                self._tiers.copy_ahead(node, kind)

    def evict_unused_since(self, moment: float) -> None:
        while (used := self.oldest()) is not None and used <= moment:
            self.evict()

    def trim(self) -> bool:
        """Give back the memory of items without users, and say whether there were any."""
        return self._pages.trim() | self._states.trim()

    def settle(self) -> bool:
        """Wait for a transfer to end, if any is under way."""
        return self._tiers.transfers.wait_for_one()

    def _victim(self, kinds: Iterable[CacheKind]) -> tuple[Node, CacheKind] | None:
        """A run of evictions sorts once, so a lowered cap takes time in step with what goes."""
        if self._placements != self._tree.placements:
            self._sort()
        for at in reversed(range(len(self._queue))):
            used, node, kind = self._queue[at]
            copies = node.copies(kind)
            if not copies.device:
                del self._queue[at]
            elif copies.used != used:  # a use only moves it back, so unseen ones do not matter
                self._sort()
                return self._victim(kinds)
            elif kind in kinds and (kind is CacheKind.STATE or _is_free_end(node)):
                return node, kind
        return None

    def _sort(self) -> None:
        kinds = CacheKind.STATE, CacheKind.KV
        things = [(n, k) for n in self._tree.on_device() for k in kinds if n.copies(k).device]
        self._queue = [(last_use(thing), *thing) for thing in sorted(things, key=last_use)][::-1]
        self._placements = self._tree.placements

    def _useless(self, node: Node) -> bool:
        return not (node.children or self._tiers.resumable(node))

    def _leaves_at_once(self, node: Node, kind: CacheKind) -> bool:
        if node.state.device and not node.state.clean:
            return False
        return kind is CacheKind.STATE or node.kv.clean or self._useless(node)


def _is_free_end(node: Node) -> bool:
    return not (node.pins or any(child.kv.device for child in node.children.values()))
