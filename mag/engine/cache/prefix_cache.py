"""One model's prefix cache: what a session can resume from, what it holds, and what must go."""

from __future__ import annotations

import bisect
import math
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from mag.engine.cache.budget import MemoryBudget
from mag.engine.cache.radix_tree import CacheKind, Node, Tokens, pages_for
from mag.engine.cache.tiers import Tiers
from mag.errors import OutOfMemoryError
from mag.kernels.control import PAGE_TOKENS
from mag.kernels.executor import Executor

if TYPE_CHECKING:
    from mag.engine.placement.placer import Placement
    from mag.engine.speculative.draft_model import DraftModel

DEVICE_CHECKPOINTS = 2  # of one conversation, where there is RAM for the others to wait in
_RECENT_CHECKPOINTS, _OLDER_CHECKPOINTS = 4, 4  # of one conversation, in memory
_NEARLY_FREE = 16  # tokens that are quicker to read again than a state snapshot is to move
_LEAST_EVICTION = 32 << 20  # bytes; smaller pieces would only make many small files


class PrefixMatch(NamedTuple):
    node: Node  # a session can resume at its end
    known: int  # tokens whose KV is cached: beyond `node`, there is no state to go with them


@dataclass(eq=False)
class Lease:
    """What a running session holds: a slot, a pinned path, and the pages that it is writing."""

    slot: int
    node: Node
    owner: str
    pages: list[int] = field(default_factory=list)  # from the one that holds position `node.end`
    room: int = 0  # the positions below this have pages
    ready: bool | None = None  # None while being restored, False if that failed


