"""One model's prefix cache: what a sequence can resume from, and what it leaves for the next."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import NamedTuple

from mag.engine.cache.budget import MemoryBudget
from mag.engine.cache.eviction import Evictor
from mag.engine.cache.paging import Lease, MapPages, PageManager, whole_pages
from mag.engine.cache.radix_tree import Node
from mag.engine.cache.state_snapshots import StateSnapshots
from mag.engine.cache.tiers import Tiers
from mag.engine.cache.units import CacheKind, Tokens
from mag.errors import OutOfMemoryError
from mag.kernels.ir.control import PAGE_TOKENS


class PrefixMatch(NamedTuple):
    """How much of a prompt the cache has."""

    node: Node  # a sequence can resume at its end
    known: int  # tokens whose KV is cached: beyond `node`, there is no state to go with them


class PrefixCache:
    """A radix tree over the paged KV cache. A running sequence holds a `Lease` on a path of it."""

    def __init__(self, tiers: Tiers, budget: MemoryBudget, slots: int, map_pages: MapPages) -> None:
        self.tiers, self.tree, self.recurrent = tiers, tiers.tree, tiers.recurrent
        self.pages, self.states = tiers.device
        self.leases: dict[Lease, None] = {}
        self.evictor = Evictor(tiers)
        self.paging = PageManager(tiers, self.evictor, budget, map_pages)
        self._slots, others = range(slots), range(slots, self.states.pool.capacity)
        self._snapshots = StateSnapshots(tiers, self.paging, budget, others)

    def pinned_bytes(self, device: str = "") -> int:
        pages = sum(node.device_pages() for node in self.tree.on_device() if node.pins)
        return self.bytes_for(pages + sum(map(own_pages, self.leases)), len(self.leases), device)

    def bytes_for(self, pages: int, states: int = 0, device: str = "") -> int:
        """On the further device of that label, or else on the first."""
        page, state = (each.pool.on(device).item_bytes for each in (self.pages, self.states))
        return pages * page + states * state

    def match(self, tokens: Tokens, salt: str) -> PrefixMatch:
        """The longest prefix of `tokens` that can be resumed from some tier."""
        last = resumable = self.tiers.root(salt)
        known = 0
        for node, matched in self.tree.walk(tokens, last):
            if not node.kv:
                break
            last, known = node, matched
            if node.state and matched == node.end:
                resumable = node
        return PrefixMatch(resumable if self.recurrent else self.tree.split(last, known), known)

    def acquire(self, node: Node) -> Lease | None:
        """Begin a sequence at `node`, or raise `OutOfMemoryError`.

        `None` if making room cost what it was to resume from, so that a new match is needed.
        """
        now = time.monotonic()
        node.state.used = now
        self.tree.pin(node, 1, now)
        for step in node.upward():
            step.resumed = True
        missing = [step for step in node.path() if not step.kv.device]
        try:
            slot = self.paging.take_state(self._slots, urgent=True)
        except OutOfMemoryError:
            self.tree.pin(node, -1, now)
            raise
        lease, pages = Lease(slot, node, room=node.end), []
        self.leases[lease] = None
        if missing:
            above = missing[0].parent.kv.device if missing[0].parent else []
            count = node.pages.stop - missing[0].pages.start
            try:
                pages = self.paging.take_pages(count, above[-1] if above else None)
            except OutOfMemoryError:
                self.release(lease)
                raise
        needs_state = self.recurrent and node.end > 0
        moved = any(step.kv.device or not step.kv for step in missing)
        if moved or (needs_state and not node.state):
            self.pages.release(pages)
            self.release(lease)
            return None
        if node.state.device:
            self.states.pool.copy(node.state.device[0], slot)
            needs_state = False
        if missing or needs_state:
            self.tiers.restore(missing, pages, node if needs_state else None, slot, _report(lease))
        else:
            lease.ready = True
        return lease

    def publish(self, lease: Lease, tokens: Tokens, *, snapshot: bool) -> None:
        """Put a sequence's KV for `tokens` in the tree, as queued steps will leave it.

        With `snapshot`, its state goes too, and must then have seen exactly these tokens.
        """
        now, before = time.monotonic(), lease.node
        if before.withdrawn:
            return
        if len(tokens) > before.end:
            node, first = self.tree.insert(tokens, before), before.end // PAGE_TOKENS
            self.tree.pin(node, 1, now)
            self.tree.pin(before, -1, now)
            chain = [step for step in node.path() if step.end > before.end]
            for step in chain:
                if not step.kv.device:
                    own = lease.pages[step.pages.start - first : step.pages.stop - first]
                    self.tree.place(step, CacheKind.KV, self.pages.share(own))
                    step.kv.sound = False
            whole = whole_pages(chain)
            if whole != lease.pages[: len(whole)]:  # the tree had them: one copy is enough
                self.paging.map(lease, first, whole)
            self.pages.release(lease.pages[: len(whole)])
            lease.node, lease.pages = node, lease.pages[len(whole) :]
        if snapshot and self.recurrent and len(tokens) == lease.node.end > 0:
            self._snapshots.take(lease, now)

    def release(self, lease: Lease) -> None:
        del self.leases[lease]
        self.pages.release(lease.pages)
        self.states.release([lease.slot])
        self.tree.pin(lease.node, -1, time.monotonic())
        for node in [node for node in lease.node.upward() if node.withdrawn]:
            self.tiers.erase(node, CacheKind.KV)
        self.tree.prune(lease.node)

    def vouch(self, lease: Lease) -> None:
        """Note that what a sequence went by has given it finite logits."""
        for node in lease.node.upward():
            node.kv.sound = node.state.sound = True

    def withdraw(self, lease: Lease) -> None:
        """Take out of every tier what a sequence went by, but for what has served another well."""
        for node in lease.node.path():
            if not node.kv.sound:
                for below in reversed(self.tree.withdraw(node)):
                    self.tiers.erase(below, CacheKind.STATE)
                    self.tiers.erase(below, CacheKind.KV)
                return
            if not node.state.sound:
                self.tiers.erase(node, CacheKind.STATE)


def own_pages(lease: Lease) -> int:
    """Those that are not in the tree."""
    return len(lease.pages) - (bool(lease.pages) and lease.pages[:1] == lease.node.kv.device[-1:])


def _report(lease: Lease) -> Callable[[bool], None]:
    def done(sound: bool) -> None:
        lease.ready = sound

    return done
