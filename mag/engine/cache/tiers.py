"""Moves a tree's KV and state snapshots between the device, RAM and the disk."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from functools import partial
from itertools import groupby
from operator import itemgetter

import torch

from mag.engine.cache.allocator import Allocator, runs
from mag.engine.cache.budget import MemoryBudget
from mag.engine.cache.disk_entry import DiskEntry
from mag.engine.cache.disk_store import DiskStore
from mag.engine.cache.radix_tree import Copies, Node, RadixTree, last_use
from mag.engine.cache.transfers import Transfers, beside_steps
from mag.engine.cache.units import CacheKind
from mag.kernels.ir.control import PAGE_TOKENS
from mag.kernels.memory import staging
from mag.kernels.memory.pool import HostArena, Pool
from mag.kernels.runtime.executor import Executor

_RAM_TARGET = 0.85  # of the limit: writing ahead to disk keeps room for the next eviction
Source = tuple[Allocator | DiskEntry, list[int]]  # items of a pool, or of a file


class _RamArena(HostArena):
    granule = 1 << 20  # fewer calls to give a state snapshot back


class Tiers:
    """The device, RAM and the disk.

    A copy on its way down is listed at once, and one on its way up only once it is sound.
    """

    def __init__(
        self,
        executor: Executor,
        budget: MemoryBudget,
        store: DiskStore | None,
        key: bytes,
        wake: Callable[[], None],
    ) -> None:
        pools = executor.pages, executor.states
        self.device = [Allocator(pool) for pool in pools]  # by kind
        self.ram = [_ram_allocator(pool.stored_bytes, budget.ram_cap) for pool in pools]
        self.tree = RadixTree(self._share)
        self.transfers = Transfers(executor.backend, wake)
        self.recurrent = executor.graph.recurrent
        self._budget, self._store, self._key = budget, store, key
        self._handover: DiskStore | None = None  # has other replicas' files, with no disk tier
        self._deadline = math.inf
        self._ram_leaving = 0  # bytes that will be free once written
        self.root("")

    @property
    def ram_bytes(self) -> int:
        return sum(allocator.used_bytes for allocator in self.ram)

    @property
    def has_lower(self) -> bool:
        return bool(self._store or self._budget.ram_cap)

    def root(self, salt: str) -> Node:
        """The tree of a cache salt. At first use, it takes in that salt's saved prefixes."""
        known, root = salt in self.tree.roots, self.tree.root(salt)
        if self._store and not known:
            self._graft(self._store, root)
        return root

    def resumable(self, node: Node) -> bool:
        """Whether a sequence could go on from its KV. A hybrid needs a state snapshot for that."""
        return not self.recurrent or any(below.state or below.pins for below in node.downward())

    def offload(self, node: Node, kind: CacheKind) -> None:
        """Take something off the device. Its memory is free once the transfer has ended."""
        copies = node.copies(kind)
        if not (copies.ram or copies.saved or self._copy_to_ram(copies, kind)):
            self._save(node, kind)
        self.device[kind].release(copies.device)
        copies.device, copies.dropped = [], time.monotonic()
        self.tree.prune(node)

    def copy_ahead(self, node: Node, kind: CacheKind) -> None:
        """Begin a copy in RAM of something that stays on the device for now, if RAM has room."""
        copies, budget = node.copies(kind), self._budget
        size = len(copies.device) * self.ram[kind].pool.item_bytes
        if not (copies.ram or copies.saved) and budget.ram_held + size <= budget.ram_limit:
            self._copy_to_ram(copies, kind)

    def drop(self, node: Node, kind: CacheKind) -> None:
        """Forget something's copies in memory."""
        copies = node.copies(kind)
        self.device[kind].release(copies.device)
        self.ram[kind].release(copies.ram)
        copies.device, copies.ram, copies.dropped = [], [], time.monotonic()
        self.tree.prune(node)

    def erase(self, node: Node, kind: CacheKind) -> None:
        """Forget something's file too, and with it whatever else that file holds."""
        copies = node.copies(kind)
        if (store := self._store or self._handover) and copies.entry and copies.saved:
            copies.entry.lost, copies.entry.evicted = True, time.monotonic()
            self.transfers.write(partial(store.remove, copies.entry), lambda _: None)
        if kind is CacheKind.STATE or not node.pins:
            self.drop(node, kind)

    def restore(
        self,
        missing: Sequence[Node],
        pages: list[int],
        state: Node | None,
        slot: int,
        done: Callable[[bool], None],
    ) -> None:
        """Bring a chain of pinned nodes into `pages`, and a node's state snapshot into `slot`.

        The caller's use of `pages` passes to this.
        """
        moves: list[tuple[CacheKind, Source, list[int]]] = []
        at = 0
        for source in self._sources(missing, CacheKind.KV):
            moves.append((CacheKind.KV, source, pages[at : at + len(source[1])]))
            at += len(source[1])
        if state:
            moves.append((CacheKind.STATE, next(self._sources([state], CacheKind.STATE)), [slot]))
        held = [self._hold(a, items) for _, (a, items), _ in moves if isinstance(a, Allocator)]
        held.append((self.device[CacheKind.KV], pages))
        last, start = (missing[-1], missing[0].start) if missing else (None, 0)

        def attach(sound: bool) -> None:
            first = start // PAGE_TOKENS
            for node in last.upward() if last and sound else ():  # it may have been split meanwhile
                if node.start >= start and not node.kv.device:
                    own = pages[node.pages.start - first : node.pages.stop - first]
                    self.tree.place(node, CacheKind.KV, self.device[CacheKind.KV].share(own))
                    if not self._budget.due_to_leave:  # or it would soon be copied down again
                        self.ram[CacheKind.KV].release(node.kv.ram)
                        node.kv.ram = []
            self._let_go(held)
            done(sound)

        needed = [node.kv for node in missing] + ([state.state] if state else [])
        after = [copies.offloaded for copies in needed if copies.ram and copies.offloaded]
        self.transfers.restore(lambda: all(self._fetch(*move) for move in moves), attach, after)

    def trim_ram(self) -> None:
        """Keep below the limit, ahead of need."""
        self._evict_ram(self._budget.ram_held - int(_RAM_TARGET * self._budget.ram_limit))
        for allocator in self.ram:
            allocator.trim()

    def save_all(self, seconds: float) -> None:
        """Begin to write what is in memory, latest conversation first, as far as there is time."""
        if not self._store:
            return
        self._deadline = time.monotonic() + seconds
        nodes = sorted(self.tree.nodes, key=lambda node: (-node.kv.used, -node.end))
        wanted = []
        for leaf in (node for node in nodes if not node.children):
            path = leaf.path()
            resumable = [i for i, node in enumerate(path) if node.state]
            if self.recurrent:
                path = path[: resumable[-1] + 1] if resumable else []
            wanted += [(node, CacheKind.KV) for node in reversed(path)]
            wanted += [(path[i], CacheKind.STATE) for i in resumable[-1:]]
        wanted += [(node, CacheKind.STATE) for node in nodes if node.state]
        room = self._store.cap  # past it, older prefixes would push the newer ones out
        for node, kind in wanted:
            if room > 0 and node.copies(kind) and not node.copies(kind).saved:
                room -= self._save(node, kind, with_device=True, most=room)

    def export(self, node: Node, handover: DiskStore | None) -> Future[None] | None:
        """Save what another replica needs to resume at `node`. It can once the future is done.

        `handover` takes the place of a disk tier that is off.
        """
        self._handover = handover
        wanted = [(step, CacheKind.KV) for step in node.upward()]
        wanted += [(node, CacheKind.STATE)] if node.state else []
        entries = {entry for step, kind in wanted if (entry := step.copies(kind).entry)}
        for entry in entries:  # another replica may have made room for its own
            if not (entry.written and not entry.written.done()) and not entry.path.exists():
                entry.lost = True
        if not (store := self._store or handover) or not wanted:
            return None
        for step, kind in wanted:
            if step.copies(kind) and not step.copies(kind).saved:
                self._save(step, kind, with_device=True, most=store.cap, store=store)
        return self.transfers.write(lambda: None, lambda _: None)  # writes end in order

    def adopt(self, salt: str, handover: DiskStore | None) -> None:
        """Take in the prefixes of a cache salt that other replicas have saved since."""
        self._handover = handover
        if store := self._store or handover:
            self._graft(store, self.tree.root(salt))

    def close(self) -> None:
        self._deadline = 0
        self.transfers.close()
        self.tree.close()
        for allocator in self.ram:
            allocator.pool.clear()

    def _graft(self, store: DiskStore, root: Node) -> None:
        sizes = [allocator.pool.stored_bytes for allocator in self.device]
        every = (node.copies(kind) for node in root.downward() for kind in CacheKind)
        known = {copies.entry.path.name for copies in every if copies.entry and copies.saved}
        for age, (entry, tokens) in enumerate(store.scan(self._key_of(root), sizes, known)):
            if entry.kind is CacheKind.KV:
                self.tree.insert(tokens[: entry.start], root)
            for node in self.tree.insert(tokens, root).upward():
                copies = node.copies(entry.kind)
                if node.end > entry.start and not copies.in_memory:
                    copies.entry, copies.used = entry, age - 1e9  # older than anything in memory

    def _key_of(self, node: Node) -> bytes:
        return DiskStore.model_key(self._key, node.salt)

    def _share(self, copies: Copies) -> None:
        self.device[CacheKind.KV].share(copies.device)
        self.ram[CacheKind.KV].share(copies.ram)

    def _hold(self, allocator: Allocator, items: list[int]) -> tuple[Allocator, list[int]]:
        return allocator, allocator.share(items)

    def _let_go(self, held: Sequence[tuple[Allocator, list[int]]]) -> None:
        for allocator, items in held:
            allocator.release(items)
        self.tree.version += 1

    def _sources(self, chain: Sequence[Node], kind: CacheKind) -> Iterator[Source]:
        """The nearest copy of each item. A page that several nodes touch comes from the last."""
        parts: list[Source] = []
        for node in chain:
            copies, pages = node.copies(kind), node.pages
            count = len(pages) if node is chain[-1] else node.end // PAGE_TOKENS - pages.start
            if copies.in_memory:
                tier = self.device if copies.device else self.ram
                parts.append((tier[kind], (copies.device or copies.ram)[:count]))
            else:
                assert copies.entry
                first = pages.start - copies.entry.start // PAGE_TOKENS
                items = list(range(first, first + count)) if kind is CacheKind.KV else [0]
                parts.append((copies.entry, items))
        for place, group in groupby((part for part in parts if part[1]), itemgetter(0)):
            yield place, [item for _, items in group for item in items]

    def _fetch(self, kind: CacheKind, source: Source, targets: list[int]) -> bool:
        (place, items), pool = source, self.device[kind].pool
        if isinstance(place, Allocator):
            _copy(place.pool, items, pool, targets)
            return True
        store = self._store or self._handover
        assert store
        with ExitStack() as stack:
            views = [stack.enter_context(pool.writing(targets[at], n)) for at, n in runs(targets)]
            sound = store.read(place, items[0], views)
        store.touch([place])
        return sound

    def _copy_to_ram(self, copies: Copies, kind: CacheKind) -> bool:
        device, ram = self.device[kind], self.ram[kind]
        if not (items := self._take_ram(kind, len(copies.device))):
            return False
        copies.ram = items
        held = [self._hold(device, copies.device), self._hold(ram, items)]
        work = partial(_copy, device.pool, copies.device, ram.pool, items)
        copies.offloaded = self.transfers.offload(work, lambda _: self._let_go(held))
        return True

    def _take_ram(self, kind: CacheKind, count: int) -> list[int] | None:
        ram, budget = self.ram[kind], self._budget
        size = count * ram.pool.item_bytes
        if size > budget.ram_limit - (budget.ram_held - self.ram_bytes):
            return None
        while (excess := budget.ram_held + size - budget.ram_limit) > 0:
            if not (
                self._evict_ram(excess) or (self._ram_leaving and self.transfers.wait_for_one())
            ):
                return None
        ram.trim()
        if items := ram.choose_run(count):
            ram.take(items)
        return items

    def _evict_ram(self, size: int) -> bool:
        """Begin to free `size` bytes, and say whether anything new was begun."""
        size -= self._ram_leaving
        if size <= 0:
            return False
        held = [(n, k) for n in self.tree.in_memory() for k in CacheKind if n.copies(k).ram]
        held.sort(key=lambda pair: (self._needs_ram(*pair), last_use(pair), -pair[0].end))
        for node, kind in held:
            copies = node.copies(kind)
            if not (copies.device or copies.saved) and self.resumable(node):
                self._save(node, kind)
            size -= len(copies.ram) * self.ram[kind].pool.item_bytes
            self.ram[kind].release(copies.ram)
            copies.ram, copies.dropped = [], time.monotonic()
            self.tree.prune(node)
            if size <= 0:
                break
        return bool(held)

    def _needs_ram(self, node: Node, kind: CacheKind) -> bool:
        in_use = kind is CacheKind.KV and node.pins and node.kv.device
        return not in_use and self.resumable(node)

    def _save(
        self,
        node: Node,
        kind: CacheKind,
        *,
        with_device: bool = False,
        most: float = math.inf,
        store: DiskStore | None = None,
    ) -> int:
        """Queue one file and give its size. Unsaved ancestors join it: large files read faster."""
        if not (store := store or self._store) or node.withdrawn:
            return 0
        chain = [node]
        for above in list(node.upward())[1:] if kind is CacheKind.KV else ():
            if above.kv.saved or not (above.kv.ram or (with_device and above.kv.device)):
                break
            chain.append(above)
        chain.reverse()
        tokens, item_bytes = node.prefix(), self.device[kind].pool.stored_bytes
        start = chain[0].start if kind is CacheKind.KV else node.end - 1
        entry = store.entry(self._key_of(node), kind, tokens, start, item_bytes)
        if entry.size > most:
            return 0
        sources = self._sources(chain, kind)
        held = [self._hold(a, items) for a, items in sources if isinstance(a, Allocator)]
        leaving = item_bytes * sum(len(items) for a, items in held if a is self.ram[kind])
        self._ram_leaving += leaving
        for link in chain:
            link.copies(kind).entry = entry
        needed = list(dict.fromkeys(n.kv.entry for n in node.upward() if n.kv.entry))

        def write() -> None:
            store.touch(needed)  # a file is of no use without those above it, so they outlast it
            payload = [view for allocator, items in held for view in _views(allocator.pool, items)]
            store.write(entry, tokens, payload, lambda: self._deadline)
            store.touch(needed)

        def written(_: None) -> None:
            self._ram_leaving -= leaving
            entry.written = None
            self._let_go(held)

        from_device = any(allocator is self.device[kind] for allocator, _ in held)
        entry.written = self.transfers.write(write, written, from_device=from_device)
        return entry.size


def _ram_allocator(item_bytes: int, cap: int) -> Allocator:
    capacity = 2 * cap // item_bytes if item_bytes else 0  # twice over, so that runs stay whole
    return Allocator(Pool(_RamArena(max(1, capacity * item_bytes)), item_bytes, capacity))


def _views(pool: Pool, items: Sequence[int]) -> list[torch.Tensor]:
    return [pool.read(items[at], count) for at, count in runs(items)]


def _copy(source: Pool, items: Sequence[int], target: Pool, targets: Sequence[int]) -> None:
    for at, count in runs(items, targets):
        here = source.read(items[at], count)
        with target.writing(targets[at], count) as there:
            if not staging.in_ram(here):
                with beside_steps(here):
                    staging.read(here, there.numpy())
            else:
                with beside_steps(there):
                    staging.write(there, here.numpy())
