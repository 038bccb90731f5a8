"""Several replicas as one `Engine`, so that the server and the workbench need know of none."""

from __future__ import annotations

import contextlib
import itertools
import logging
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, wait
from dataclasses import astuple, replace
from typing import TYPE_CHECKING, Any

from mag.engine import (
    Command,
    Engine,
    EngineOptions,
    EngineStoppedError,
    Handle,
    ModelSpec,
    Request,
    Snapshot,
)
from mag.engine.commands import Cancel, Limit, Load, Pause, Release, Resume, Unload
from mag.engine.request import Sink
from mag.engine.scheduling.fair_share import Client
from mag.engine.status.merge import merged, unlabelled
from mag.engine.status.snapshot import ModelStatus, Totals
from mag.errors import MagError
from mag.hardware import memory_limit
from mag.history.record import RequestRecord
from mag.library import LocalModel
from mag.replicas.dispatch import Dispatcher
from mag.replicas.handover import Handover
from mag.replicas.messages import ReplicaSetup
from mag.replicas.places import ReplicaPlace
from mag.replicas.process import ReplicaProcess
from mag.replicas.scaling import TICK_SECONDS, Scaler
from mag.replicas.sharing import SharingEngine

if TYPE_CHECKING:
    from mag.engine.pooling.inputs import Packed
    from mag.engine.pooling.queue import Results

log = logging.getLogger(__name__)

_RAM_SHARE = 0.25  # of the host's memory, for the prefixes of all further GPUs together
_ANSWER_SECONDS = 10.0
_STOP_SECONDS = 30.0  # for a replica to save its prefixes


