"""The engine as other threads see it. Every method may be called from any thread."""

from __future__ import annotations

import contextlib
import math
import threading
import time
from collections import abc
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Self

from mag import paths
from mag.engine.cache.budget import size_text
from mag.engine.commands import Command, Limit, Load, Measure, Release, Tune, Unload
from mag.engine.core import EngineCore
from mag.engine.errors import (
    EngineStoppedError,
    InvalidRequestError,
    ModelUnavailableError,
    UnknownModelError,
)
from mag.engine.governor.labels import known_label, labels_of, limits_on
from mag.engine.governor.limits import LimitTable
from mag.engine.lifecycle.context_length import estimated_reach
from mag.engine.options import EngineOptions
from mag.engine.pooling.queue import PoolingRequest, Results
from mag.engine.request import Request, Sink
from mag.engine.scheduling.fair_share import Client
from mag.engine.scheduling.sequence import Sequence, tickets
from mag.engine.spec import ModelSpec
from mag.engine.status.snapshot import DeviceStatus, Snapshot
from mag.errors import MagError, cause_of, quoted
from mag.settings.models import find_table

if TYPE_CHECKING:
    from mag.engine.pooling.inputs import Packed
    from mag.engine.reporting.accounting import Accounting
    from mag.library import LocalModel
    from mag.library.repository import Progress
    from mag.models.pooling import Task

_WATCH_SECONDS = 0.1


class Handle:
    """A submitted request."""

    def __init__(self, core: EngineCore, seq: Sequence) -> None:
        self._core, self._seq = core, seq

    def cancel(self) -> None:
        """The request ends within a step, with `Finished("cancelled")`. Harmless once it has."""
        if self._seq.phase != "done":
            with contextlib.suppress(EngineStoppedError):
                self._core.post(lambda: self._core.cancel(self._seq))


