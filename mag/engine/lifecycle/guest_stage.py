"""A split model's share of a further device, as that device's budget sees it."""

from __future__ import annotations

from dataclasses import dataclass

from mag.engine.cache.budget import GuestBudget
from mag.engine.cache.prefix_cache import PrefixCache
from mag.kernels.memory.expert_cache import ExpertCache
from mag.kernels.runtime.backend import StageRuntime


@dataclass(eq=False)
class GuestStage:
    """A `Tenant`. A page has a part on every stage, so an eviction makes room on them all."""

    budget: GuestBudget
    stage: StageRuntime
    cache: PrefixCache
    expert_cache: ExpertCache | None

    @property
    def busy(self) -> bool:
        return bool(self.cache.leases)

    @property
    def weight_bytes(self) -> int:
        return self.stage.weight_bytes

    @property
    def scratch_bytes(self) -> int:
        return self.stage.scratch_bytes

    @property
    def fixed_bytes(self) -> int:
        return self.weight_bytes + self.scratch_bytes

    @property
    def pooled_bytes(self) -> int:
        experts = self.expert_cache.cache_bytes if self.expert_cache else 0
        return self.stage.pages.backed_bytes + self.stage.states.backed_bytes + experts

    def pinned_bytes(self) -> int:
        return self.cache.pinned_bytes(self.budget.label)

    def ram_use(self) -> tuple[int, int]:
        return 0, 0

    def free_unused(self, size: float) -> bool:
        return self.cache.evictor.trim() or self.cache.evictor.relieve(size)

    def drop_draft_contexts(self) -> bool:
        return False

    def oldest(self) -> float | None:
        """A stage that has only experts gains nothing by an eviction."""
        keeps_prefixes = self.stage.pages.item_bytes or self.stage.states.item_bytes
        return self.cache.evictor.oldest() if keeps_prefixes else None

    def evict(self, size: float) -> bool:
        return self.cache.evictor.evict(size)
