"""All that belongs to a model while it is on the device."""

from __future__ import annotations

import bisect
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from mag.engine.cache.budget import DeviceBudget, MemoryBudget
from mag.engine.cache.prefix_cache import PrefixCache
from mag.engine.cache.stats import MemoryStats
from mag.engine.cache.units import pages_for
from mag.engine.execution.runner import ModelRunner
from mag.engine.lifecycle.guest_stage import GuestStage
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
        self.experts_on_cpu: float | None = None  # and that the CPU has computed for a GPU's cache
        self.layout, self.assistant = self.placement.layout, ""  # the label of a CPU that does so
        if self.layout and self.expert_cache:
            self.layout = self.layout.sped_up(self.expert_cache.cpu_speedup)
            self.assistant = self.layout.devices[-1].id if self.expert_cache.cpu_speedup else ""
        self.weight_bytes = sum(each.runtime.weight_bytes for each in self.executors)
        self.stats = MemoryStats(self.cache)
        self.budget.tenants.append(self)
        self.guests: list[GuestStage] = []
        stages = zip(self.executor.split.guests, self.executor.runtime.guests, strict=True)
        for number, (guest, stage) in enumerate(stages, 1):
            budget = self.budget.guest(guest.backend)
            self.guests.append(
                GuestStage(budget, stage, self.cache, self._expert_caches.get(number))
            )
            budget.admit(self.guests[-1], guest.room)

    def close(self) -> None:
        """The weights go with the last reference to this."""
        self.budget.tenants.remove(self)
        for guest in self.guests:
            guest.budget.dismiss(guest)
        self.cache.tiers.close()
        self.tuner.close()
        self.runner.vision.close()
        for executor in self.executors:
            executor.close()

    @property
    def shares(self) -> dict[DeviceBudget, LoadedModel | GuestStage]:
        """The tenant that it is on each of its devices."""
        return {self.budget: self, **{guest.budget: guest for guest in self.guests}}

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
        if asked and self.assistant and self.expert_cache:
            self.experts_on_cpu = self.expert_cache.cpu_counts()[0] / asked

    def longest_sequence(self, most: int, kept: Mapping[str, int]) -> tuple[int, str]:
        """The tokens, up to `most`, that one sequence could hold on all its devices, and why.

        `kept`: the bytes that it cannot have, by device.
        """
        pages = {
            budget: self._most_pages(budget, share.fixed_bytes + kept.get(budget.label, 0), most)
            for budget, share in self.shares.items()
        }
        fullest = min(pages, key=pages.__getitem__)
        return min(most, pages[fullest] * PAGE_TOKENS), fullest.figures()

    def _most_pages(self, budget: DeviceBudget, taken: int, tokens: int) -> int:
        pages, states = self.executor.pages.on(budget.label), self.executor.states.on(budget.label)
        room = budget.highest_limit - budget.overhead - taken
        room -= states.bytes_for(1, first=True)  # by itself, it gets the first slot
        return bisect.bisect(range(1, pages_for(tokens) + 1), room, key=pages.bytes_for)