class Engine:
    """Takes requests and commands, and shows a `Snapshot`. Its own thread does the work."""

    def __init__(self, options: EngineOptions | None = None) -> None:
        self.options = options or EngineOptions()
        self._core = EngineCore(self.options)
        self.options = replace(self.options, memory=self._core.governor.limits.memory)
        self._registry, self._publisher = self._core.registry, self._core.publisher
        self._thread = threading.Thread(target=self._core.run, name="mag-engine", daemon=True)
        self._starting, self._measuring = threading.Lock(), threading.Lock()

    @property
    def snapshot(self) -> Snapshot:
        """Replaced about ten times a second, and at each change of state."""
        return self._publisher.snapshot

    @property
    def accounting(self) -> Accounting:
        return self._publisher.accounting

    def start(self) -> None:
        """Returns at once. `with Engine(options) as engine` starts and stops."""
        with self._starting:
            if self._thread.ident is None:
                self._thread.start()

    def stop(self) -> None:
        """Cancel requests, save live prefixes, unload, and wait for the thread."""
        self._core.stop()
        self.start()  # even then, whatever was submitted gets its last event
        self._thread.join()

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def locate(self, name: str, progress: Progress | None = None) -> LocalModel:
        """The files that a name on the command line means. It downloads those that are not here."""
        return self._registry.locate(name, progress)

    def add_model(
        self, local: LocalModel, name: str | None = None, *, default: bool = True
    ) -> ModelSpec:
        """Read a model's headers and serve it. It loads at its first request, or at `Load`.

        If `name` is that of a table, it is served so, with the tables that share its weights.
        """
        before = self._registry.models
        model = self._registry.add(local, name, default=default)
        for replaced in set(before) - set(self._registry.models):
            self._retire(replaced)
        self._publisher.list_models()
        return model

    def models(self, task: Task | None = None) -> list[ModelSpec]:
        """All, or those for one task. The default comes first."""
        return [model for model in self._registry.served if task in (None, model.task)]

    def model(self, name: str | None = None) -> ModelSpec | None:
        """The served model of that name, in any spelling, or the default, which generates."""
        return self._registry.find(name)

    def current(self, model: ModelSpec) -> ModelSpec:
        """The model to make a request for. A loaded one stays as it is, whatever its files do."""
        status = self.snapshot.model(model.host.id)
        return model if status and status.state == "ready" else self._reread(model)

    def advertised_context(self, model: ModelSpec) -> int:
        """What one session can reach. Until the first load has measured that, a low estimate."""
        known = model.host.reach or model.pooling
        if known:
            return model.context
        options, table = self.options, self._core.governor.table
        if table.devices:
            options = replace(options, memory=table.of(self._labels()[0]).memory)
        return estimated_reach(model.host, options)

    def models_folder(self) -> Path:
        """Where the default model is, or else where a download would go."""
        model = self.model()
        return model.path.parent if model else paths.models_dir()

    def submit(self, request: Request, sink: Sink) -> Handle:
        """Queue a request, or raise one of `errors.py` at once."""
        return self.submit_together([(request, sink)])[0]

    def submit_together(self, requests: abc.Sequence[tuple[Request, Sink]]) -> list[Handle]:
        """Queue all or none of one person's. Those that fit in memory begin to decode together."""
        seqs = [make_sequence(r, self._generating(r.model), sink) for r, sink in requests]
        for seq in seqs:
            seq.group = [other for other in seqs if other is not seq]
        (person,) = {seq.request.person for seq in seqs}
        self._core.post(lambda: self._core.enqueue(*seqs), len(seqs), person)
        return [Handle(self._core, seq) for seq in seqs]

    def pool(
        self, model: ModelSpec, inputs: abc.Sequence[Packed], client: Client | None = None
    ) -> Future[Results]:
        """Queue what `pooling/inputs.py` made, for a row each. The future can be cancelled."""
        request = PoolingRequest(model.host, inputs, next(tickets), client or Client())
        self._core.post(lambda: self._core.enqueue_pooled(request), 1, request.client.person)
        return request.future

    def prewarm(self, request: Request) -> None:
        """Prefill all of `request.prompt` into the cache in idle time, if its model is loaded."""
        with contextlib.suppress(InvalidRequestError, ModelUnavailableError, EngineStoppedError):
            seq = make_sequence(request, self._served(request.model), None)
            if request.reuse_prefix:
                self._core.post(lambda: self._core.enqueue(seq))

    def command(self, command: Command) -> None:
        """Returns at once, and the outcome shows in the snapshot. Raises on an unknown name."""
        core = self._core
        if isinstance(command, Load):
            self._load(command)
        elif isinstance(command, Unload):
            self._unload(command)
        elif isinstance(command, Tune):
            model = self.current(self._served(command.model)).host
            if model.pooling:
                raise InvalidRequestError(f"{model.id} is not tuned: only chat models are")
            if command.seconds is not None and not 0 < command.seconds < math.inf:
                raise InvalidRequestError("tuning needs a number of seconds above 0")
            if command.action != "stop":
                self._ask_for(model)
            core.post(lambda: core.idle_tasks.steer_tuning(core.manager.of(model), command))
        elif isinstance(command, Limit):
            self._limit(command)
        elif isinstance(command, Measure):
            threading.Thread(target=self._measure, name="mag-probe", daemon=True).start()
        elif isinstance(command, Release):
            core.post(core.idle_tasks.release)
        elif any(session.id == command.session for session in self.snapshot.sessions):
            core.post(lambda: core.steer(command))
        else:
            raise InvalidRequestError(f"there is no session {command.session[:80]!r}")

    def load(
        self, model_id: str | None = None, watch: Callable[[Snapshot], None] | None = None
    ) -> None:
        """Load a served model and wait, calling `watch` about ten times a second, or raise."""
        self.start()
        loaded = self._ask_for(self._reread(self._served(model_id)))
        while not wait([loaded], _WATCH_SECONDS).done:
            if watch:
                watch(self.snapshot)
        loaded.result()

    def fetch_and_load(self, command: Load) -> ModelSpec:
        """`command`, and then wait for the download and the load, or raise."""
        self.command(command)
        while coming := [each for each in self._registry.fetches() if each.id == command.model]:
            if coming[0].error:
                self._registry.abandon(command.model)
                self._publisher.list_models()
                raise InvalidRequestError(coming[0].error)
            time.sleep(_WATCH_SECONDS)
        model = self._served(command.model)
        self.load(model.id)
        return model

    def keep_loaded(self, model: ModelSpec, seconds: float) -> None:
        """Until it next unloads, this takes the place of its `idle` setting."""
        self._core.post(lambda: setattr(self._core.manager.of(model.host), "keep_alive", seconds))

    @contextlib.contextmanager
    def tuning_held(self) -> Iterator[None]:
        """No tuning runs inside this context, nor other work that fills idle time."""
        with self._registry.lock:
            self._core.manager.tuning_holds += 1
        try:
            yield
        finally:
            with self._registry.lock:
                self._core.manager.tuning_holds -= 1

    def _served(self, name: str | None) -> ModelSpec:
        if model := self._registry.find(name):
            return model
        if name is None:
            kind = "chat model" if self._registry.models else "model"
            raise UnknownModelError(f"no {kind} is being served: load one first")
        raise UnknownModelError(f"the model {name[:200]!r} is not being served")

    def _generating(self, name: str) -> ModelSpec:
        return self.current(self._served(name)).made_to("generate")

    def _reread(self, model: ModelSpec) -> ModelSpec:
        """If its files have changed, its replies end and it unloads, and their new model serves."""
        if not model.changed():
            return model
        try:
            fresh = self._registry.reopen(model)
        except (MagError, OSError) as error:
            problem = f"the files of {model.id} have changed: {cause_of(error)}"
            raise ModelUnavailableError(problem) from error
        self._retire(model.host)
        return fresh

    def _retire(self, host: ModelSpec) -> None:
        ticket = next(tickets)
        self._core.post(lambda: self._core.manager.retire(host, ticket))

    def _labels(self) -> list[str]:
        in_use = [device.name for device in self.snapshot.devices]
        return [*in_use, *labels_of(self.options.device, self.options.label)]

    def _limit(self, command: Limit) -> None:
        core, changes, device = self._core, command.changes(), command.device
        if command.box is not None:
            raise InvalidRequestError(
                f"there is no box {quoted(command.box)}: this server is not a cluster"
            )
        if device is not None:
            device = known_label(device, [*self._labels(), *core.governor.table.devices])
        if not changes:
            return
        _check_caps(self.snapshot.devices, core.governor.table.changed(changes, device))
        core.governor.set(changes, device)
        self._publisher.show_limits()
        if "memory" in changes:
            self.options = replace(self.options, memory=core.governor.limits.memory)
            core.post(lambda: core.manager.cap_memory(core.governor.table))
        core.wake()

    def _measure(self) -> None:
        from mag.engine.placement import probe

        def finish() -> None:
            gpu = link = None
            if loader := self._core.manager.loader:
                gpu, link = probe.on_gpu(loader.backend)
                loader.backend.idle()
            self._publisher.bandwidths = replace(found, gpu=gpu, link=link)

        if self._measuring.acquire(blocking=False):  # two at once would halve each other
            try:
                self._publisher.bandwidths, model = None, self.model()
                with self.tuning_held(), contextlib.suppress(EngineStoppedError):
                    found = probe.on_host(model.path if model else None)
                    self._core.post(finish)
            finally:
                self._measuring.release()

    def _load(self, command: Load) -> None:
        def serve(local: LocalModel) -> None:
            model = self.add_model(local, command.model, default=command.default)
            self._ask_for(self._reread(model))

        if command.model is not None and not self._is_served(command.model):
            self._registry.fetch(command.model, serve)
        else:
            model = self._reread(self._served(command.model))
            if command.default:
                self._registry.prefer(model)
            self._ask_for(model)
        self._publisher.list_models()

    def _is_served(self, name: str) -> bool:
        """An alias such as `*` must not keep another model from being loaded."""
        if table := find_table(name, self.options.models):
            return bool((model := self._registry.by_id(table.name)) and model.table)
        return bool(self._registry.find(name, patterns=False))

    def _ask_for(self, model: ModelSpec) -> Future[None]:
        loaded: Future[None] = Future()
        ticket = next(tickets)
        self._core.post(lambda: self._core.manager.of(model.host).ask_load(ticket, loaded))
        return loaded

    def _unload(self, command: Unload) -> None:
        name = command.model
        if self._registry.abandon(name) and name is not None:
            self._publisher.list_models()
            return
        models = self._registry.models if name is None else [self._served(name).host]
        ticket = next(tickets)

        def ask() -> None:
            for model in models:
                self._core.manager.of(model).ask_unload(ticket)

        self._core.post(ask)
        for model in models if command.forget else ():
            self._registry.remove(model)
            self._retire(model)
            self._publisher.list_models()


def _check_caps(devices: abc.Sequence[DeviceStatus], table: LimitTable) -> None:
    """Refuse a new cap that is below what a device cannot give back."""
    for device in devices:
        cap, held = limits_on(device.name, table, devices[0].name).memory, device.memory
        fixed = held.weights + held.scratch + held.overhead
        if cap and cap != device.limits.memory and cap < fixed:
            where = f" on {device.name}" if len(devices) > 1 else ""
            raise InvalidRequestError(
                f"a memory limit of {size_text(cap)} is too low: weights, scratch and the driver "
                f"take {size_text(fixed)}{where}; allow more, or unload the model first"
            )


def make_sequence(request: Request, model: ModelSpec, sink: Sink | None) -> Sequence:
    """It runs on the model's host."""
    if model.base:
        own = {
            k: v for k, v in model.sampling_defaults.items() if getattr(request.sampling, k) is None
        }
        request = replace(request, model=model.id, sampling=replace(request.sampling, **own))
    if model.adapter:
        request = replace(request, cache_salt=model.salted(request.cache_salt))
    return Sequence(request, model.host, sink)
