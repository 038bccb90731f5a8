"""Composes snapshots."""

from __future__ import annotations

import time
from dataclasses import replace

from mag.engine.accounts import memory_status
from mag.engine.conversations import Conversations
from mag.engine.governor.governor import Governor
from mag.engine.job import Job
from mag.engine.options import EngineOptions
from mag.engine.residency import Residency, Resident
from mag.engine.roster import Roster
from mag.engine.served import ServedModel
from mag.engine.snapshot import (
    Bandwidths,
    Health,
    LayoutStatus,
    MemoryStatus,
    ModelStatus,
    Snapshot,
    Totals,
)


class Board:
    def __init__(self, options: EngineOptions, roster: Roster, governor: Governor) -> None:
        self.snapshot = Snapshot(time.time(), time.time(), kv=options.kv, limits=governor.limits)
        self.conversations = Conversations()
        self.health: Health = "starting"
        self.error: str | None = None
        self.bandwidths: Bandwidths | None = None
        self.tuning_holds = 0  # changed under the roster's lock
        self._options, self._roster, self._governor = options, roster, governor
        self._totals = Totals()

    def count(self, job: Job) -> None:
        """Add a finished request to the totals."""
        totals = self._totals
        self._totals = Totals(
            totals.requests + 1,
            totals.errors + (job.finish_reason == "error"),
            totals.prompt_tokens + job.prompt_tokens,
            totals.cached_tokens + (job.cached_tokens or 0),
            totals.output_tokens + job.output_tokens,
            totals.drafted_tokens + job.tally.drafted,
            totals.accepted_tokens + job.tally.accepted,
        )

    def list_models(self) -> None:
        """Show a change of the roster at once, from any thread."""
        with self._roster.lock:
            old = self.snapshot
            models = [
                replace(old.model(model.id) or _unloaded(model), default=i == 0)
                for i, model in enumerate(self._roster.models)
            ]
            self.snapshot = replace(old, models=self._with_fetches(models))

    def show_limits(self) -> None:
        """At once, from any thread."""
        with self._roster.lock:
            governor = self._governor
            self.snapshot = replace(
                self.snapshot, limits=governor.limits, governor=governor.status()
            )

    def announce(self) -> None:
        """Show the health alone, when nothing else can be relied on."""
        with self._roster.lock:
            self.snapshot = replace(self.snapshot, health=self.health, error=self.error)

    def publish(self, residency: Residency) -> None:
        now, device = time.monotonic(), residency.device
        self.conversations.update(now)
        conversations = self.conversations.by_id.values()
        books = {r.model: r.accounts for r in residency.residents.values() if r.accounts}
        for model, accounts in books.items():
            accounts.update(c for c in conversations if c.job.model is model)
        sessions = []
        for conversation in conversations:
            known = books.get(conversation.job.model)
            if not known:  # one node would keep an unloaded model's whole tree
                conversation.node = None
            sizes = known.session(conversation) if known else (0, 0)
            sessions.append(conversation.status(now, *sizes))
        memory = memory_status(device, books.values()) if device else MemoryStatus()
        with self._roster.lock:
            models = [
                self._model(residency.of(model), default=i == 0)
                for i, model in enumerate(self._roster.models)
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
        fetches = self._roster.fetches()
        return (*models, *(status for status in fetches if not self._roster.by_id(status.id)))

    def _model(self, resident: Resident, *, default: bool) -> ModelStatus:
        shown = (self._options.tune or resident.tuning_asked) and resident.tuning_seconds is None
        return replace(
            _unloaded(resident.model),
            state=resident.state,
            default=default,
            progress=resident.progress,
            tuning=resident.tuned if shown else None,
            tuning_enabled=resident.tuning and not self.tuning_holds,
            error=resident.error,
            layout=_layout(resident),
        )


def _layout(resident: Resident) -> LayoutStatus | None:
    if not (resident.runner and (layout := resident.runner.cache.placed.layout)):
        return None
    spills = [shard.spill for shard in resident.runner.executor.shards if shard.spill]
    cached = sum(spill.slots * spill.slot_bytes for spill in spills)
    return LayoutStatus(
        tuple(layout.lines()), 1 / layout.decode_seconds, cached, resident.expert_hits
    )


def _unloaded(model: ServedModel) -> ModelStatus:
    return ModelStatus(
        model.id,
        family=model.family,
        quant=model.quant,
        context=model.context,
        weight_bytes=model.weight_bytes,
    )
