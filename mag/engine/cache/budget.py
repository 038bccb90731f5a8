"""What mag holds on the compute device and in RAM, against what it may hold."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

from mag.engine.options import EngineOptions
from mag.errors import OutOfMemoryError
from mag.hardware import available_memory, memory_limit

if TYPE_CHECKING:  # they import torch
    from mag.engine.cache.allocator import Allocator
    from mag.kernels.memory.expert_cache import ExpertCache
    from mag.kernels.runtime.backend import Backend

_RAM_SHARE = 0.25  # of the host's memory, for prefixes beside a GPU
_HOST_RESERVE, _GPU_RESERVE = 0.10, 0.03  # of what is within reach, left free for other programs
_EXPERTS_SHARE = 0.75  # of what can be given back; down to it, experts go before cached prefixes
_READY_SHARE = 0.04  # of the device's memory: free or quick to evict, for the next few requests
_UNSPENT = 0.015  # of the limit, for code and graphs that are built later


class Tenant(Protocol):
    """A loaded model, as far as its memory goes. Sizes are bytes on the compute device."""

    expert_cache: ExpertCache | None

    @property
    def busy(self) -> bool:
        """Whether it has running sequences."""

    @property
    def fixed_bytes(self) -> int:
        """Weights and scratch."""

    @property
    def pooled_bytes(self) -> int:
        """KV cache, states and cached experts."""

    def pinned_bytes(self) -> int:
        """The part of `pooled_bytes` that running sequences need."""

    def ram_use(self) -> tuple[int, int]:
        """Host memory beside a GPU: of offloaded prefixes, and of the model's own parts."""

    def free_unused(self, size: float) -> bool:
        """Give back memory that holds nothing, or see to transfers that will free some."""

    def drop_draft_contexts(self) -> bool: ...

    def oldest(self) -> float | None:
        """When the prefix that `evict` would take was last used."""

    def evict(self, size: float) -> bool: ...


class MemoryBudget:
    """What all loaded models hold, and who gives way when that is too much.

    Cached prefixes stay out of a reserve. Only a running sequence may reach into it.
    """

    def __init__(self, backend: Backend, options: EngineOptions) -> None:
        self.tenants: list[Tenant] = []
        self.loading = 0  # bytes of a model that is no tenant yet
        self.on_host = backend.device.type == "cpu"
        usual_ram = 0 if self.on_host else int(_RAM_SHARE * memory_limit())
        self.ram_cap = min(usual_ram if options.ram is None else options.ram, memory_limit())
        self.ram_limit = self.ram_cap
        self.overhead = 0
        self.limit = 0  # as things stand with other programs
        self.soft_limit = 0  # less the reserve
        self.highest_limit = 0  # what waiting for other programs might bring back
        self._backend, self._cap = backend, options.memory
        self._ram_given = options.ram is not None  # and then it covers a model's parts in RAM too
        self.measure(overhead=True)

    @property
    def fixed(self) -> int:
        models = sum(tenant.fixed_bytes for tenant in self.tenants)
        return models + self.loading + self.overhead

    @property
    def held(self) -> int:
        return self.fixed + sum(tenant.pooled_bytes for tenant in self.tenants)

    @property
    def ram_held(self) -> int:
        return sum(tenant.ram_use()[0] for tenant in self.tenants)

    @property
    def due_to_leave(self) -> int:
        """The bytes of cached prefixes that the next few requests would push off the device."""
        return max(0, self.held - int((1 - _READY_SHARE) * self.soft_limit))

    def unpinned(self) -> int:
        """The bytes that sessions could have if every cached prefix went."""
        return self.limit - self.fixed - sum(tenant.pinned_bytes() for tenant in self.tenants)

    @property
    def room(self) -> int:
        """The same, outside the reserve."""
        return self.unpinned() - (self.limit - self.soft_limit)

    def set_cap(self, cap: int | None) -> None:
        self._cap, self.highest_limit = cap, 0
        self.measure()
        self.make_room()

    def measure(self, *, overhead: bool = False) -> None:
        """Ask what other programs have left. The overhead is slower to ask for, and steadier."""
        if overhead:
            self.overhead = max(0, self._backend.overhead_bytes())
        reach = self.held + self._backend.free_bytes()
        cap = reach if self._cap is None else self._cap
        reserve = _HOST_RESERVE if self.on_host else _GPU_RESERVE
        self.limit, self.soft_limit = min(cap, reach), min(cap, int(reach * (1 - reserve)))
        self.highest_limit = max(self.highest_limit, self.limit)
        if self.ram_cap:
            spare = available_memory() - int(_HOST_RESERVE * memory_limit())
            layers = sum(tenant.ram_use()[1] for tenant in self.tenants) * self._ram_given
            self.ram_limit = max(0, min(self.ram_cap - layers, self.ram_held + spare))

    def back(self, allocator: Allocator, items: Sequence[int], *, urgent: bool) -> None:
        """Take `items`, evicting whatever must go for them, or raise `OutOfMemoryError`."""
        while True:
            cost = allocator.pool.cost(items)
            excess = self.held + cost - self.soft_limit
            if cost and excess > 0:
                if self.free_some(excess):
                    continue
                if not urgent or self.held + cost > self.limit:
                    raise OutOfMemoryError(f"no room for {size_text(cost)} more: {self.figures()}")
            try:
                return allocator.take(items)
            except OutOfMemoryError:
                self.measure()  # another program was quicker
                if not self.free_some(cost):
                    raise

    def make_room(self, size: int = 0) -> bool:
        """Evict until `size` more bytes would leave the reserve free, and say if that was done."""
        while (excess := self.held + size - self.soft_limit) > 0:
            if not self.free_some(excess):
                return False
        return True

    def free_some(self, size: int) -> bool:
        """Take the cheapest next step towards freeing `size` bytes, if one is left."""
        tenants = self.tenants
        if any(t.free_unused(size) for t in tenants):
            return True
        if any(t.drop_draft_contexts() for t in tenants):
            return True
        ages = {tenant: used for tenant in tenants if (used := tenant.oldest()) is not None}
        for tenant in tenants:
            experts, kept = tenant.expert_cache, _EXPERTS_SHARE * tenant.pooled_bytes * bool(ages)
            if (
                experts
                and experts.cache_bytes > kept
                and experts.resize(experts.cache_bytes - size)
            ):
                return True
        return bool(ages) and min(ages, key=ages.__getitem__).evict(size)

    def grow_expert_caches(self) -> None:
        """Into what nothing else holds."""
        for tenant in self.tenants:
            spare = self.soft_limit * (1 - _UNSPENT) - self.held
            if (experts := tenant.expert_cache) and spare >= 0:
                experts.resize(experts.cache_bytes + spare)

    def figures(self) -> str:
        source = "--memory allows" if self.limit == self._cap else "other programs leave"
        return (
            f"{source} {size_text(self.limit)}, "
            f"and weights, scratch and the driver take {size_text(self.fixed)}"
        )


def size_text(size: float) -> str:
    if size >= 1 << 30:
        return f"{size / (1 << 30):.2f} GiB"
    return f"{size / (1 << 20):.1f} MiB"
