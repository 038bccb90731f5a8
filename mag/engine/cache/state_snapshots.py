"""Copies of recurrent state. It cannot be rewound, so a hybrid model resumes only at one.

What is kept follows from the tree, from use and from the memory budget, and never from a name. A
new snapshot thins out only those on its own path, so every branch keeps its tip.
"""

from __future__ import annotations

from mag.engine.cache.budget import MemoryBudget
from mag.engine.cache.paging import Lease, PageManager
from mag.engine.cache.radix_tree import Node
from mag.engine.cache.tiers import Tiers
from mag.engine.cache.units import CacheKind
from mag.errors import OutOfMemoryError

ON_DEVICE = 2  # of one path, where there is RAM for the others to wait in
_RECENT, _OLDER = 4, 4  # of one path, in memory
_NEARLY_FREE = 16  # tokens that are quicker to prefill again than a snapshot is to move
_TWIGS_SHARE = 1 / 8  # of the memory in which they wait


class StateSnapshots:
    """Takes state snapshots, and thins out the older ones."""

    def __init__(
        self, tiers: Tiers, paging: PageManager, budget: MemoryBudget, items: range
    ) -> None:
        """`items` are those of the state pool that are no slots."""
        self._tiers, self._paging, self._budget, self._items = tiers, paging, budget, items
        self._states = tiers.device[CacheKind.STATE]

    def take(self, lease: Lease, now: float) -> None:
        """Of the lease's slot, which must have seen just the tokens up to its node's end."""
        node, states = lease.node, self._states
        node.state.used = now
        if node.state.device:
            return
        node.state.sound = False
        self._thin_out_path(node)
        self._thin_out_twigs(node, now)
        try:
            item = self._paging.take_state(self._items, urgent=False)
        except OutOfMemoryError:  # straight down from the slot, which no step may touch yet
            self._tiers.tree.place(node, CacheKind.STATE, states.share([lease.slot]))
            self._tiers.offload(node, CacheKind.STATE)
            while states.users[lease.slot] > 1:
                self._tiers.transfers.wait_for_one()
        else:
            states.pool.copy(lease.slot, item)
            self._tiers.tree.place(node, CacheKind.STATE, [item])
        self._tiers.tree.version += 1

    def _thin_out_path(self, new: Node) -> None:
        """Drop an older snapshot of the path, and keep only its latest on the device."""
        others = [node for node in new.upward() if node is not new and node.state.in_memory]
        others.sort(key=lambda node: (-node.state.used, -node.end))
        older = others[_RECENT - 1 :]
        if len(older) > _OLDER:
            least = min(older, key=lambda node: (_is_opening(node), _tokens_saved(node)))
            self._tiers.drop(least, CacheKind.STATE)
        for node in [node for node in others if node.state.device][ON_DEVICE - 1 :]:
            self._demote(node)

    def _thin_out_twigs(self, new: Node, now: float) -> None:
        """A twig is a single turn that a later prompt has passed by, and none has gone on from.

        It may be a new sibling's, or a reply that was rewritten or retried and never comes back.
        So twigs wait off the device, and within a share of the memory.
        """
        for fork in new.upward():
            for child in list(fork.children.values()) if fork is not new else ():
                if not (child.pins or child.resumed):
                    for node in [n for n in child.downward() if n.state.in_memory]:
                        node.passed_by = True
                        self._demote(node)
        twigs = [n for n in self._tiers.tree.in_memory() if n.passed_by and n.state.in_memory]
        room = _TWIGS_SHARE * (self._budget.ram_limit or self._budget.soft_limit)

        def worth(node: Node) -> tuple[bool, float]:
            return not node.children, _tokens_saved(node) / (1 + now - node.state.used)

        while len(twigs) > room // self._states.pool.stored_bytes:
            least = min(twigs, key=worth)  # one by one, since the next snapshot then saves more
            twigs.remove(least)
            self._tiers.drop(least, CacheKind.STATE)

    def _demote(self, node: Node) -> None:
        """Off the device, unless the device is the host and there is no RAM tier beside it."""
        if node.state.device and (self._budget.ram_cap or not self._budget.on_host):
            if _tokens_saved(node) > _NEARLY_FREE or not node.children:
                self._tiers.offload(node, CacheKind.STATE)
            else:
                self._tiers.drop(node, CacheKind.STATE)


def _tokens_saved(node: Node) -> int:
    """What would have to be prefilled again without the node's snapshot."""
    return node.end - next((n.end for n in node.upward() if n is not node and n.state), 0)


def _is_opening(node: Node) -> bool:
    """Whether its snapshot is the first on its path, where siblings are likeliest to branch."""
    return _tokens_saved(node) == node.end
