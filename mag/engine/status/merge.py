"""The snapshots of several replicas, as that of one server."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import astuple, replace
from typing import TypeVar

from mag.engine.status.governor import ScopedLimits
from mag.engine.status.snapshot import MemoryStatus, ModelStatus, Snapshot, Totals

Counts = TypeVar("Counts", MemoryStatus, Totals)


def merged(replicas: Mapping[str, Snapshot]) -> Snapshot:
    """By their labels, which have no slash. What is not summed or joined is the first one's.

    A session's id gets its replica's label before it, unless that is empty: see `unlabelled`.
    """
    every = list(replicas.values())
    sessions = [
        replace(session, id=f"{label}/{session.id}" if label else session.id)
        for label, snapshot in replicas.items()
        for session in snapshot.sessions
    ]
    models: dict[str, ModelStatus] = {}
    for model in (model for snapshot in every for model in snapshot.models):
        if model.id not in models or models[model.id].state != "ready" == model.state:
            models[model.id] = model
    memory = _summed(MemoryStatus, (snapshot.memory for snapshot in every))
    scopes = {(s.box, s.device): s for snapshot in every[::-1] for s in snapshot.scoped_limits}
    governors = (snapshot.governor for snapshot in every)
    return replace(
        every[0],
        scoped_limits=tuple(scopes[key] for key in sorted(scopes)),
        governor=min(governors, key=lambda governor: governor.share if governor.holding else 1),
        models=tuple(models.values()),
        sessions=tuple(sessions),
        devices=tuple(device for snapshot in every for device in snapshot.devices),
        memory=replace(memory, disk=max(snapshot.memory.disk for snapshot in every)),
        tokens_per_second=sum(snapshot.tokens_per_second for snapshot in every),
        totals=_summed(Totals, (snapshot.totals for snapshot in every)),
    )


def on_box(snapshot: Snapshot, box: str) -> Snapshot:
    """With its devices, limits and sessions marked as those of a box in a cluster."""
    scopes = ScopedLimits(snapshot.limits), *snapshot.scoped_limits
    return replace(
        snapshot,
        scoped_limits=tuple(replace(scope, box=box) for scope in scopes),
        devices=tuple(replace(device, box=box) for device in snapshot.devices),
        sessions=tuple(replace(session, box=box) for session in snapshot.sessions),
    )


def unlabelled(session: str) -> tuple[str, str]:
    """A merged session's replica, and its id there."""
    label, slash, own = session.partition("/")
    return (label, own) if slash else ("", session)


def _summed(kind: type[Counts], each: Iterable[Counts]) -> Counts:
    return kind(*map(sum, zip(*map(astuple, each), strict=True)))
