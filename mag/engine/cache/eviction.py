"""Which cached KV or state snapshot leaves the device next: the least recently used."""

from __future__ import annotations

import math
from collections.abc import Iterable

from mag.engine.cache.radix_tree import Node
from mag.engine.cache.tiers import Tiers
from mag.engine.cache.units import CacheKind
from mag.kernels.ir.control import PAGE_TOKENS

_LEAST_EVICTION = 32 << 20  # bytes; smaller pieces would only make many small files


class Evictor:
    """Frees device memory that no running sequence needs, from the ends of prefixes."""

    def __init__(self, tiers: Tiers) -> None:
        self._tiers, self._tree = tiers, tiers.tree
        self._pages, self._states = tiers.device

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
        if self._tiers.recurrent and not (node.state or node.children):
            self._tiers.drop(node, CacheKind.KV)  # nothing can resume from it
            return True
        surplus = len(node.pages) - max(size, _LEAST_EVICTION) / self._pages.pool.stored_bytes
        if surplus >= 1:
            self._tree.split(node, (node.pages.start + int(surplus)) * PAGE_TOKENS)
        self._tiers.offload(node, CacheKind.KV)
        return True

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
        found = []
        for node in self._tree.nodes:
            if node.state.device and CacheKind.STATE in kinds:
                found.append((node, CacheKind.STATE))
            free = node.kv.device and not node.pins and CacheKind.KV in kinds
            if free and not any(child.kv.device for child in node.children.values()):
                found.append((node, CacheKind.KV))
        return min(found, key=lambda pair: pair[0].copies(pair[1]).used, default=None)
