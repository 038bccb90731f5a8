"""Gives way to other programs and to the cap: it evicts, then preempts, and then unloads."""

from __future__ import annotations

from mag.engine.cache.budget import DeviceBudget, MemoryBudget
from mag.engine.lifecycle.manager import ModelManager

_STALE_SECONDS = 600.0  # after which an unused prefix leaves the device, if it has a place to go


def keep_limits(manager: ModelManager, budget: MemoryBudget) -> None:
    """After each turn, since the scratch of a new size of step is known only once it is built."""
    for device in budget.in_use:
        if device.held > device.limit and not device.make_room():
            _preempt(manager, device)


def watch_memory(manager: ModelManager, budget: MemoryBudget, now: float, *, idle: bool) -> None:
    """Once a second."""
    budget.measure(overhead=idle)
    manager.measure_reach()
    manager.look_again()
    for device in budget.in_use:
        if not device.make_room():
            _preempt(manager, device)
        if device.fixed > device.limit and len(device.tenants) > 1:
            manager.shed()
    for loaded in manager.loaded:
        cache, running = loaded.cache, loaded.runner.running
        cache.tiers.trim_ram()
        if running and budget.ram_limit:
            cache.evictor.copy_ahead(budget.due_to_leave)
        if not any(seq.phase == "prefill" for seq in running):  # these take a while
            if cache.tiers.has_lower and not running:
                loaded.evict_unused_since(now - _STALE_SECONDS)
            cache.evictor.trim()
            cache.tree.sweep()
    budget.grow_expert_caches()
    for loaded in manager.loaded:
        loaded.count_expert_hits()


def _preempt(manager: ModelManager, budget: DeviceBudget) -> None:
    """Preempt one sequence to free the reserve, and as many as it takes to keep the limit.

    A model's last sequence is preempted only where the unload of another can make room for it.
    """
    for spared in (1, 0) if len(budget.tenants) > 1 else (1,):
        for managed in manager.models.values():
            share = managed.loaded.shares.get(budget) if managed.loaded else None
            runner = managed.runner if share and share.pinned_bytes() else None  # it may free some
            while managed.state == "ready" and runner and runner.running[spared:]:
                if not spared and budget.held <= budget.limit:
                    return
                manager.guarded(managed, runner.preempt)  # it meets the faults of queued steps
                budget.make_room()
                if budget.held <= budget.limit:
                    return
