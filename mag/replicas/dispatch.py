"""Sends each request to a replica, brings its prefix there, and answers for a replica that dies."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from weakref import WeakKeyDictionary

import numpy as np

from mag.engine import (
    EngineStoppedError,
    Event,
    Finished,
    Handle,
    ModelSpec,
    Request,
    Started,
    Token,
    Usage,
)
from mag.engine.person import Person
from mag.engine.reporting.accounting import NAME_LENGTH
from mag.engine.request import Sink
from mag.engine.scheduling.quota import Quota
from mag.errors import MagError
from mag.history.record import RequestRecord
from mag.kernels.ir.control import PAGE_TOKENS
from mag.kernels.planning.cost import ModelCost
from mag.replicas.policy import Assignment, ReplicaCosts, Router, blocks_of
from mag.replicas.process import ReplicaProcess
from mag.replicas.rules import can_travel
from mag.replicas.sharing import Prefix, SharingEngine

log = logging.getLogger(__name__)

_TRANSFER_BYTES = 5e8  # a second, to write a prefix with its checksums and read it back
_EXPORT_SECONDS = 30.0  # after which a request goes on without the prefix
_OPEN_REPLY = 32768  # tokens of context that a replica needs for a reply with no limit
_TRIES = 2  # a request may itself be what kills a replica

Replica = SharingEngine | ReplicaProcess


@dataclass(eq=False)
class _Job(Handle):
    """One request, wherever it runs."""

    request: Request
    sink: Sink
    prefix: Prefix
    abort: Callable[[_Job], None]
    assignment: Assignment[Replica] = field(init=False)
    handle: Handle | None = None  # None while it waits for its prefix
    cached: int | None = None  # once it has started
    output: list[int] = field(default_factory=list)
    spoke: bool = False  # its caller has a part of the reply
    cancelled: bool = False
    done: bool = False

    def cancel(self) -> None:
        self.abort(self)


@dataclass(eq=False)
class _Group:
    """The requests that were submitted together. They stay together."""

    model: ModelSpec
    jobs: list[_Job]
    tries: int = 0
    awaited: Assignment[Replica] | None = None  # while its prefix is on the way

    @property
    def replica(self) -> Replica:
        return self.jobs[0].assignment.replica


class Dispatcher:
    """Any thread may use it. Nothing that it does under its lock waits."""

    def __init__(self, first: SharingEngine, recorded: Callable[[RequestRecord], None]) -> None:
        """`recorded` gets the requests that no engine will account for."""
        self.children: tuple[ReplicaProcess, ...] = ()
        self._first, self._recorded = first, recorded
        self._lock = threading.RLock()
        self._quota = Quota(first.options.queue)
        self._routers: WeakKeyDictionary[ModelSpec, Router[Replica]] = WeakKeyDictionary()
        self._groups: dict[_Group, None] = {}

    def add(self, child: ReplicaProcess) -> None:
        with self._lock:
            self.children = tuple(sorted((*self.children, child), key=lambda c: c.place.label))

    def remove(self, child: ReplicaProcess) -> None:
        """Its process has ended. What it ran goes elsewhere, unless a client has heard of it."""
        with self._lock:
            self.children = tuple(other for other in self.children if other is not child)
            if router := self._routers.get(child.model):
                router.remove(child)
            for group in [group for group in self._groups if group.replica is child]:
                if group.tries < _TRIES and not any(job.spoke or job.done for job in group.jobs):
                    self._route(group)
                else:
                    lost = f"the replica on {child.place.label} has stopped: try again"
                    self._fail(group, EngineStoppedError(lost))

    def busy(self, child: ReplicaProcess) -> bool:
        with self._lock:
            return any(group.replica is child for group in self._groups)

    def take_places(self, person: Person, count: int) -> None:
        """In the one queue that all replicas share, or raise."""
        with self._lock:
            self._quota.take(person, count)

    def give_place_back(self, person: Person) -> None:
        with self._lock:
            self._quota.give_back(person)

    def submit(self, model: ModelSpec, requests: Sequence[tuple[Request, Sink]]) -> list[Handle]:
        """Raises at once what a single engine would."""
        jobs = [_Job(r, sink, self._first.prefix_of(r), self._cancel) for r, sink in requests]
        router = self._router(model)
        with self._lock:
            self._routers.setdefault(model, router)
            self._quota.take(jobs[0].request.person, len(jobs))
            self._groups[group := _Group(model, jobs)] = None
            self._route(group)
        return list(jobs)

    def holder(self, model: ModelSpec, prefix: Prefix) -> Replica:
        """The replica with the most of it."""
        with self._lock:
            router, ready = self._routers.get(model), self._ready(model)
            return router.holder(_blocks(prefix), ready) if router else ready[0]

    def _router(self, model: ModelSpec) -> Router[Replica]:
        if router := self._routers.get(model):
            return router
        page_bytes = ModelCost.of(model.graph, model.options.kv).total.page
        return Router(ReplicaCosts(_TRANSFER_BYTES * PAGE_TOKENS / max(page_bytes, 1)))

    def _ready(self, model: ModelSpec) -> list[Replica]:
        """The first loads the model if no other has it."""
        children = [child for child in self.children if child.model is model and child.ready]
        status = self._first.snapshot.model(model.id)
        unloaded = children and not (status and status.state == "ready")
        return [*children] if unloaded else [self._first, *children]

    def _allowed(self, group: _Group) -> list[Replica]:
        """Pauses and `max_running` are kept by an engine, so each ties requests to one replica."""
        request, model = group.jobs[0].request, group.model
        if not all(can_travel(job.request) for job in group.jobs):
            return [self._first]
        need = max(
            len(j.request.prompt) + (j.request.max_tokens or _OPEN_REPLY) for j in group.jobs
        )
        need = min(need, model.context)
        able = [r for r in self._ready(model) if r is self._first or _context(r, model) >= need]
        if paused := [replica for replica in able if _holds_paused(replica, request)]:
            return paused[:1]
        if request.person.max_running is not None:
            for other in self._groups:
                same = other.model is model and other.jobs[0].request.person == request.person
                if same and other is not group and other.replica in (self._first, *able):
                    return [other.replica]
        return able or [self._first]

    def _route(self, group: _Group) -> None:
        router, among = self._routers[group.model], self._allowed(group)
        for job in group.jobs:
            blocks = _blocks(job.prefix) if job.request.reuse_prefix else ()
            job.assignment, job.handle = router.assign(blocks, len(job.prefix.keys), among), None
            among = [job.assignment.replica]
        group.tries += 1
        group.awaited = lead = group.jobs[0].assignment
        go_on = partial(self._send, group, lead)
        if lead.source is None:
            go_on()
            return
        timer = threading.Timer(_EXPORT_SECONDS, go_on)
        timer.daemon = True
        timer.start()
        exported = lead.source.export(group.jobs[0].prefix)
        exported.add_done_callback(lambda _: timer.cancel())
        exported.add_done_callback(lambda _: go_on())

    def _send(self, group: _Group, lead: Assignment[Replica]) -> None:
        with self._lock:
            if group.awaited is not lead:  # sent already, or routed again
                return
            group.awaited, replica = None, lead.replica
            # A prefix that no replica is known to have may be one that another has saved.
            if lead.blocks and (lead.moving or 2 * lead.uncached > len(group.jobs[0].prefix.keys)):
                replica.adopt(group.jobs[0].prefix)
            try:
                handles = replica.submit_together(
                    [(job.request, partial(self._receive, group, job)) for job in group.jobs]
                )
            except MagError as error:
                self._fail(group, error)
                return
            for job, handle in zip(group.jobs, handles, strict=True):
                job.handle = handle
                if job.cancelled:
                    handle.cancel()

    def _cancel(self, job: _Job) -> None:
        with self._lock:
            job.cancelled = True
            if job.handle and not job.done:
                job.handle.cancel()

    def _receive(self, group: _Group, job: _Job, events: Sequence[Event]) -> None:
        """On the first engine's thread, or on that which listens to a child."""
        if events and isinstance(events[0], Started):
            repeated, job.cached = job.cached is not None, events[0].cached_tokens
            events = events[repeated:]
        tokens = [event.id for event in events if isinstance(event, Token)]
        if tokens and not job.output:
            with self._lock:
                self._routers[group.model].prefilled(job.assignment, job.cached or 0)
        job.output += tokens
        job.spoke |= any(not isinstance(event, Started) for event in events)
        if events and isinstance(end := events[-1], Finished):
            self._finish(group, job, end)
        try:
            if events:
                job.sink(events)
        except Exception:
            log.exception("a request's receiver failed, so the request is cancelled")
            job.sink = lambda _: None
            job.cancel()

    def _finish(self, group: _Group, job: _Job, end: Finished) -> None:
        left: Sequence[int] = ()
        if job.output and job.request.reuse_prefix and end.reason != "error":
            keys = np.concatenate([job.prefix.keys, np.array(job.output[:-1], np.int32)])
            left = _blocks(job.prefix._replace(keys=keys))
        with self._lock:
            router, job.done = self._routers[group.model], True
            router.finish(job.assignment, left)
            if end.reason not in ("error", "cancelled"):
                computed = end.usage.prompt_tokens - end.usage.cached_tokens
                beside = router.running(job.assignment.replica)
                router.costs.measure(computed, end.prefill_seconds, end.decode_seconds, beside)
            self._quota.give_back(job.request.person)
            if all(each.done for each in group.jobs):
                del self._groups[group]

    def _fail(self, group: _Group, error: MagError) -> None:
        group.awaited = None
        for job in [job for job in group.jobs if not job.done]:
            request, counts = job.request, (len(job.prefix.keys), job.cached or 0, len(job.output))
            who = request.person.id, request.person.name, request.agent[:NAME_LENGTH]
            self._recorded(
                RequestRecord(time.time(), *who, request.model, "generate", "error", *counts)
            )
            end = Finished("error", Usage(*counts), error=str(error), refusal=error)
            self._receive(group, job, [end])


def _blocks(prefix: Prefix) -> list[int]:
    return blocks_of(prefix.keys, prefix.salt)


def _context(replica: Replica, model: ModelSpec) -> int:
    return status.context if (status := replica.snapshot.model(model.id)) else 0


def _holds_paused(replica: Replica, request: Request) -> bool:
    name = request.person.id, request.agent[:NAME_LENGTH], request.session[:NAME_LENGTH]
    return bool(request.session) and any(
        s.state == "paused" and not s.paused_for_memory and (s.person_id, s.agent, s.name) == name
        for s in replica.snapshot.sessions
    )
