"""The engine's thread, which alone touches the device. Others reach it through its inbox."""

from __future__ import annotations

import contextlib
import logging
import math
import threading
import time
from collections.abc import Callable
from functools import partial
from queue import Empty, SimpleQueue

from mag.engine.cache.units import common_length
from mag.engine.commands import Cancel, Pause, Resume
from mag.engine.errors import EngineStoppedError, one_line
from mag.engine.governor.governor import Governor
from mag.engine.idle_tasks import IdleTasks
from mag.engine.lifecycle.managed_model import ManagedModel
from mag.engine.lifecycle.manager import ModelManager
from mag.engine.lifecycle.pressure import keep_limits
from mag.engine.lifecycle.registry import ModelRegistry
from mag.engine.options import EngineOptions
from mag.engine.person import OWNER, Person
from mag.engine.pooling.queue import PoolingRequest
from mag.engine.reporting.publisher import StatusPublisher
from mag.engine.scheduling.quota import Quota
from mag.engine.scheduling.sequence import Phase, Sequence
from mag.engine.scheduling.timings import Activity, Timings
from mag.errors import MagError

log = logging.getLogger(__name__)

_SNAPSHOT_SECONDS = 0.1
_MOST_PREWARMS = 16  # waiting, for one model


class EngineCore:
    """The loop: take messages, run a step of each loaded model, publish, and fill idle time."""

    def __init__(self, options: EngineOptions) -> None:
        self._inbox: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self.registry = ModelRegistry(options, self.wake)
        self.governor = Governor(options.memory, options.limits)
        self.publisher = StatusPublisher(options, self.registry, self.governor)
        self.manager = ModelManager(options, self.wake, self._serve)
        self.manager.cap_memory(self.governor.table)
        self.idle_tasks = IdleTasks(self.manager)
        self._options = options
        self._door = threading.Lock()  # guards the two fields below
        self._closed: str | None = None
        self._quota = Quota(options.queue)
        self._seqs: dict[Sequence, Phase | None] = {}  # each as the last snapshot showed it
        self._unexplained: set[Sequence] = set()  # not yet admitted, so no cache miss is known
        self._published = 0.0
        self._stale = True

    def post(self, action: Callable[[], None], requests: int = 0, person: Person = OWNER) -> None:
        """From any thread. An action that gets in is run, even if the engine stops first."""
        with self._door:
            if self._closed:
                raise EngineStoppedError(self._closed)
            if requests:
                self._quota.take(person, requests)
            self._inbox.put(action)

    def wake(self) -> None:
        self._inbox.put(lambda: None)

    def stop(self) -> None:
        """From any thread."""
        self.manager.stopping = True
        self.wake()

    def run(self) -> None:
        self.publisher.health = "ok"
        self.governor.start(lambda: self.publisher.snapshot)
        pacer = self.governor.pacer
        try:
            while not self.manager.stopping:
                busy = self._serve()
                if moved := self.manager.advance():
                    pacer.count(time.monotonic(), busy=False)  # loading is not paced
                if pacer.resting:
                    self._wait(min(pacer.rest_left, _SNAPSHOT_SECONDS))
                elif self.idle_tasks.advance() or busy:
                    self._pace()
                elif not moved:
                    self._wait(_SNAPSHOT_SECONDS)
            self.close()
        except BaseException as error:  # nothing may be left waiting for a dead thread
            log.exception("the engine failed")
            self.publisher.health, self.publisher.error = (
                "failed",
                f"{one_line(error)}; restart mag",
            )
            self._abort(f"the engine failed: {self.publisher.error}")
        finally:
            self.governor.stop()

    def close(self) -> None:
        """Cancel every sequence, then save and unload."""
        self._shut("the engine has stopped")
        for seq in self._seqs:
            self.cancel(seq)
        for managed in self.manager.models.values():
            managed.queue.fail(EngineStoppedError(self._closed))
        self._show()
        self.manager.close()
        self.publisher.health, self._stale = "stopped", True
        self._show()

    def enqueue(self, *seqs: Sequence) -> None:
        self._seqs |= dict.fromkeys(seqs)
        for seq in seqs:
            managed = self.manager.of(seq.model)
            prewarms = [
                j for j in self._seqs if j.prewarm and j.model is seq.model and j is not seq
            ]
            for i, other in enumerate(reversed(prewarms)):
                if _overtakes(seq, other) or i + 1 >= _MOST_PREWARMS:
                    self.cancel(other)  # what it has prefilled stays in the cache
            if seq.prewarm and managed.state != "ready":
                seq.finish("cancelled")
                continue
            if not seq.prewarm:
                self.publisher.sessions.add(seq)
                self._take_on(seq.timings, managed)
                self._unexplained.add(seq)
            managed.waiting.append(seq)
            managed.waiting.sort(key=lambda seq: seq.arrival)
            if managed.runner:
                managed.runner.admission.due = True

    def enqueue_pooled(self, request: PoolingRequest) -> None:
        managed = self.manager.of(request.model)
        managed.queue.requests.insert(0, request)
        self._take_on(request.timings, managed)
        managed.used = time.monotonic()  # it may be done before the manager next looks

    def cancel(self, seq: Sequence) -> None:
        managed = self.manager.of(seq.model)
        if seq.phase == "queued":
            managed.waiting.remove(seq)
            seq.finish("cancelled")
            self.manager.look_again()
        elif seq.phase != "done" and (runner := managed.runner):
            self.manager.guarded(managed, lambda: runner.end(seq, "cancelled"))

    def steer(self, command: Pause | Resume | Cancel) -> None:
        if not (row := self.publisher.sessions.by_id.get(command.session)):
            return
        seq = row.seq
        seq.paused = row.paused = isinstance(command, Pause)
        managed = self.manager.of(seq.model)
        if isinstance(command, Cancel):
            self.cancel(seq)
        elif seq.paused and seq.lease and (runner := managed.runner) and seq.phase != "done":
            self.manager.guarded(managed, lambda: runner.suspend(seq))
        self.manager.look_again()

    def _serve(self) -> bool:
        """Take messages, give each loaded model a turn, and report. True if any had work."""
        while not self._inbox.empty():
            self._obey(self._inbox.get())
        self.manager.set_barriers()
        self._time_waits()
        busy, pacer = False, self.governor.pacer
        if pacer.resting:
            pacer.count(time.monotonic(), busy=False)
        for managed in list(self.manager.models.values()):
            if managed.runner and managed.state != "failed" and not pacer.resting:
                busy |= bool(self.manager.guarded(managed, managed.runner.step))
            elif managed.pooler and managed.state == "ready" and not pacer.resting:
                turn = partial(managed.pooler.step, self.manager.decoding_cost())
                busy |= bool(self.manager.guarded(managed, turn))
        if self.manager.loader:
            keep_limits(self.manager, self.manager.loader.budget)
        if busy:
            self._pace()
        elif not pacer.resting:
            pacer.count(time.monotonic(), busy=False)
        self._show()
        return busy

    def _take_on(self, timings: Timings, managed: ManagedModel) -> None:
        """It may have lain in the inbox for as long as a part of the load took."""
        self.publisher.accounting.begin(timings)
        timings.enter(_waits_for(managed), timings.submitted)

    def _time_waits(self) -> None:
        for managed in self.manager.models.values():
            activity = _waits_for(managed)
            for seq in managed.waiting:
                seq.timings.enter("queue" if seq.paused else activity)
            for request in managed.queue.requests:
                if not request.taken:
                    request.timings.enter(activity)

    def _pace(self) -> None:
        """Book the work just done. A rest begins only once the device has nothing queued."""
        pacer = self.governor.pacer
        pacer.count(time.monotonic(), busy=True)
        if pacer.share >= 1:
            return
        models = self.manager.models.values()
        runners = {r: r.runner for r in models if r.runner and r.state != "failed"}
        # A prefill step can be a whole burst by itself, so nothing is queued behind one.
        if pacer.tired or any(j.phase == "prefill" for r in runners.values() for j in r.running):
            for managed, runner in runners.items():
                self.manager.guarded(managed, runner.drain)
            pacer.count(time.monotonic(), busy=True)
            if pacer.tired:
                pacer.rest()

    def _wait(self, seconds: float) -> None:
        self._show()
        with contextlib.suppress(Empty):
            self._obey(self._inbox.get(timeout=seconds))
        self.governor.pacer.count(time.monotonic(), busy=False)

    def _obey(self, action: Callable[[], None]) -> None:
        action()
        self._stale = True

    def _show(self) -> None:
        """The snapshot goes out before the events, so that whoever gets one finds it up to date."""
        now, seqs = time.monotonic(), self._seqs
        self._explain_misses()
        for seq, shown in seqs.items():
            if seq.phase is not shown:
                seqs[seq], self._stale = seq.phase, True
                if seq.phase == "done":
                    self._count_out(seq)
        pooled = self._take_pooled()
        self.publisher.accounting.settle(None if self._closed else self.governor.energy)
        if self._stale or self.manager.changed or now - self._published > _SNAPSHOT_SECONDS:
            self._stale = self.manager.changed = False
            self._published = now
            self.publisher.publish(self.manager)
            self._answer_loads()
        for seq, shown in list(seqs.items()):
            if seq.output.events:
                self._deliver(seq)
            if shown == "done":
                del seqs[seq]
        for request in pooled:
            request.answer()

    def _explain_misses(self) -> None:
        """Before any sequence of the same step is remembered: it came too late to be found."""
        for seq in [seq for seq in self._unexplained if seq.output.cached_tokens is not None]:
            seq.miss = self.publisher.misses.explain(seq)
            self._unexplained.remove(seq)

    def _take_pooled(self) -> list[PoolingRequest]:
        """Those that have ended, counted out."""
        ended = [r for managed in self.manager.models.values() for r in managed.queue.take_done()]
        for request in ended:
            self._stale = True
            self.publisher.accounting.end_pooled(request)
            with self._door:
                self._quota.give_back(request.client.person)
        return ended

    def _count_out(self, seq: Sequence) -> None:
        if not seq.prewarm:
            self._unexplained.discard(seq)
            self.publisher.accounting.end(seq)
            self.publisher.misses.remember(seq)
            with self._door:
                self._quota.give_back(seq.request.person)
        elif seq.node and (row := self.publisher.sessions.nearest(seq)[0]):
            row.node = seq.node

    def _deliver(self, seq: Sequence) -> None:
        events, seq.output.events = seq.output.events, []
        try:
            if seq.output.sink:
                seq.output.sink(events)
        except Exception:
            log.exception("a request's receiver failed, so the request is cancelled")
            seq.output.sink = None
            self._inbox.put(lambda: self.cancel(seq))
        if seq.phase == "done":
            seq.forget_caller()

    def _answer_loads(self) -> None:
        for managed in self.manager.models.values():
            while managed.load_waiters and (managed.load_asked == math.inf or self._closed):
                future = managed.load_waiters.pop()
                if managed.state == "ready":
                    future.set_result(None)
                else:
                    reason = managed.error or self._closed or "the load was given up"
                    future.set_exception(MagError(reason))

    def _shut(self, reason: str) -> None:
        with self._door:
            self._closed = reason
        self.registry.abandon(None)
        while not self._inbox.empty():
            self._obey(self._inbox.get())

    def _abort(self, reason: str) -> None:
        """Trusts as little as it can of the state that a fault left behind."""
        while not (self._closed and self._inbox.empty()):
            with contextlib.suppress(Exception):
                self._shut(reason)
        self.publisher.announce()
        accounting = self.publisher.accounting
        for seq, shown in self._seqs.items():
            if seq.phase != "done":
                seq.finish("error", reason)
            if shown != "done" and not seq.prewarm:
                with contextlib.suppress(Exception):
                    accounting.end(seq)
                    accounting.settle(None)
            self._deliver(seq)
        for managed in self.manager.models.values():
            managed.queue.fail(EngineStoppedError(reason))
            for request in managed.queue.take_done():
                request.answer()
        self._answer_loads()


def _waits_for(managed: ManagedModel) -> Activity:
    return "queue" if managed.state == "ready" else "load"


def _overtakes(seq: Sequence, prewarm: Sequence) -> bool:
    """Whether a prompt is the turn that a prewarm was for: the same, up to its last message."""
    needed = max(prewarm.request.message_starts, default=prewarm.prompt_tokens)
    same_cache = seq.request.cache_salt == prewarm.request.cache_salt
    return same_cache and common_length(seq.prompt_keys, prewarm.prompt_keys) >= needed
