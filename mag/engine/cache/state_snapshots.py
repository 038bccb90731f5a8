"""Copies of recurrent state. It cannot be rewound, so a hybrid model resumes only at one."""

from __future__ import annotations

from mag.engine.cache.budget import MemoryBudget
from mag.engine.cache.paging import Lease, PageManager
from mag.engine.cache.radix_tree import Node
from mag.engine.cache.tiers import Tiers
from mag.engine.cache.units import CacheKind
from mag.errors import OutOfMemoryError

ON_DEVICE = 2  # of one conversation, where there is RAM for the others to wait in
_RECENT, _OLDER = 4, 4  # of one conversation, in memory
_NEARLY_FREE = 16  # tokens that are quicker to prefill again than a snapshot is to move


class StateSnapshots:
    """Takes state snapshots, and thins out a conversation's older ones."""

    def __init__(
        self, tiers: Tiers, paging: PageManager, budget: MemoryBudget, items: range
    ) -> None:
        """`items` are those of the state pool that are no slots."""
        self._tiers, self._paging, self._budget, self._items = tiers, paging, budget, items
        self._states = tiers.device[CacheKind.STATE]

    def take(self, lease: Lease, now: float) -> None:
        """Of the lease's slot, which must have seen just the tokens up to its node's end."""
        node, states = lease.node, self._states
        node.owner, node.state.used = lease.owner, now
        if node.state.device:
            return
        node.state.sound = False
        self._thin_out(node)
        try:
            item = self._paging.take_state(self._items, urgent=False)
        except OutOfMemoryError:  # straight down from the slot, which no step may touch yet
            node.state.device = states.share([lease.slot])
            self._tiers.offload(node, CacheKind.STATE)
            while states.users[lease.slot] > 1:
                self._tiers.transfers.wait_for_one()
        else:
            states.pool.copy(lease.slot, item)
            node.state.device = [item]
        self._tiers.tree.version += 1

    def _thin_out(self, new: Node) -> None:
        """Drop an older snapshot of the conversation, and keep only its latest on the device."""
        related = self._tiers.tree.nodes if new.owner else new.upward()
        others = [
            node
            for node in related
            if node is not new and node.owner == new.owner and (node.state.device or node.state.ram)
        ]
        others.sort(key=lambda node: (-node.state.used, -node.end))
        older = others[_RECENT - 1 :]
        if len(older) > _OLDER:
            on_path = set(new.upward())
            least = min(older, key=lambda n: (n in on_path and _is_opening(n), _tokens_saved(n)))
            self._tiers.drop(least, CacheKind.STATE)
        if self._budget.ram_cap or not self._budget.on_host:
            for node in [node for node in others if node.state.device][ON_DEVICE - 1 :]:
                if _tokens_saved(node) > _NEARLY_FREE:
                    self._tiers.offload(node, CacheKind.STATE)
                else:
                    self._tiers.drop(node, CacheKind.STATE)


def _tokens_saved(node: Node) -> int:
    """What would have to be prefilled again without the node's snapshot."""
    return node.end - next((n.end for n in node.upward() if n is not node and n.state), 0)


def _is_opening(node: Node) -> bool:
    """Whether its snapshot is the first on its path, where siblings are likeliest to branch."""
    return _tokens_saved(node) == node.end
