"""Whose memory is whose: the bytes that each session has to itself, and those that it shares."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping

from mag.engine.cache.paging import Lease
from mag.engine.cache.prefix_cache import PrefixCache, own_pages
from mag.engine.cache.radix_tree import Node


class MemoryStats:
    """One model's own and shared bytes. The tree is walked again only after a change."""

    def __init__(self, cache: PrefixCache) -> None:
        self._cache = cache
        self._counted: object = None
        self._sessions: dict[str, tuple[int, int]] = {}
        self._own = self._shared = 0  # pinned pages

    def update(self, ends: Mapping[str, Node | None]) -> None:
        """`ends` has, by session id, the end of what each has in the cache."""
        cache, nodes = self._cache, self._cache.tree.nodes
        if self._counted == (cache.tree.version, ends):
            return
        self._counted = cache.tree.version, ends
        paths = {
            session: [node for node in end.upward() if node in nodes] if end else []
            for session, end in ends.items()
        }
        users = Counter(node for path in paths.values() for node in path)
        sizes = {n: cache.bytes_for(n.device_pages(), len(n.state.device)) for n in users}
        self._sessions = {session: _split(path, users, sizes) for session, path in paths.items()}
        pinned = {node: node.device_pages() for node in cache.tree.on_device() if node.pins}
        self._own, self._shared = _split(pinned, {node: node.pins for node in pinned}, pinned)

    def session(self, id: str, lease: Lease | None) -> tuple[int, int]:
        """Own and shared bytes."""
        own, shared = self._sessions[id]
        if lease in self._cache.leases:
            own += self._cache.bytes_for(own_pages(lease), 1)
        return own, shared

    def running(self, device: str) -> tuple[int, int]:
        """Own and shared bytes of all running sequences, on one of the model's devices."""
        cache, leases = self._cache, self._cache.leases
        own = cache.bytes_for(self._own + sum(map(own_pages, leases)), len(leases), device)
        return own, cache.bytes_for(self._shared, 0, device)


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
