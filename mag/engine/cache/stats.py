"""Whose memory is whose: each session's own and shared bytes, and the device's by kind."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

from mag.engine.cache.radix_tree import CacheKind, Node
from mag.engine.reporting.sessions import SessionRow
from mag.engine.status.snapshot import MemoryStatus

if TYPE_CHECKING:
    from mag.engine.cache.prefix_cache import PrefixCache
    from mag.engine.lifecycle.loader import ModelLoader


class MemoryStats:
    """One model's. The tree is walked again only when it, or the list of sessions, has changed."""

    def __init__(self, cache: PrefixCache) -> None:
        self.cache = cache
        self._counted: object = None
        self._sessions: dict[SessionRow, tuple[int, int]] = {}
        self._own = self._shared = 0

    def update(self, conversations: Iterable[SessionRow]) -> None:
        cache, nodes = self.cache, self.cache.tree.nodes
        ends = {conversation: conversation.node for conversation in conversations}
        if self._counted == (cache.tree.version, ends):
            return
        self._counted = cache.tree.version, ends
        paths = {
            conversation: [node for node in end.upward() if node in nodes] if end else []
            for conversation, end in ends.items()
        }
        users = Counter(node for path in paths.values() for node in path)
        sizes = {n: cache.bytes_for(n.device_pages(), len(n.state.device)) for n in users}
        self._sessions = {c: _split(path, users, sizes) for c, path in paths.items()}
        pinned = {node: cache.bytes_for(node.device_pages()) for node in nodes if node.pins}
        self._own, self._shared = _split(pinned, {node: node.pins for node in pinned}, pinned)

    def session(self, conversation: SessionRow) -> tuple[int, int]:
        """Own and shared bytes."""
        own, shared = self._sessions[conversation]
        lease = conversation.seq.lease
        if lease in self.cache.leases:
            own += self.cache.lease_bytes(lease)
        return own, shared

    def running(self) -> tuple[int, int]:
        """Own and shared bytes of all running sessions."""
        return self._own + sum(map(self.cache.lease_bytes, self.cache.leases)), self._shared


def memory_status(device: ModelLoader, accounts: Iterable[MemoryStats]) -> MemoryStatus:
    budget, caches = device.budget, device.budget.caches
    running = [account.running() for account in accounts]
    own, shared = sum(pair[0] for pair in running), sum(pair[1] for pair in running)
    return MemoryStatus(
        weights=budget.loading + sum(cache.weight_bytes for cache in caches),
        own=own,
        shared=shared,
        evictable=sum(cache.pooled_bytes for cache in caches) - own - shared,
        scratch=sum(cache.scratch_bytes for cache in caches),
        overhead=budget.overhead,
        held=budget.held,
        limit=budget.limit,
        ram=budget.ram_held,
        ram_checkpoints=sum(cache.tiers.ram[CacheKind.STATE].used_bytes for cache in caches),
        disk=max(0, device.store.used_bytes) if device.store else 0,
    )


def _split(
    nodes: Iterable[Node], users: Mapping[Node, int], sizes: Mapping[Node, int]
) -> tuple[int, int]:
    own = shared = 0
    for node in nodes:
        if users[node] > 1:
            shared += sizes[node]
        else:
            own += sizes[node]
    return own, shared
