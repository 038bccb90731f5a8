"""Radix trees over tokens. They know where each stretch's KV and state are, and move nothing."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import numpy as np

from mag.engine.cache.units import CacheKind, Tokens, common_length, pages_for
from mag.kernels.ir.control import PAGE_TOKENS

if TYPE_CHECKING:  # it imports torch
    from mag.engine.cache.disk_entry import DiskEntry


@dataclass(eq=False, slots=True)
class Copies:
    """One thing's copies in each tier. It is a user of every pool item that it lists."""

    device: list[int] = field(default_factory=list)
    ram: list[int] = field(default_factory=list)
    entry: DiskEntry | None = None  # a KV entry may cover neighbouring nodes too
    used: float = 0.0  # monotonic seconds
    dropped: float | None = None  # when it last lost a copy in memory
    sound: bool = False  # a reply that went by it has had finite logits to its end
    offloaded: Future[None] | None = None  # the transfer that fills `ram`

    @property
    def in_memory(self) -> bool:
        return bool(self.device or self.ram)

    @property
    def saved(self) -> bool:
        return self.entry is not None and not self.entry.lost

    @property
    def clean(self) -> bool:
        """Whether a lower tier has all of it, so that it can leave the device at once."""
        moving = self.offloaded if self.ram else self.entry.written if self.entry else None
        return bool(self.ram or self.saved) and (moving is None or moving.done())

    def __bool__(self) -> bool:
        return self.in_memory or self.saved


