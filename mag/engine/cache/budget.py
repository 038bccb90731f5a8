"""What mag holds on the compute device and in RAM, against what it may hold."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from mag.engine.options import EngineOptions
from mag.errors import OutOfMemoryError
from mag.hardware import available_memory, memory_limit

if TYPE_CHECKING:
    from mag.engine.cache.allocator import Allocator
    from mag.engine.cache.prefix_cache import PrefixCache
    from mag.kernels.backend import Backend

_RAM_SHARE = 0.25  # of the host's memory, for prefixes beside a GPU
_HOST_RESERVE, _GPU_RESERVE = 0.10, 0.03  # of what is within reach, left free for other programs
_EXPERTS_SHARE = 0.75  # of what can be given back; down to it, experts go before cached prefixes
_HOST_GRANULE, _GPU_GRANULE = 1 << 16, 2 << 20
_UNSPENT = 0.015  # of the limit, for code and graphs that are built later


class MemoryBudget:
    """Cached prefixes stay out of the reserve. Only a running session may reach into it."""

    def __init__(self, backend: Backend[Any], options: EngineOptions) -> None:
        self.caches: list[PrefixCache] = []  # one for each loaded model
        self.loading = 0  # bytes of a model that has no cache yet
        self.on_host = backend.device.type == "cpu"
        # Pools are backed a granule at a time: a run of pages overhangs twice, and a state once.
        self.rounding = 3 * (_HOST_GRANULE if self.on_host else _GPU_GRANULE)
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
        models = sum(cache.fixed_bytes for cache in self.caches)
        return models + self.loading + self.overhead

    @property
    def held(self) -> int:
        return self.fixed + sum(cache.pooled_bytes for cache in self.caches)

    @property
    def ram_held(self) -> int:
        return sum(cache.ram_bytes for cache in self.caches)

    def unpinned(self) -> int:
        """The bytes that sessions could have if every cached prefix went."""
        return self.limit - self.fixed - sum(cache.pinned_bytes() for cache in self.caches)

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
            layers = sum(cache.placed.ram_bytes for cache in self.caches) * self._ram_given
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
        if any(cache.trim() for cache in self.caches) or any(c.settle() for c in self.caches):
            return True
        if any(cache.smaller and cache.smaller.release() for cache in self.caches):
            return True
        ages = {cache: used for cache in self.caches if (used := cache.oldest()) is not None}
        for cache in self.caches:
            spill = cache.spill
            wide = spill and spill.cache_bytes > _EXPERTS_SHARE * cache.pooled_bytes * bool(ages)
            if spill and wide and spill.resize(spill.cache_bytes - size):
                return True
        return bool(ages) and min(ages, key=ages.__getitem__).evict(size)

    def spend_spare(self) -> None:
        """Let caches of experts grow into what nothing else holds."""
        for cache in self.caches:
            spare = self.soft_limit * (1 - _UNSPENT) - self.held
            if cache.spill and spare >= 0:
                cache.spill.resize(cache.spill.cache_bytes + spare)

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
