"""`/metrics`: the figures of `/mag/status` and of past requests, for Prometheus.

What is unknown has no sample.
"""

import asyncio
from collections.abc import Iterable, Iterator, Mapping
from typing import get_args

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from starlette.requests import Request
from starlette.responses import Response

from mag.engine.status.governor import Name
from mag.engine.status.snapshot import SessionState, Snapshot
from mag.hardware import Reading
from mag.server.access.callers import caller_of
from mag.server.control.status import survey
from mag.server.service import engine_of
from mag.server.usage.recorder import recorder_of
from mag.server.usage.series import label

_TOTALS = {
    "requests": "Requests that have ended.",
    "errors": "Requests that failed.",
    "refused": "Requests that were turned away.",
    "prompt_tokens": "Prompt tokens of ended requests, the cached ones included.",
    "cached_tokens": "Prompt tokens that came from the cache.",
    "output_tokens": "Tokens generated for ended requests.",
    "drafted_tokens": "Tokens drafted for ended requests.",
    "accepted_tokens": "Drafted tokens that were accepted.",
}
_SESSION = {  # by metric: the field and its meaning
    "context_tokens": ("context_tokens", "Prompt and reply."),
    "cached_tokens": ("cached_tokens", "Of the latest prompt."),
    "own_bytes": ("own_bytes", "Device memory of this session alone."),
    "shared_bytes": ("shared_bytes", "Device memory shared with other sessions."),
    "tokens_per_second": ("tokens_per_second", "Decode speed now."),
    "first_token_seconds": ("time_to_first_token", "From the latest request to its first token."),
    "draft_gain": ("draft_gain", "The latest reply's decode speed, against that without drafts."),
}
_DEVICE = {
    "busy_ratio": ("busy", "Load, from all programs."),
    "memory_used_bytes": ("memory_used_bytes", "Memory in use by all programs."),
    "memory_total_bytes": ("memory_total_bytes", "Memory in all."),
    "temperature_celsius": ("celsius", "Temperature."),
    "power_watts": ("watts", "Power draw."),
}
_KINDS = ("weights", "own", "shared", "evictable", "scratch", "overhead")

Samples = Iterable[tuple[Mapping[str, str], float | None]]


async def metrics(request: Request) -> Response:
    machine, readings = await asyncio.to_thread(survey, request)
    gpus = zip((gpu.device for gpu in machine.gpus), readings.gpus, strict=False)
    devices = {"cpu": readings.cpu, **dict(gpus)}
    caller, series = caller_of(request.scope), recorder_of(request).series
    snapshot = caller.view(engine_of(request).snapshot)

    def written() -> bytes:
        usage = series.collect(None if caller.sees_all else caller.person.id)
        return generate_latest(_Figures(snapshot, devices, usage))

    return Response(await asyncio.to_thread(written), media_type=CONTENT_TYPE_PLAIN_0_0_4)


def _labelled(name: str, meaning: str, samples: Samples) -> Metric:
    family = GaugeMetricFamily(f"mag_{name}", meaning)
    for labels, value in samples:
        if value is not None:
            family.add_sample(family.name, {k: label(text) for k, text in labels.items()}, value)
    return family


def _gauge(name: str, meaning: str, value: float | None) -> Metric:
    return _labelled(name, meaning, [({}, value)])


class _Figures:
    def __init__(
        self, snapshot: Snapshot, readings: Mapping[str, Reading], usage: Iterable[Metric]
    ) -> None:
        self._snapshot, self._readings, self._usage = snapshot, readings, usage

    def collect(self) -> Iterator[Metric]:
        for part in (self._engine, self._sessions, self._memory, self._governor, self._devices):
            yield from part()
        yield from self._usage

    def _engine(self) -> Iterator[Metric]:
        snapshot = self._snapshot
        yield _gauge("healthy", "1 while the engine can serve.", snapshot.health == "ok")
        yield _gauge("start_time_seconds", "When the engine started.", snapshot.started)
        yield _gauge("tokens_per_second", "Decode speed now, in all.", snapshot.tokens_per_second)
        for name, meaning in _TOTALS.items():
            yield CounterMetricFamily(f"mag_{name}", meaning, getattr(snapshot.totals, name))
        loaded = (({"model": model.id}, model.state == "ready") for model in snapshot.models)
        yield _labelled("model_loaded", "1 for a model that is ready.", loaded)

    def _sessions(self) -> Iterator[Metric]:
        sessions = self._snapshot.sessions
        states = [session.state for session in sessions]
        counts = (({"state": state}, states.count(state)) for state in get_args(SessionState))
        yield _labelled("sessions", "Conversations in each state.", counts)
        for name, (field, meaning) in _SESSION.items():
            samples = (
                ({"session": s.id, "person": s.person, "agent": s.agent}, getattr(s, field))
                for s in sessions
            )
            yield _labelled(f"session_{name}", meaning, samples)

    def _memory(self) -> Iterator[Metric]:
        memory = self._snapshot.memory
        kinds = (({"kind": kind}, getattr(memory, kind)) for kind in _KINDS)
        yield _labelled("memory_bytes", "What mag holds on the compute device.", kinds)
        yield _gauge("memory_limit_bytes", "The most that it may hold now.", memory.limit)
        places = [({"place": "ram"}, memory.ram), ({"place": "disk"}, memory.disk)]
        yield _labelled("parked_bytes", "Cached prefixes off the compute device.", places)

    def _governor(self) -> Iterator[Metric]:
        limits, governor = self._snapshot.limits, self._snapshot.governor
        yield _gauge("limit_compute_ratio", "The compute limit.", limits.compute / 100)
        yield _gauge("limit_temperature_celsius", "The temperature target.", limits.temperature)
        yield _gauge("limit_power_watts", "The power target.", limits.power)
        yield _gauge("limit_memory_bytes", "The memory cap.", limits.memory)
        holding = (({"limit": name}, governor.holding == name) for name in get_args(Name))
        yield _labelled("limit_holding", "1 for the limit that slows the engine now.", holding)
        yield _gauge("work_ratio", "The share of the time allowed for work.", governor.share)
        yield _gauge("joules_per_token", "The device's draw by token.", governor.joules_per_token)

    def _devices(self) -> Iterator[Metric]:
        devices = self._readings
        for name, (field, meaning) in _DEVICE.items():
            samples = (({"device": d}, getattr(reading, field)) for d, reading in devices.items())
            yield _labelled(f"device_{name}", meaning, samples)
