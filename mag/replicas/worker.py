"""A replica's process: one engine with one model. It never outlives the server by long."""

from __future__ import annotations

import logging
import math
import os
import shutil
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from logging.handlers import QueueHandler

from mag.engine import Event, Finished, Handle, Snapshot, Usage
from mag.engine.commands import Load
from mag.engine.errors import one_line
from mag.errors import FileChangedError, MagError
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
from mag.replicas.rules import PackedRequest, Unpacker
from mag.replicas.sharing import SharingEngine
from mag.system import signals
from mag.system.memory import use_one_heap
from mag.system.sharing import pin_process

log = logging.getLogger("mag.replicas.worker")

_SWITCH_SECONDS = 0.0005  # as in the server
_PAUSE_SECONDS = 0.01  # between writes, since each costs the engine's thread the GIL
_STATUS_SECONDS = 0.25
_FLUSH_SECONDS = 5.0


class _Forwarder(QueueHandler):
    def __init__(self, channel: Channel) -> None:
        logging.Handler.__init__(self)
        self._channel = channel

    def enqueue(self, record: logging.LogRecord) -> None:
        self._channel.send(record)


class _Worker:
    def __init__(self, channel: Channel, setup: ReplicaSetup) -> None:
        self._channel, self._setup = channel, setup
        self._engine = SharingEngine(setup.options, setup.handover)
        self._model = self._engine.add_model(setup.files, setup.table)
        if self._model.checkpoint.identity != setup.identity:
            raise FileChangedError(f"the files of {self._model.id} have changed")
        self._unpacker = Unpacker(self._model.host)
        self._unpacking = ThreadPoolExecutor(4, "mag-unpack")  # a grammar may take a while
        self._handles: dict[int, Future[Handle]] = {}
        self._signalled = False  # a plain flag: a signal handler sets it
        self._left_at = math.inf
        self._deserted = threading.Event()
        self._engine.accounting.observers.append(self._record)

    def run(self, messages: Iterator[object]) -> None:
        """Each snapshot also tells the server that this process is alive."""
        signals.on_stop(self._leave)
        threading.Thread(None, self._listen, "mag-listen", [messages], daemon=True).start()
        with self._engine as engine:
            engine.command(Load())
            self._unpacking.submit(self._unpacker.warm_up)
            while not (self._deserted.wait(_STATUS_SECONDS) or self._signalled):
                self._channel.send(snapshot := engine.snapshot)
                if snapshot.health == "failed":
                    break
            # What the stop cancels must not look cancelled: the server will retry or fail it.
            self._left_at = time.time()

    def _leave(self) -> None:
        self._signalled = True

    def _record(self, record: RequestRecord) -> None:
        """One may come a second after its request, once its energy is known."""
        if record.time < self._left_at:
            self._channel.send(record)

    def _listen(self, messages: Iterator[object]) -> None:
        try:
            for message in messages:
                if isinstance(message, Stop):
                    return
                self._obey(message)
            if self._setup.handover:  # the server was killed, and could not tidy up
                shutil.rmtree(self._setup.handover, ignore_errors=True)
        except Exception:
            log.exception("the replica failed")
        finally:
            self._deserted.set()

    def _obey(self, message: object) -> None:
        match message:
            case Submit(requests):
                self._handles |= {number: Future() for number in requests}
                self._unpacking.submit(self._submit, requests)
            case Abort(number) if handle := self._handles.get(number):
                handle.add_done_callback(lambda done: done.result().cancel())
            case Prewarm(request):
                self._engine.prewarm(self._unpacker.unpack(request))
            case Adopt(prefix):
                self._engine.adopt(prefix)
            case Export(number, prefix):
                exported = self._engine.export(prefix)
                exported.add_done_callback(lambda _: self._channel.send(Answer(number)))
            case Obey(number, command):
                try:
                    self._engine.command(command)
                except MagError as error:
                    self._channel.send(Answer(number, error))
                else:
                    self._channel.send(self._engine.snapshot)
                    self._channel.send(Answer(number))

    def _submit(self, requests: dict[int, PackedRequest]) -> None:
        futures = [self._handles[number] for number in requests]
        try:
            handles = self._engine.submit_together(
                [(self._unpacker.unpack(r), partial(self._sink, n)) for n, r in requests.items()]
            )
        except Exception as error:
            refusal = error if isinstance(error, MagError) else None
            if refusal is None:
                log.exception("a request could not be queued")
            for number, packed in requests.items():
                usage = Usage(len(packed.request.prompt), 0, 0)
                self._sink(number, [Finished("error", usage, "", None, one_line(error), refusal)])
        else:
            for future, handle in zip(futures, handles, strict=True):
                future.set_result(handle)

    def _sink(self, number: int, events: Sequence[Event]) -> None:
        """As from any engine, whoever gets the last event finds the snapshot up to date."""
        if self._left_at < math.inf:
            return
        if isinstance(events[-1], Finished):
            del self._handles[number]
            self._channel.send(self._engine.snapshot)
        self._channel.send(Events(number, events))


def main() -> None:
    """The pipes are taken off the standard streams, where a library might print or read."""
    use_one_heap()
    incoming, outgoing = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    channel = Channel(incoming, outgoing, _PAUSE_SECONDS)
    messages = iter(channel)
    if (setup := next(messages, None)) is None:
        return
    if setup.cpus:
        pin_process(setup.cpus)
    sys.setswitchinterval(_SWITCH_SECONDS)
    logging.basicConfig(format="%(message)s", handlers=[_Forwarder(channel)])
    logging.getLogger("mag").setLevel(setup.log_level)
    logging.captureWarnings(True)
    try:
        _Worker(channel, setup).run(messages)
    except MagError as error:
        channel.send(Snapshot(health="failed", error=str(error)))
    finally:
        channel.close(_FLUSH_SECONDS)


if __name__ == "__main__":
    main()