@dataclass(eq=False, slots=True, weakref_slot=True)
class Node:
    """Positions `start` to `end`, with every page that they touch.

    Each page is valid from its own beginning, so where a node starts inside a page, its first page
    is the parent's last or a copy of it. KV is on the device only if the parent's is.
    """

    parent: Node | None
    start: int
    tokens: Tokens
    children: dict[int, Node] = field(default_factory=dict)  # by first token
    kv: Copies = field(default_factory=Copies)
    state: Copies = field(default_factory=Copies)  # after `end` tokens
    resumed: bool = False  # a sequence has begun at it, or beyond it
    passed_by: bool = False  # since it was last on a sequence's path, another has branched off it
    pins: int = 0  # leases that reach this node or go past it
    salt: str = ""  # that of its root
    withdrawn: int = 0  # if not 0, no match finds it, and it goes with its last lease

    @property
    def key(self) -> int:
        """Among its parent's children. No token is negative."""
        return -self.withdrawn or int(self.tokens[0])

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    @property
    def pages(self) -> range:
        """Page numbers, as a session counts them."""
        return range(self.start // PAGE_TOKENS, pages_for(self.end))

    def copies(self, kind: CacheKind) -> Copies:
        return self.kv if kind is CacheKind.KV else self.state

    def upward(self) -> Iterator[Node]:
        """This node and its ancestors, without the root."""
        node = self
        while node.parent is not None:
            yield node
            node = node.parent

    def downward(self) -> list[Node]:
        """This node and all below it, each after its parent."""
        nodes = [self]
        for node in nodes:
            nodes += node.children.values()
        return nodes

    def path(self) -> list[Node]:
        return list(self.upward())[::-1]

    def prefix(self) -> Tokens:
        return np.concatenate([node.tokens for node in self.path()])

    def device_pages(self) -> int:
        """Without a first page that is also the parent's last."""
        pages, above = self.kv.device, self.parent.kv.device if self.parent else []
        return len(pages) - bool(pages and above and pages[0] == above[-1])


def last_use(thing: tuple[Node, CacheKind]) -> float:
    node, kind = thing
    return node.copies(kind).used


class RadixTree:
    """Every cached prefix of one model, in whichever tier."""

    def __init__(self, share: Callable[[Copies], None]) -> None:
        """`share` adds a user to the items of some copies."""
        self.roots: dict[str, Node] = {}  # by cache salt, so that no match crosses between them
        self.nodes: dict[Node, None] = {}  # all but the roots, in a repeatable order
        self.version = 0  # rises whenever what is on the device, or who uses it, changes
        self.placements = 0  # rises whenever something comes onto the device
        self._share = share
        self._placed: dict[Node, None] = {}  # all that are in memory, and some that have left it

    def in_memory(self) -> list[Node]:
        """On the device or in RAM. The disk may have many times as many."""
        self._placed = {n: None for n in self._placed if n.kv.in_memory or n.state.in_memory}
        return list(self._placed)

    def on_device(self) -> list[Node]:
        return [node for node in self.in_memory() if node.kv.device or node.state.device]

    def place(self, node: Node, kind: CacheKind, items: list[int]) -> None:
        """Give a node its copy on the device."""
        node.copies(kind).device, self._placed[node] = items, None
        self.placements += 1

    def root(self, salt: str) -> Node:
        if salt not in self.roots:
            self.roots[salt] = Node(None, 0, np.zeros(0, np.int32), salt=salt)
        return self.roots[salt]

    def walk(self, tokens: Tokens, node: Node) -> Iterator[tuple[Node, int]]:
        """The nodes below `node` that `tokens` enter, each with the position matched so far."""
        while node.end < len(tokens) and (child := node.children.get(int(tokens[node.end]))):
            matched = child.start + common_length(child.tokens, tokens[child.start :])
            yield child, matched
            if matched < child.end:
                return
            node = child

    def insert(self, tokens: Tokens, node: Node) -> Node:
        """The node below `node` that ends where `tokens` do. What is new has no copies yet."""
        for child, matched in list(self.walk(tokens, node)):
            node = self.split(child, matched)
        if node.end < len(tokens):
            node = self._adopt(Node(node, node.end, tokens[node.end :].copy()))
        return node

    def split(self, node: Node, at: int) -> Node:
        """The node that ends at `at`. `node` itself keeps its end, and so its meaning."""
        if at == node.end:
            return node
        cut, first = at - node.start, node.pages.start
        above, below = pages_for(at) - first, at // PAGE_TOKENS - first
        kv = node.kv
        self._share(Copies(kv.device[below:above], kv.ram[below:above]))
        upper = self._adopt(Node(node.parent, node.start, node.tokens[:cut], pins=node.pins))
        upper.resumed = node.resumed
        upper.kv = replace(kv, ram=kv.ram[:above])
        self.place(upper, CacheKind.KV, kv.device[:above])
        kv.device, kv.ram = kv.device[below:], kv.ram[below:]
        node.parent, node.start, node.tokens = upper, at, node.tokens[cut:]
        self._adopt(node)
        return upper

    def withdraw(self, top: Node) -> list[Node]:
        """Hide a node and all below it from matches, and list them."""
        nodes = top.downward()
        for node in nodes:
            assert node.parent is not None
            del node.parent.children[node.key]
            node.withdrawn = self.version = self.version + 1
            node.parent.children[node.key] = node
        return nodes

    def pin(self, node: Node, change: int, now: float) -> None:
        for step in node.upward():
            step.pins += change
            step.kv.used, step.passed_by = now, False
        self.version += 1

    def prune(self, node: Node) -> None:
        """Remove `node` if it is a leaf with nothing left, and likewise its ancestors."""
        while node.parent is not None and node in self.nodes:
            if node.children or node.pins or node.kv or node.state:
                break
            del node.parent.children[node.key], self.nodes[node]
            self._placed.pop(node, None)
            node = node.parent
        self.version += 1

    def sweep(self) -> None:
        """Remove the leaves whose last copy was a file that has since been lost."""
        for node in [n for n in self.nodes if not (n.children or n.pins or n.kv or n.state)]:
            self.prune(node)

    def close(self) -> None:
        """Unlink the nodes. One that is still referred to then keeps only its own path."""
        for node in (*self.roots.values(), *self.nodes):
            node.children = {}
        self.nodes, self._placed = {}, {}

    def _adopt(self, node: Node) -> Node:
        assert node.parent is not None
        node.parent.children[node.key], node.salt = node, node.parent.salt
        self.nodes[node] = None
        self.version += 1
        return node
