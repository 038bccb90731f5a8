"""A replica in a child process, as the server sees it."""

from __future__ import annotations

import contextlib
import itertools
import logging
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass

import psutil

from mag.engine import Command, Finished, Handle, ModelSpec, Request, Snapshot
from mag.engine.request import Sink
from mag.history.record import RequestRecord
from mag.replicas.channel import Channel
from mag.replicas.messages import (
    Abort,
    Adopt,
    Answer,
    Events,
    Export,
    Obey,
    Prewarm,
    ReplicaSetup,
    Stop,
    Submit,
)
from mag.replicas.places import ReplicaPlace
from mag.replicas.rules import PackedRequest
from mag.replicas.sharing import Prefix
from mag.system.processes import DETACHED

log = logging.getLogger(__name__)

_EXIT_SECONDS = 30.0  # after its pipe has closed


@dataclass
class _RemoteHandle(Handle):
    """A request that a child runs."""

    channel: Channel
    number: int

    def cancel(self) -> None:
        self.channel.send(Abort(self.number))


class ReplicaProcess:
    """It has the methods of `SharingEngine` that requests need. Any thread may use them."""

    def __init__(
        self,
        place: ReplicaPlace,
        model: ModelSpec,
        setup: ReplicaSetup,
        recorded: Callable[[RequestRecord], None],
        gone: Callable[[ReplicaProcess], None],
    ) -> None:
        """`gone` is called once, after the last event. Raises `OSError`."""
        self.place, self.model = place, model
        self.snapshot = Snapshot()
        self.heard = 0  # snapshots, which it sends as long as it is alive
        self.draining = False  # it takes no more requests
        self.exited = threading.Event()  # and so its device is free
        self._recorded, self._gone = recorded, gone
        self._numbers = itertools.count()
        self._sinks: dict[int, Sink] = {}
        self._lock = threading.Lock()  # guards `_calls`
        self._calls: dict[int, Future[None]] | None = {}  # None once no answer can come
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "mag.replicas.worker", place.label],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            **DETACHED,
        )
        assert self._process.stdin
        assert self._process.stdout
        self._channel = Channel(self._process.stdout, self._process.stdin)
        self._channel.send(setup)

    def follow(self) -> None:
        """Begin to take its messages."""
        for target in (self._listen, self._log_output):
            threading.Thread(target=target, name="mag-replica", daemon=True).start()

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def ready(self) -> bool:
        """For new requests."""
        status = self.snapshot.model(self.model.id)
        return bool(status and status.state == "ready" and not (status.layout or self.draining))

    @property
    def fault(self) -> str | None:
        """Why it will never be ready."""
        status = self.snapshot.model(self.model.id)
        if self.snapshot.health == "failed":
            return self.snapshot.error
        if status and status.layout:
            return f"{self.model.id} does not fit in its free memory"
        return status.error if status and status.state == "failed" else None

    def submit_together(self, requests: Sequence[tuple[Request, Sink]]) -> list[Handle]:
        packed = {}
        for request, sink in requests:
            number = next(self._numbers)
            self._sinks[number], packed[number] = sink, PackedRequest.of(request)
        self._channel.send(Submit(packed))
        return [_RemoteHandle(self._channel, number) for number in packed]

    def prewarm(self, request: Request) -> None:
        self._channel.send(Prewarm(PackedRequest.of(request)))

    def adopt(self, prefix: Prefix) -> None:
        self._channel.send(Adopt(prefix))

    def export(self, prefix: Prefix) -> Future[None]:
        return self._call(Export(next(self._numbers), prefix))

    def command(self, command: Command) -> Future[None]:
        """A replica that ends meanwhile has obeyed."""
        return self._call(Obey(next(self._numbers), command))

    def stop(self) -> None:
        self.draining = True
        self._channel.send(Stop())

    def kill(self) -> None:
        """With its helpers. On Windows the real interpreter is one of those."""
        self.draining = True
        with contextlib.suppress(psutil.Error):
            if self._process.returncode is None:
                for child in psutil.Process(self.pid).children(recursive=True):
                    child.kill()
        self._process.kill()

    def _call(self, message: Export | Obey) -> Future[None]:
        future: Future[None] = Future()
        with self._lock:
            if self._calls is not None:
                self._calls[message.number] = future
                self._channel.send(message)
                return future
        future.set_result(None)
        return future

    def _listen(self) -> None:
        try:
            for message in self._channel:
                self._take(message)
        except Exception:
            log.exception("the replica on %s cannot be understood", self.place.label)
            self.kill()
        self.draining = True
        with self._lock:
            calls, self._calls = self._calls or {}, None
        try:
            self._gone(self)
            for future in calls.values():
                future.set_result(None)
        finally:
            self._sinks.clear()
            self._reap()

    def _reap(self) -> None:
        self.stop()
        self._channel.close()
        try:
            self._process.wait(_EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            self.kill()
            self._process.wait()
        self.exited.set()

    def _take(self, message: object) -> None:
        match message:
            case Events(number, events):
                last = isinstance(events[-1], Finished)
                (self._sinks.pop(number) if last else self._sinks[number])(events)
            case Snapshot():
                self.snapshot, self.heard = message, self.heard + 1
            case RequestRecord():
                self._recorded(message)
            case logging.LogRecord():
                if message.name != "mag.requests":
                    message.msg = f"{self.place.label}: {message.msg}"
                logging.getLogger(message.name).handle(message)
            case Answer(number, error):
                with self._lock:
                    future = (self._calls or {}).pop(number)
                if error:
                    future.set_exception(error)
                else:
                    future.set_result(None)

    def _log_output(self) -> None:
        assert self._process.stderr
        with self._process.stderr as output:
            for line in output:
                log.warning("%s: %s", self.place.label, line.decode(errors="replace").rstrip())