class PrefixCache:
    def __init__(
        self,
        executor: Executor,
        tiers: Tiers,
        budget: MemoryBudget,
        placed: Placement,
        smaller: DraftModel | None = None,
    ) -> None:
        """A cache of experts, and what a `smaller` model that drafts holds, are booked here too."""
        self.tiers, self.tree, self.recurrent = tiers, tiers.tree, tiers.recurrent
        self.pages, self.states = tiers.device
        self.leases: dict[Lease, None] = {}
        self.placed, self.smaller, self.spill = placed, smaller, executor.home.spill
        self.executors = [executor, *([smaller.executor] if smaller else [])]
        self.weight_bytes = sum(each.weight_bytes for each in self.executors)
        self._executor, self._budget = executor, budget
        self._slots = range(executor.slots)
        self._checkpoints = range(executor.slots, executor.states.capacity)

    @property
    def scratch_bytes(self) -> int:
        return sum(each.scratch_bytes for each in self.executors)

    @property
    def fixed_bytes(self) -> int:
        return self.weight_bytes + self.scratch_bytes

    @property
    def pooled_bytes(self) -> int:
        pools = sum(e.pages.backed_bytes + e.states.backed_bytes for e in self.executors)
        return pools + (self.spill.cache_bytes if self.spill else 0)

    @property
    def ram_bytes(self) -> int:
        return self.tiers.ram_bytes

    def pinned_bytes(self) -> int:
        pages = sum(node.device_pages() for node in self.tree.nodes if node.pins)
        return self.bytes_for(pages) + sum(map(self.lease_bytes, self.leases))

    def lease_bytes(self, lease: Lease) -> int:
        """Its state, and those of its pages that are not in the tree."""
        shared = bool(lease.pages) and lease.pages[:1] == lease.node.kv.device[-1:]
        return self.bytes_for(len(lease.pages) - shared, 1)

    def bytes_for(self, pages: int, states: int = 0) -> int:
        return pages * self.pages.pool.item_bytes + states * self.states.pool.item_bytes

    def longest_session(self, most: int) -> tuple[int, str]:
        """The tokens, up to `most`, that one session could hold by itself, and why no more."""
        budget, pool = self._budget, self.pages.pool
        room = budget.highest_limit - budget.overhead - self.fixed_bytes - budget.rounding

        def too_many(pages: int) -> bool:
            return self.bytes_for(pages, 1) > room or not pool.could_hold(pages)

        pages = bisect.bisect(range(1, pages_for(most) + 1), False, key=too_many)
        cause = budget.figures() if pool.could_hold(pages + 1) else "its further devices are full"
        return min(most, pages * PAGE_TOKENS), cause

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

    def acquire(self, node: Node, owner: str) -> Lease | None:
        """Begin a session at `node`, or raise `OutOfMemoryError`.

        `None` if making room cost what it was to resume from, so that a new match is needed.
        """
        now = time.monotonic()
        node.state.used = now
        self.tree.pin(node, 1, now)
        missing = [step for step in node.path() if not step.kv.device]
        try:
            slot = self._take_state(self._slots, urgent=True)
        except OutOfMemoryError:
            self.tree.pin(node, -1, now)
            raise
        lease, pages = Lease(slot, node, owner, room=node.end), []
        self.leases[lease] = None
        if missing:
            above = missing[0].parent.kv.device if missing[0].parent else []
            count = node.pages.stop - missing[0].pages.start
            try:
                pages = self._take_pages(count, above[-1] if above else None)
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

    def open(self, lease: Lease) -> None:
        """Point a ready lease's slot at its cached pages."""
        self._map(lease, 0, _whole_pages(lease.node.path()))

    def extend(self, lease: Lease, end: int) -> None:
        """Give positions below `end` pages to be written in, or raise `OutOfMemoryError`."""
        first = lease.node.end // PAGE_TOKENS + len(lease.pages)
        count = pages_for(end) - first
        if count <= 0:
            return
        last = next(reversed(lease.pages or lease.node.kv.device), None)
        if lease.pages or lease.node.end % PAGE_TOKENS == 0 or last is None:
            new = self._take_pages(count, last)
        elif self.pages.users[last] == 1:  # nobody needs the rest of the cached page
            new = self._take_pages(count - 1, last)
            new[:0] = self.pages.share([last])
        else:
            new = self._take_pages(count, last)
            self.pages.pool.copy(last, new[0])
        self._map(lease, first, new)
        lease.pages += new
        lease.room = (first + count) * PAGE_TOKENS

    def try_extend(self, lease: Lease, end: int) -> bool:
        """`extend` for what a session can do without."""
        try:
            self.extend(lease, end)
        except OutOfMemoryError:
            return False
        return True

    def publish(self, lease: Lease, tokens: Tokens, *, checkpoint: bool) -> None:
        """Put a session's KV for `tokens` in the tree, as queued steps will leave it.

        With `checkpoint`, its state goes too, and must then have seen exactly these tokens.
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
                    step.kv.device, step.kv.sound = self.pages.share(own), False
            whole = _whole_pages(chain)
            if whole != lease.pages[: len(whole)]:  # the tree had them: one copy is enough
                self._map(lease, first, whole)
            self.pages.release(lease.pages[: len(whole)])
            lease.node, lease.pages = node, lease.pages[len(whole) :]
        if checkpoint and self.recurrent and len(tokens) == lease.node.end > 0:
            self._checkpoint(lease, now)

    def release(self, lease: Lease) -> None:
        del self.leases[lease]
        self.pages.release(lease.pages)
        self.states.release([lease.slot])
        self.tree.pin(lease.node, -1, time.monotonic())
        for node in [node for node in lease.node.upward() if node.withdrawn]:
            self.tiers.erase(node, CacheKind.KV)
        self.tree.prune(lease.node)

    def vouch(self, lease: Lease) -> None:
        """Note that what a session went by has given it finite logits."""
        for node in lease.node.upward():
            node.kv.sound = node.state.sound = True

    def withdraw(self, lease: Lease) -> None:
        """Take out of every tier what a session went by, but for what has served another well."""
        for node in lease.node.path():
            if not node.kv.sound:
                for below in reversed(self.tree.withdraw(node)):
                    self.tiers.erase(below, CacheKind.STATE)
                    self.tiers.erase(below, CacheKind.KV)
                return
            if not node.state.sound:
                self.tiers.erase(node, CacheKind.STATE)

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
            self.tiers.spill(node, CacheKind.STATE)
        if kind is CacheKind.STATE:
            return True
        if self.recurrent and not (node.state or node.children):
            self.tiers.drop(node, CacheKind.KV)  # nothing can resume from it
            return True
        surplus = len(node.pages) - max(size, _LEAST_EVICTION) / self.pages.pool.stored_bytes
        if surplus >= 1:
            self.tree.split(node, (node.pages.start + int(surplus)) * PAGE_TOKENS)
        self.tiers.spill(node, CacheKind.KV)
        return True

    def evict_unused_since(self, moment: float) -> None:
        if self.smaller:
            self.smaller.release(moment)
        while (used := self.oldest()) is not None and used <= moment:
            self.evict()

    def trim(self) -> bool:
        return self.pages.trim() | self.states.trim()

    def settle(self) -> bool:
        """Wait for a transfer to end, if any is under way."""
        return self.tiers.transfers.wait_for_one()

    def _victim(self, kinds: Iterable[CacheKind]) -> tuple[Node, CacheKind] | None:
        found = []
        for node in self.tree.nodes:
            if node.state.device and CacheKind.STATE in kinds:
                found.append((node, CacheKind.STATE))
            free = node.kv.device and not node.pins and CacheKind.KV in kinds
            if free and not any(child.kv.device for child in node.children.values()):
                found.append((node, CacheKind.KV))
        return min(found, key=lambda pair: pair[0].copies(pair[1]).used, default=None)

    def _map(self, lease: Lease, first: int, pages: list[int]) -> None:
        if pages:
            self._executor.tables.map_pages(lease.slot, first, pages)

    def _take_pages(self, count: int, after: int | None) -> list[int]:
        while (items := self.pages.choose_run(count, after)) is None:
            self._free_an_item(CacheKind.KV)
        self._budget.back(self.pages, items, urgent=True)
        return items

    def _take_state(self, among: range, *, urgent: bool) -> int:
        while (item := self.states.choose_one(among)) is None:
            self._free_an_item(CacheKind.STATE)
        self._budget.back(self.states, [item], urgent=urgent)
        return item

    def _free_an_item(self, kind: CacheKind) -> None:
        if not (self.settle() or self.evict(0, [kind])):
            raise OutOfMemoryError("the cache's addresses are used up")

    def _checkpoint(self, lease: Lease, now: float) -> None:
        node = lease.node
        node.owner, node.state.used = lease.owner, now
        if not node.state.device:
            node.state.sound = False
            self._limit_checkpoints(node)
            try:
                item = self._take_state(self._checkpoints, urgent=False)
            except OutOfMemoryError:  # straight down from the slot, which no step may touch yet
                node.state.device = self.states.share([lease.slot])
                self.tiers.spill(node, CacheKind.STATE)
                while self.states.users[lease.slot] > 1:
                    self.settle()
            else:
                self.states.pool.copy(lease.slot, item)
                node.state.device = [item]
            self.tree.version += 1

    def _limit_checkpoints(self, new: Node) -> None:
        """Thin out the conversation's older state snapshots, and keep only its latest on the device."""
        related = self.tree.nodes if new.owner else new.upward()
        others = [
            node
            for node in related
            if node is not new and node.owner == new.owner and (node.state.device or node.state.ram)
        ]
        others.sort(key=lambda node: (-node.state.used, -node.end))
        older = others[_RECENT_CHECKPOINTS - 1 :]
        if len(older) > _OLDER_CHECKPOINTS:
            on_path = set(new.upward())
            least = min(older, key=lambda n: (n in on_path and _is_opening(n), _tokens_saved(n)))
            self.tiers.drop(least, CacheKind.STATE)
        if self._budget.ram_cap or not self._budget.on_host:
            for node in [node for node in others if node.state.device][DEVICE_CHECKPOINTS - 1 :]:
                if _tokens_saved(node) > _NEARLY_FREE:
                    self.tiers.spill(node, CacheKind.STATE)
                else:
                    self.tiers.drop(node, CacheKind.STATE)


def _report(lease: Lease) -> Callable[[bool], None]:
    def done(sound: bool) -> None:
        lease.ready = sound

    return done


def _whole_pages(chain: Iterable[Node]) -> list[int]:
    """The device's pages that a chain fills to their ends."""
    pages = []
    for node in chain:
        pages += node.kv.device[: node.end // PAGE_TOKENS - node.pages.start]
    return pages


def _tokens_saved(node: Node) -> int:
    """What would have to be read again without the node's state snapshot."""
    return node.end - next((n.end for n in node.upward() if n is not node and n.state), 0)


def _is_opening(node: Node) -> bool:
    """Whether its state snapshot is the first on its path, where siblings are likeliest to branch."""
    return _tokens_saved(node) == node.end
