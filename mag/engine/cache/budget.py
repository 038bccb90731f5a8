"""What mag holds on each device and in RAM, against what it may hold."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

from mag.engine.governor.labels import limits_on
from mag.engine.governor.limits import LimitTable
from mag.engine.options import EngineOptions
from mag.errors import OutOfMemoryError
from mag.hardware import available_memory, memory_limit

if TYPE_CHECKING:  # they import torch
    from mag.engine.cache.allocator import Allocator
    from mag.kernels.memory.expert_cache import ExpertCache
    from mag.kernels.memory.pool import Pool
    from mag.kernels.runtime.backend import Backend

_RAM_SHARE = 0.25  # of the host's memory, for prefixes beside a GPU
_HOST_RESERVE, _GPU_RESERVE = 0.10, 0.03  # of what is within reach, left free for other programs
_EXPERTS_SHARE = 0.75  # of what can be given back; down to it, experts go before cached prefixes
_READY_SHARE = 0.04  # of the device's memory: free or quick to evict, for the next few requests
_UNSPENT = 0.015  # of the limit, for code and graphs that are built later


class Tenant(Protocol):
    """A loaded model, as far as its memory goes. Sizes are bytes on one device."""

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


class DeviceBudget:
    """What all loaded models hold on one device, and who gives way when that is too much.

    Cached prefixes stay out of a reserve. Only a running sequence may reach into it.
    """

    def __init__(self, backend: Backend, cap: int | None) -> None:
        self.tenants: list[Tenant] = []
        self.loading = 0  # bytes of a model that is no tenant yet
        self.label, self.on_host = backend.label, backend.in_ram
        self.overhead = 0
        self.reach = 0  # what mag holds and what is free
        self.limit = 0  # as things stand with other programs
        self.soft_limit = 0  # less the reserve
        self.highest_limit = 0  # what waiting for other programs might bring back
        self._backend, self._cap = backend, cap
        backend.unused = lambda: self.unused
        self.measure(overhead=True)

    @property
    def fixed(self) -> int:
        models = sum(tenant.fixed_bytes for tenant in self.tenants)
        return models + self.loading + self.overhead

    @property
    def held(self) -> int:
        return self.fixed + sum(tenant.pooled_bytes for tenant in self.tenants)

    def unpinned(self) -> int:
        """The bytes that sessions could have if every cached prefix went."""
        return self.limit - self.fixed - sum(tenant.pinned_bytes() for tenant in self.tenants)

    @property
    def room(self) -> int:
        """The same, outside the reserve."""
        return self.unpinned() - (self.limit - self.soft_limit)

    def room_alone(self) -> int:
        """The same, if the loaded models went."""
        return self.soft_limit - self.overhead

    @property
    def unused(self) -> int:
        """The bytes that are free within the cap, as for a trial of the tuner."""
        return min(self.reach, self._cap or self.reach) - self.held

    def set_cap(self, cap: int | None) -> None:
        self._cap, self.highest_limit = cap, 0
        self.measure()
        self.make_room()

    def measure(self, *, overhead: bool = False) -> None:
        """Ask what other programs have left. The overhead is slower to ask for, and steadier."""
        if overhead:
            self.overhead = max(0, self._backend.overhead_bytes())
        self._limit_to(self.held + self._backend.free_bytes())

    def afford(self, cost: int, *, urgent: bool) -> bool:
        """True if `cost` more bytes fit now, and False once it has evicted something for them."""
        excess = self.held + cost - self.soft_limit
        if cost and excess > 0:
            if self.free_some(excess):
                return False
            if not urgent or self.held + cost > self.limit:
                raise OutOfMemoryError(f"no room for {size_text(cost)} more: {self.figures()}")
        return True

    def make_room(self, size: int = 0) -> bool:
        """Evict until `size` more bytes would leave the reserve free, and say if that was done."""
        while (excess := self.held + size - self.soft_limit) > 0:
            if not self.free_some(excess):
                return False
        return True

    def find_room(self, size: int) -> bool:
        """Whether `size` more bytes are within the limit, once what had to go for them has gone.

        `unpinned` can promise more, since sessions keep whole granules.
        """
        return size <= self.unpinned() and (self.make_room(size) or self.held + size <= self.limit)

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
        return (
            f"{self._source()} {size_text(self.limit)}, "
            f"and weights, scratch and the driver take {size_text(self.fixed)}"
        )

    def _limit_to(self, reach: int) -> None:
        reserve = _HOST_RESERVE if self.on_host else _GPU_RESERVE
        self.reach, self.limit = reach, int(min(reach, self._ceiling()))
        self.soft_limit = min(self.limit, int(reach * (1 - reserve)))
        self.highest_limit = max(self.highest_limit, self.limit)

    def _source(self) -> str:
        return "--memory allows" if self.limit == self._cap else "other programs leave"

    def _ceiling(self) -> float:
        return math.inf if self._cap is None else self._cap


class GuestBudget(DeviceBudget):
    """That of a further device, which holds stages of split models."""

    def __init__(self, backend: Backend, cap: int | None) -> None:
        self._rooms: dict[Tenant, float] = {}
        super().__init__(backend, cap)

    def room_alone(self) -> int:
        self.measure(overhead=True)  # nothing has, if no model is here
        return super().room_alone()

    def book(self, size: int) -> None:
        """Keep so many bytes for the stage that is loading."""
        first, self.loading = not self.loading, size
        if first:
            self._limit_to(self.held - size + self._backend.free_bytes())  # it has taken none yet
        self.make_room()

    def admit(self, tenant: Tenant, room: float) -> None:
        """`room`: its share of the RAM for what is pooled, if this is the CPU beside a GPU."""
        self.tenants.append(tenant)
        self._rooms[tenant], self.highest_limit = room, 0
        self.measure()

    def dismiss(self, tenant: Tenant) -> None:
        self.tenants.remove(tenant)
        del self._rooms[tenant]
        self.highest_limit = 0

    def _source(self) -> str:
        shared_out = self.limit + 1 > self._share()
        source = "its share of the RAM is" if shared_out else super()._source()
        return f"on {self.label} {source}"

    def _share(self) -> float:
        settled = self._rooms and not self.loading
        return self.fixed + sum(self._rooms.values()) if settled else math.inf

    def _ceiling(self) -> float:
        return min(super()._ceiling(), self._share())


class MemoryBudget(DeviceBudget):
    """That of the first device. It also keeps those of the others, and of prefixes in RAM."""

    def __init__(self, backend: Backend, options: EngineOptions, limits: LimitTable) -> None:
        usual_ram = 0 if backend.in_ram else int(_RAM_SHARE * memory_limit())
        self.ram_cap = min(usual_ram if options.ram is None else options.ram, memory_limit())
        self.ram_limit = self.ram_cap
        self.guests: dict[str, GuestBudget] = {}  # by label
        self._limits = limits
        self._ram_given = options.ram is not None  # and then it covers a model's parts in RAM too
        super().__init__(backend, limits.of(backend.label).memory)

    @property
    def in_use(self) -> list[DeviceBudget]:
        """This one, and those that hold a part of a model."""
        return [self, *(guest for guest in self.guests.values() if guest.tenants or guest.loading)]

    @property
    def ram_held(self) -> int:
        return sum(tenant.ram_use()[0] for tenant in self.tenants)

    @property
    def due_to_leave(self) -> int:
        """The bytes of cached prefixes that the next few requests would push off the device."""
        return max(0, self.held - int((1 - _READY_SHARE) * self.soft_limit))

    def guest(self, backend: Backend) -> GuestBudget:
        if backend.label not in self.guests:
            self.guests[backend.label] = GuestBudget(backend, self.cap_of(backend.label))
        return self.guests[backend.label]

    def cap_of(self, label: str) -> int | None:
        return limits_on(label, self._limits, self.label).memory

    def caps_below(self, limits: LimitTable) -> bool:
        """Whether a device now has a lower cap than these limits gave it."""
        return any(
            (self.cap_of(label) or math.inf)
            < (limits_on(label, limits, self.label).memory or math.inf)
            for label in (device.label for device in (self, *self.guests.values()))
        )

    def set_caps(self, limits: LimitTable) -> None:
        self._limits = limits
        for budget in (*self.guests.values(), self):
            budget.set_cap(self.cap_of(budget.label))

    def measure(self, *, overhead: bool = False) -> None:
        super().measure(overhead=overhead)
        for guest in self.in_use[1:]:
            guest.measure(overhead=overhead)
        if self.ram_cap:
            spare = available_memory() - int(_HOST_RESERVE * memory_limit())
            layers = sum(tenant.ram_use()[1] for tenant in self.tenants) * self._ram_given
            self.ram_limit = max(0, min(self.ram_cap - layers, self.ram_held + spare))

    def make_room(self, size: int = 0) -> bool:
        """The size and the answer are this device's. A new step takes scratch on the others too."""
        for guest in self.in_use[1:]:
            guest.make_room()
        return super().make_room(size)

    def grow_expert_caches(self) -> None:
        super().grow_expert_caches()
        for guest in self.in_use[1:]:
            guest.grow_expert_caches()

    def holding(self, pool: Pool) -> list[DeviceBudget]:
        """Those of the devices that have a part of the pool."""
        return [self, *(self.guests[label] for label in pool.elsewhere)]

    def back(self, allocator: Allocator, items: Sequence[int], *, urgent: bool) -> None:
        """Take `items`, evicting whatever must go for them, or raise `OutOfMemoryError`."""
        pool = allocator.pool
        while True:
            costs = {budget: pool.on(budget.label).cost(items) for budget in self.holding(pool)}
            if not all(budget.afford(cost, urgent=urgent) for budget, cost in costs.items()):
                continue
            try:
                return allocator.take(items)
            except OutOfMemoryError:
                self.measure()  # another program was quicker
                fullest = max(costs, key=lambda budget: budget.held + costs[budget] - budget.limit)
                if not fullest.free_some(costs[fullest]):
                    raise


def size_text(size: float) -> str:
    if size >= 1 << 30:
        return f"{size / (1 << 30):.2f} GiB"
    return f"{size / (1 << 20):.1f} MiB"
