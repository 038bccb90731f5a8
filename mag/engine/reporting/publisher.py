"""Composes snapshots."""

from __future__ import annotations

import time
from dataclasses import replace
from typing import TYPE_CHECKING

from mag.engine.cache.budget import DeviceBudget
from mag.engine.cache.units import CacheKind
from mag.engine.governor.governor import Governor
from mag.engine.governor.labels import limits_on
from mag.engine.lifecycle.managed_model import ManagedModel
from mag.engine.lifecycle.manager import ModelManager
from mag.engine.lifecycle.registry import ModelRegistry
from mag.engine.options import EngineOptions
from mag.engine.reporting.accounting import Accounting
from mag.engine.reporting.misses import MissExplainer
from mag.engine.reporting.sessions import SessionTracker
from mag.engine.spec import ModelSpec
from mag.engine.status.snapshot import (
    Bandwidths,
    DeviceStatus,
    Health,
    LayoutStatus,
    MemoryStatus,
    ModelStatus,
    Snapshot,
)

if TYPE_CHECKING:  # they import torch
    from mag.engine.lifecycle.guest_stage import GuestStage
    from mag.engine.lifecycle.loaded_model import LoadedModel
    from mag.engine.pooling.runner import PoolingRunner


class StatusPublisher:
    """Keeps the latest `Snapshot`, which any thread may read without a lock."""

    def __init__(self, options: EngineOptions, registry: ModelRegistry, governor: Governor) -> None:
        self.snapshot = Snapshot(time.time(), time.time(), kv=options.kv)
        self.sessions = SessionTracker()
        self.accounting, self.misses = Accounting(), MissExplainer()
        self.health: Health = "starting"
        self.error: str | None = None
        self.bandwidths: Bandwidths | None = None
        self._options, self._registry, self._governor = options, registry, governor
        self.show_limits()

    def list_models(self) -> None:
        """Show a change of the registry at once, from any thread."""
        with self._registry.lock:
            old, default = self.snapshot, self._registry.find(None)
            models = [
                replace(
                    old.model(model.id) or _unloaded(model),
                    default=bool(default and model is default.host),
                    adapters=_unloaded(model).adapters,
                )
                for model in self._registry.models
            ]
            self.snapshot = replace(old, models=self._with_fetches(models))

    def show_limits(self) -> None:
        """At once, from any thread."""
        with self._registry.lock:
            self.snapshot = self._governed(self.snapshot)

    def announce(self) -> None:
        """Show the health alone, when nothing else can be relied on."""
        with self._registry.lock:
            self.snapshot = replace(self.snapshot, health=self.health, error=self.error)

    def publish(self, manager: ModelManager) -> None:
        now, loader = time.monotonic(), manager.loader
        self.sessions.update(now)
        rows = self.sessions.by_id.values()
        stats = {model: each.loaded.stats for model, each in manager.models.items() if each.loaded}
        self.misses.follow({model.id for model in stats})
        for model, own in stats.items():
            own.update({row.id: row.node for row in rows if row.seq.model is model})
        devices, sessions = _devices(manager), []
        assistants = (loaded.assistant for loaded in manager.loaded if loaded.assistant)
        self._governor.follow(list(dict.fromkeys([*(d.name for d in devices), *assistants])))
        for row in rows:
            known = stats.get(row.seq.model)
            if not known:  # one node would keep an unloaded model's whole tree
                row.node = None
            sizes = known.session(row.id, row.seq.lease) if known else (0, 0)
            sessions.append(row.status(now, devices[0].name if devices else "", *sizes))
        held = bool(manager.tuning_holds)
        with self._registry.lock:
            models = [
                self._model(manager.of(model), default=not (i or model.pooling), held=held)
                for i, model in enumerate(self._registry.models)
            ]
            # Some models keep a wider KV cache than was asked for.
            default = filter(
                None, (manager.of(model).loaded for model in self._registry.models[:1])
            )
            snapshot = replace(
                self.snapshot,
                time=time.time(),
                health=self.health,
                error=self.error or manager.fault,
                backend=loader.backend.name if loader else "",
                device=loader.name if loader else "",
                kv=next((loaded.executor.kv for loaded in default), self._options.kv),
                models=self._with_fetches(models),
                sessions=tuple(sessions),
                memory=devices[0].memory if devices else MemoryStatus(),
                tokens_per_second=sum(session.tokens_per_second for session in sessions),
                totals=self.accounting.totals,
                bandwidths=self.bandwidths,
                devices=devices,
            )
            self.snapshot = self._governed(snapshot)

    def _governed(self, snapshot: Snapshot) -> Snapshot:
        table, (whole, each) = self._governor.table, self._governor.status()
        devices = tuple(
            replace(
                device,
                limits=limits_on(device.name, table, snapshot.devices[0].name),
                governor=each.get(device.name, device.governor),
            )
            for device in snapshot.devices
        )
        return replace(
            snapshot, limits=table.of(), scoped_limits=table.scoped, governor=whole, devices=devices
        )

    def _with_fetches(self, models: list[ModelStatus]) -> tuple[ModelStatus, ...]:
        fetches = self._registry.fetches()
        return (*models, *(status for status in fetches if not self._registry.by_id(status.id)))

    def _model(self, managed: ManagedModel, *, default: bool, held: bool) -> ModelStatus:
        """`held`: no tuning may run now."""
        wanted = managed.model.options.tune or managed.tuning.asked
        shown = wanted and managed.tuning.seconds is None
        return replace(
            _unloaded(managed.model),
            state=managed.state,
            default=default,
            progress=managed.progress,
            tuning=managed.tuning.progress if shown else None,
            tuning_enabled=managed.tuning.enabled and not held,
            error=managed.error,
            layout=_layout(managed.loaded),
        )


