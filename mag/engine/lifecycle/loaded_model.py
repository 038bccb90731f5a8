"""All that belongs to a model while it is on the device."""

from __future__ import annotations

import bisect
from dataclasses import dataclass
from functools import cached_property

from mag.engine.cache.budget import MemoryBudget
from mag.engine.cache.prefix_cache import PrefixCache
from mag.engine.cache.stats import MemoryStats
from mag.engine.cache.units import pages_for
from mag.engine.execution.runner import ModelRunner
from mag.engine.placement.placer import ModelPlacement
from mag.engine.speculative.draft_model import DraftModel
from mag.kernels.ir.control import PAGE_TOKENS
from mag.kernels.ir.graph import Shape
from mag.kernels.planning.cost import step_cost
from mag.kernels.runtime.executor import Executor
from mag.kernels.tuner.search import Tuner


@dataclass(eq=False)
class LoadedModel:
    """A model's executors, prefix cache, runner and tuner. It is a `Tenant` of the budget."""

    placement: ModelPlacement
    executor: Executor
    draft_model: DraftModel | None
    cache: PrefixCache
    runner: ModelRunner
    tuner: Tuner
    budget: MemoryBudget

    def __post_init__(self) -> None:
        self.executors = [self.executor, *([self.draft_model.executor] if self.draft_model else [])]
        self._expert_caches = self.executor.split.expert_caches
        self.expert_cache = self._expert_caches.get(0)  # the compute device's
        self.expert_hits: float | None = None  # the share that expert caches have served
        self.weight_bytes = sum(each.runtime.weight_bytes for each in self.executors)
        self.stats = MemoryStats(self.cache)
        self.budget.tenants.append(self)

    def close(self) -> None:
        """The weights go with the last reference to this."""
        self.budget.tenants.remove(self)
        self.cache.tiers.close()
        self.tuner.close()
        self.runner.vision.close()
        for executor in self.executors:
            executor.close()

    @property
    def busy(self) -> bool:
        return bool(self.cache.leases)

    @cached_property
    def decode_cost(self) -> float:
        """The bytes that a decode step reads at least."""
        return step_cost(self.executor.graph, Shape(1, 1), 0, self.executor.kv).bytes

    @property
    def scratch_bytes(self) -> int:
        return sum(each.runtime.scratch_bytes for each in self.executors)

    @property
    def fixed_bytes(self) -> int:
        return self.weight_bytes + self.scratch_bytes

    @property
    def pooled_bytes(self) -> int:
        pools = sum(e.pages.backed_bytes + e.states.backed_bytes for e in self.executors)
        pools += self.runner.vision.nbytes
        return pools + (self.expert_cache.cache_bytes if self.expert_cache else 0)

    @property
    def expert_cache_bytes(self) -> int:
        """On all of its devices."""
        return sum(cache.slots * cache.slot_bytes for cache in self._expert_caches.values())

    def pinned_bytes(self) -> int:
        return self.cache.pinned_bytes() + self.runner.vision.pinned_bytes

    def ram_use(self) -> tuple[int, int]:
        return self.cache.tiers.ram_bytes, self.placement.ram_bytes

    def free_unused(self, size: float) -> bool:
        return self.cache.evictor.trim() or self.cache.evictor.relieve(size)

    def drop_draft_contexts(self) -> bool:
        return bool(self.draft_model and self.draft_model.release())

    def oldest(self) -> float | None:
        used = self.cache.evictor.oldest(), self.runner.vision.idle_since
        return min((moment for moment in used if moment is not None), default=None)

    def evict(self, size: float) -> bool:
        if (vision := self.runner.vision).idle_since == self.oldest() is not None:
            vision.unload()
            return True
        return self.cache.evictor.evict(size)

    def evict_unused_since(self, moment: float) -> None:
        if self.draft_model:
            self.draft_model.release(moment)
        if (used := self.runner.vision.idle_since) is not None and used < moment:
            self.runner.vision.unload()
        self.cache.evictor.evict_unused_since(moment)

    def count_expert_hits(self) -> None:
        """It asks the devices, so do it seldom."""
        counts = [cache.counts() for cache in self._expert_caches.values()]
        asked = sum(map(sum, counts))
        self.expert_hits = sum(hits for hits, _ in counts) / asked if asked else None

    def longest_sequence(self, most: int, kept: int = 0) -> tuple[int, str]:
        """The tokens, up to `most`, that one sequence could hold beside `kept` bytes, and why."""
        budget, pool = self.budget, self.executor.pages
        room = budget.highest_limit - budget.overhead - self.fixed_bytes - kept
        room -= self.executor.states.bytes_for(1, first=True)  # by itself, it gets the first slot

        def too_many(pages: int) -> bool:
            return pool.bytes_for(pages) > room or not pool.could_hold(pages)

        pages = bisect.bisect(range(1, pages_for(most) + 1), False, key=too_many)
        cause = budget.figures() if pool.could_hold(pages + 1) else "its further devices are full"
        return min(most, pages * PAGE_TOKENS), cause
