"""The snapshots of several replicas, as that of one server."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import astuple, replace
from typing import TypeVar

from mag.engine.status.governor import GovernorStatus, ScopedLimits
from mag.engine.status.snapshot import DeviceStatus, MemoryStatus, ModelStatus, Snapshot, Totals
from mag.kernels.backends import select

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
    devices = tuple(device for snapshot in every for device in snapshot.devices)
    rate = sum(snapshot.tokens_per_second for snapshot in every)
    return replace(
        every[0],
        scoped_limits=tuple(scopes[key] for key in sorted(scopes)),
        governor=governor_of(devices, rate) if len(devices) > 1 else every[0].governor,
        models=tuple(models.values()),
        sessions=tuple(sessions),
        devices=devices,
        memory=replace(memory, disk=max(snapshot.memory.disk for snapshot in every)),
        tokens_per_second=rate,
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


def memory_of(devices: Sequence[DeviceStatus]) -> MemoryStatus:
    """Of one or more devices together. What logical devices have free between them counts once."""
    whole = _summed(MemoryStatus, (device.memory for device in devices))
    free = {(d.box, select.unlabelled(d.name)): d.reach - d.memory.held for d in devices}
    limit = min(whole.limit, whole.held + sum(free.values())) if devices[1:] else whole.limit
    return replace(whole, limit=limit, disk=max(device.memory.disk for device in devices))


def governor_of(devices: Sequence[DeviceStatus], tokens_per_second: float) -> GovernorStatus:
    """Of one or more devices that decode so fast between them."""
    whole = combined((f"{device.box}/{device.name}", device.governor) for device in devices)
    joules = whole.watts / tokens_per_second if whole.watts and tokens_per_second else None
    return replace(whole, joules_per_token=joules)


def combined(labelled: Iterable[tuple[str, GovernorStatus]]) -> GovernorStatus:
    """The strictest, with the highest heat and the draw of all. Logical devices count once."""
    pairs = list(labelled)
    every = [status for _, status in pairs]
    hardware = {select.unlabelled(label): status for label, status in pairs}.values()
    return replace(
        min(every, key=lambda status: (not status.holding, status.share)),
        blind=tuple(dict.fromkeys(name for status in every for name in status.blind)),
        celsius=max((s.celsius for s in every if s.celsius is not None), default=None),
        watts=total(status.watts for status in hardware),
        joules_per_token=total(status.joules_per_token for status in hardware),
    )


def total(readings: Iterable[float | None]) -> float | None:
    """Of the sensors that there are."""
    known = [reading for reading in readings if reading is not None]
    return sum(known) if known else None


def _summed(kind: type[Counts], each: Iterable[Counts]) -> Counts:
    return kind(*map(sum, zip(*map(astuple, each), strict=True)))
