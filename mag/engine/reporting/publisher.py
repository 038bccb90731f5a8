"""Composes snapshots."""

from __future__ import annotations

import time
from dataclasses import replace

from mag.engine.cache.stats import memory_status
from mag.engine.governor.governor import Governor
from mag.engine.lifecycle.manager import ManagedModel, ModelManager
from mag.engine.lifecycle.registry import ModelRegistry
from mag.engine.options import EngineOptions
from mag.engine.reporting.sessions import SessionTable
from mag.engine.scheduling.sequence import Sequence
from mag.engine.spec import ModelSpec
from mag.engine.status.snapshot import (
    Bandwidths,
    Health,
    LayoutStatus,
    MemoryStatus,
    ModelStatus,
    Snapshot,
    Totals,
)


class StatusPublisher:
    def __init__(self, options: EngineOptions, registry: ModelRegistry, governor: Governor) -> None:
        self.snapshot = Snapshot(time.time(), time.time(), kv=options.kv, limits=governor.limits)
        self.conversations = SessionTable()
        self.health: Health = "starting"
        self.error: str | None = None
        self.bandwidths: Bandwidths | None = None
        self.tuning_holds = 0  # changed under the registry's lock
        self._options, self._registry, self._governor = options, registry, governor
        self._totals = Totals()

    def count(self, seq: Sequence) -> None:
        """Add a finished request to the totals."""
        totals = self._totals
        self._totals = Totals(
            totals.requests + 1,
            totals.errors + (seq.finish_reason == "error"),
            totals.prompt_tokens + seq.prompt_tokens,
            totals.cached_tokens + (seq.cached_tokens or 0),
            totals.output_tokens + seq.output_tokens,
            totals.drafted_tokens + seq.draft_stats.drafted,
            totals.accepted_tokens + seq.draft_stats.accepted,
        )

    def list_models(self) -> None:
        """Show a change of the registry at once, from any thread."""
        with self._registry.lock:
            old = self.snapshot
            models = [
                replace(old.model(model.id) or _unloaded(model), default=i == 0)
                for i, model in enumerate(self._registry.models)
            ]
            self.snapshot = replace(old, models=self._with_fetches(models))

    def show_limits(self) -> None:
        """At once, from any thread."""
        with self._registry.lock:
            governor = self._governor
            self.snapshot = replace(
                self.snapshot, limits=governor.limits, governor=governor.status()
            )

    def announce(self) -> None:
        """Show the health alone, when nothing else can be relied on."""
        with self._registry.lock:
            self.snapshot = replace(self.snapshot, health=self.health, error=self.error)

    def publish(self, manager: ModelManager) -> None:
        now, device = time.monotonic(), manager.device
        self.conversations.update(now)
        conversations = self.conversations.by_id.values()
        books = {r.model: r.accounts for r in manager.models.values() if r.accounts}
        for model, accounts in books.items():
            accounts.update(c for c in conversations if c.seq.model is model)
        sessions = []
        for conversation in conversations:
            known = books.get(conversation.seq.model)
            if not known:  # one node would keep an unloaded model's whole tree
                conversation.node = None
            sizes = known.session(conversation) if known else (0, 0)
            sessions.append(conversation.status(now, *sizes))
        memory = memory_status(device, books.values()) if device else MemoryStatus()
        with self._registry.lock:
            models = [
                self._model(manager.of(model), default=i == 0)
                for i, model in enumerate(self._registry.models)
            ]
            self.snapshot = replace(
                self.snapshot,
                time=time.time(),
                health=self.health,
                error=self.error,
                backend=device.backend.name if device else "",
                device=device.name if device else "",
                models=self._with_fetches(models),
                sessions=tuple(sessions),
                memory=memory,
                tokens_per_second=sum(session.tokens_per_second for session in sessions),
                totals=self._totals,
                bandwidths=self.bandwidths,
                governor=self._governor.status(),
            )

    def _with_fetches(self, models: list[ModelStatus]) -> tuple[ModelStatus, ...]:
        fetches = self._registry.fetches()
        return (*models, *(status for status in fetches if not self._registry.by_id(status.id)))

    def _model(self, managed: ManagedModel, *, default: bool) -> ModelStatus:
        shown = (self._options.tune or managed.tuning_asked) and managed.tuning_seconds is None
        return replace(
            _unloaded(managed.model),
            state=managed.state,
            default=default,
            progress=managed.progress,
            tuning=managed.tuned if shown else None,
            tuning_enabled=managed.tuning and not self.tuning_holds,
            error=managed.error,
            layout=_layout(managed),
        )


def _layout(managed: ManagedModel) -> LayoutStatus | None:
    if not (managed.runner and (layout := managed.runner.cache.placed.layout)):
        return None
    spills = [shard.spill for shard in managed.runner.executor.shards if shard.spill]
    cached = sum(spill.slots * spill.slot_bytes for spill in spills)
    return LayoutStatus(
        tuple(layout.lines()), 1 / layout.decode_seconds, cached, managed.expert_hits
    )


def _unloaded(model: ModelSpec) -> ModelStatus:
    return ModelStatus(
        model.id,
        family=model.family,
        quant=model.quant,
        context=model.context,
        weight_bytes=model.weight_bytes,
    )