def _layout(loaded: LoadedModel | None) -> LayoutStatus | None:
    if not (loaded and (layout := loaded.layout)):
        return None
    speed = 1 / layout.decode_seconds
    experts = loaded.expert_cache_bytes, loaded.expert_hits, loaded.experts_on_cpu
    return LayoutStatus(tuple(layout.lines()), speed, *experts)


def _devices(manager: ModelManager) -> tuple[DeviceStatus, ...]:
    """Without what the governor adds. The lower tiers are counted with the first."""
    if not manager.loader:
        return ()
    budget, store, models = manager.loader.budget, manager.loader.store, manager.loaded
    first = replace(
        _memory(budget, models, manager.poolers),
        ram=budget.ram_held,
        ram_checkpoints=sum(m.cache.tiers.ram[CacheKind.STATE].used_bytes for m in models),
        disk=max(0, store.used_bytes) if store else 0,
    )
    memories = {budget: first} | {guest: _memory(guest, models, []) for guest in budget.in_use[1:]}
    return tuple(DeviceStatus(b.label, memory=m, reach=b.reach) for b, m in memories.items())


def _memory(
    budget: DeviceBudget, models: list[LoadedModel], poolers: list[PoolingRunner]
) -> MemoryStatus:
    shares = {model: share for model in models if (share := model.shares.get(budget))}
    tenants: list[LoadedModel | GuestStage | PoolingRunner] = [*shares.values(), *poolers]
    running = [model.stats.running(budget.label) for model in shares]
    own, shared = sum(pair[0] for pair in running), sum(pair[1] for pair in running)
    return MemoryStatus(
        weights=budget.loading + sum(tenant.weight_bytes for tenant in tenants),
        own=own,
        shared=shared,
        evictable=sum(share.pooled_bytes for share in shares.values()) - own - shared,
        scratch=sum(tenant.scratch_bytes for tenant in tenants),
        overhead=budget.overhead,
        held=budget.held,
        limit=budget.limit,
    )


def _unloaded(model: ModelSpec) -> ModelStatus:
    return ModelStatus(
        model.id,
        family=model.family,
        quant=model.quant,
        context=model.context,
        weight_bytes=model.weight_bytes,
        task=model.task,
        pinned=model.pinned,
        adapters=tuple(variant.id for variant in model.variants),
        source=model.source,
    )