class ReplicatedEngine(Engine):
    """The first replica runs in this process, and does all that only one can.

    That is to keep the list of models, to download, to tune, and to embed and rerank.
    """

    def __init__(self, options: EngineOptions, places: list[ReplicaPlace], *, fixed: bool) -> None:
        """`places` begins with this process's own. `fixed`: all are filled, at any load."""
        self._handover = None if options.disk else Handover.open()
        self._first = SharingEngine(options, self._handover.folder if self._handover else None)
        self._further, self._fixed, self._host_bytes = places[1:], fixed, memory_limit()
        self._dispatcher = Dispatcher(self._first, self._count_lost)
        self._scaler = Scaler(self._first, self._dispatcher, places[1:], self._spawn, fixed=fixed)
        self._scaling, self._counting = threading.RLock(), threading.Lock()
        self._stopping = threading.Event()
        self._watcher = threading.Thread(target=self._watch, name="mag-replicas", daemon=True)
        self._lives: dict[ReplicaProcess, str] = {}  # a label for each, which is never used again
        self._numbers = itertools.count(2)
        self._past = Totals()  # of replicas that have gone

    def __getattr__(self, name: str) -> Any:
        """The methods that are inherited work on the first replica's state."""
        return getattr(self._first, name)

    @property
    def snapshot(self) -> Snapshot:
        with self._counting:
            own, past = self._first.snapshot, self._past
            others = {label: child.snapshot for child, label in self._lives.items()}
        whole = merged({"": own} | others)
        models = tuple(_shown(status, whole) for status in own.models)
        memory = whole.memory
        if self._further[0].cpus:  # each may hold all the RAM that is free
            memory = replace(memory, limit=min(memory.limit, self._host_bytes))
        return replace(whole, models=models, memory=memory, totals=_added(whole.totals, past))

    def start(self) -> None:
        with self._scaling:
            if self._watcher.ident is None and not self._stopping.is_set():
                self._watcher.start()
        self._first.start()

    def stop(self) -> None:
        with self._scaling:
            self._stopping.set()
            children = self._scaler.running()
        for child in children:
            child.stop()
        self._first.stop()
        self._await_exit(children)
        if self._handover:
            self._handover.close()

    def add_model(
        self, local: LocalModel, name: str | None = None, *, default: bool = True
    ) -> ModelSpec:
        """For a model that must be split, it waits until the other GPUs have been given back."""
        model = self._first.add_model(local, name, default=default)
        while self._scaler.needs_all_devices() and self._scaler.running():
            if self._stopping.wait(TICK_SECONDS):
                break
        return model

    def current(self, model: ModelSpec) -> ModelSpec:
        return self._first.current(model)

    def submit_together(self, requests: Sequence[tuple[Request, Sink]]) -> list[Handle]:
        if self._stopping.is_set():
            raise EngineStoppedError("the engine has stopped")
        (model,) = {self._generating(request.model).host for request, _ in requests}
        self._scaler.wanted(model)
        return self._dispatcher.submit(model, requests)

    def pool(
        self, model: ModelSpec, inputs: Sequence[Packed], client: Client | None = None
    ) -> Future[Results]:
        person = (client or Client()).person
        self._dispatcher.take_places(person, 1)
        try:
            future = self._first.pool(model, inputs, client)
        except BaseException:
            self._dispatcher.give_place_back(person)
            raise
        future.add_done_callback(lambda _: self._dispatcher.give_place_back(person))
        return future

    def prewarm(self, request: Request) -> None:
        with contextlib.suppress(MagError):
            model, prefix = self._served(request.model).host, self._first.prefix_of(request)
            self._dispatcher.holder(model, prefix).prewarm(request)

    def command(self, command: Command) -> None:
        if isinstance(command, Pause | Resume | Cancel):
            self._steer(command)
        elif isinstance(command, Limit | Release):
            self._broadcast(command)
        elif isinstance(command, Load):
            super().command(command)  # which comes back to `add_model`
            if model := self.model(command.model):
                self._scaler.wanted(model.host)
        else:
            named = isinstance(command, Unload) and self._named(command.model)
            self._first.command(command)
            if named:
                with self._scaling:
                    self._scaler.unload(named)

    def load(
        self, model_id: str | None = None, watch: Callable[[Snapshot], None] | None = None
    ) -> None:
        """With a fixed count, it also waits until each replica is ready or has failed."""
        super().load(model_id, watch)
        host = self._served(model_id).host
        self._scaler.wanted(host)
        if self._fixed and (status := self._first.snapshot.model(host.id)) and status.layout:
            log.warning("%s does not fit on one device, so it has no further replicas", host.id)
        while not (self._scaler.settled or self._stopping.wait(TICK_SECONDS)):
            if watch:
                watch(self.snapshot)

    def _named(self, name: str | None) -> list[ModelSpec]:
        models = self.models() if name is None else [self.model(name)]
        return [model.host for model in models if model]

    def _steer(self, command: Pause | Resume | Cancel) -> None:
        label, session = unlabelled(command.session)
        with self._counting:
            child = next((c for c, own in self._lives.items() if own == label), None)
        if child and any(each.id == session for each in child.snapshot.sessions):
            _await([child.command(replace(command, session=session))])
        else:
            self._first.command(command)

    def _broadcast(self, command: Limit | Release) -> None:
        """A limit for a device goes to its replica, or else to the first, which remembers it."""
        children = self._dispatcher.children
        if isinstance(command, Limit) and command.device is not None:
            children = tuple(child for child in children if child.place.label == command.device)
            if children:
                return _await(child.command(command) for child in children)
        self._first.command(command)
        return _await(child.command(command) for child in children)

    def _watch(self) -> None:
        while not self._stopping.wait(TICK_SECONDS):
            try:
                with self._scaling:
                    if not self._stopping.is_set():
                        self._scaler.tick(time.monotonic())
            except Exception:  # the replicas that run still serve
                log.exception("replicas could not be started or stopped")

    def _spawn(self, place: ReplicaPlace, model: ModelSpec) -> ReplicaProcess:
        """It uses the kernels that the first has tuned, and unloads by ending."""
        options = replace(self.options, device=place.device, label=place.label, tune=False, idle=0)
        own = {"idle", "tune"}
        tables = [
            replace(table, settings={k: v for k, v in table.settings.items() if k not in own})
            for table in options.models
        ]
        options = replace(options, models=tuple(tables))
        if options.ram is None and not place.cpus:
            options = replace(options, ram=int(_RAM_SHARE * self._host_bytes / len(self._further)))
        setup = ReplicaSetup(
            options,
            place.cpus,
            LocalModel(model.source, model.path.absolute()),
            model.tables[0].name if model.tables else None,
            model.checkpoint.identity,
            self._first.handover,
            logging.getLogger("mag").getEffectiveLevel(),
        )
        child = ReplicaProcess(place, model, setup, self._record, self._gone)
        with self._counting:
            self._lives[child] = str(next(self._numbers))
        self._dispatcher.add(child)
        child.follow()
        return child

    def _gone(self, child: ReplicaProcess) -> None:
        with self._counting:
            del self._lives[child]
            self._past = _added(self._past, child.snapshot.totals)
        self._dispatcher.remove(child)

    def _count_lost(self, record: RequestRecord) -> None:
        tokens = record.prompt_tokens, record.cached_tokens, record.output_tokens
        with self._counting:
            self._past = _added(self._past, Totals(1, 1, 0, *tokens))
        logging.getLogger("mag.requests").info("%s", record.line)
        self._record(record)

    def _record(self, record: RequestRecord) -> None:
        for observer in list(self.accounting.observers):
            try:
                observer(record)
            except Exception:
                log.exception("a request could not be recorded")

    def _await_exit(self, children: list[ReplicaProcess]) -> None:
        deadline = time.monotonic() + _STOP_SECONDS
        for child in children:
            if not child.exited.wait(max(0.0, deadline - time.monotonic())):
                child.kill()
                child.exited.wait(_ANSWER_SECONDS)


def _shown(own: ModelStatus, whole: Snapshot) -> ModelStatus:
    """As the first has it, but ready as long as any replica is."""
    anywhere = whole.model(own.id)
    ready = own.state == "unloaded" and anywhere and anywhere.state == "ready"
    return replace(own, state="ready") if ready else own


def _added(one: Totals, other: Totals) -> Totals:
    return Totals(*map(sum, zip(astuple(one), astuple(other), strict=True)))


def _await(answers: Iterable[Future[None]]) -> None:
    """A replica that is slow to answer, as while it starts, obeys later."""
    done, _ = wait(list(answers), _ANSWER_SECONDS)
    for answer in done:
        answer.result()
