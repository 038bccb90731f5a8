"""The engine's thread, which alone touches the device. Others reach it through its inbox."""

from __future__ import annotations

import contextlib
import logging
import math
import threading
import time
from collections.abc import Callable
from queue import Empty, SimpleQueue

from mag.engine.board import Board
from mag.engine.commands import Cancel, Pause, Resume
from mag.engine.errors import EngineStoppedError, QueueFullError, one_line
from mag.engine.governor.governor import Governor
from mag.engine.job import Job
from mag.engine.options import EngineOptions
from mag.engine.residency import Residency, Resident
from mag.engine.roster import Roster
from mag.engine.upkeep import Upkeep
from mag.errors import MagError

log = logging.getLogger(__name__)

_SNAPSHOT_SECONDS = 0.1
_MOST_PREWARMS = 16  # waiting, for one model


class Worker:
    def __init__(self, options: EngineOptions) -> None:
        self._inbox: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self.roster = Roster(options, self.wake)
        self.governor = Governor(options.memory, options.limits)
        self.board = Board(options, self.roster, self.governor)
        self.residency = Residency(options, self.wake, self._serve)
        self.residency.cap_memory(self.governor.limits.memory)
        self.upkeep = Upkeep(self.residency, self.board)
        self._options = options
        self._door = threading.Lock()  # guards the two fields below
        self._closed: str | None = None
        self._accepted = 0  # requests that have not finished
        self._jobs: list[Job] = []
        self._published = 0.0
        self._stale = True

    def post(self, action: Callable[[], None], requests: int = 0) -> None:
        """From any thread. An action that gets in is run, even if the engine stops first."""
        with self._door:
            if self._closed:
                raise EngineStoppedError(self._closed)
            if requests and self._accepted + requests > self._options.queue:
                raise QueueFullError(f"{self._accepted} requests are in the queue: try again soon")
            self._accepted += requests
            self._inbox.put(action)

    def wake(self) -> None:
        self._inbox.put(lambda: None)

    def stop(self) -> None:
        """From any thread."""
        self.residency.stopping = True
        self.wake()

    def run(self) -> None:
        self.board.health = "ok"
        self.governor.start(lambda: self.board.snapshot)
        pacer = self.governor.pacer
        try:
            while not self.residency.stopping:
                busy = self._serve()
                if moved := self.residency.advance():
                    pacer.count(time.monotonic(), busy=False)  # loading is not paced
                if pacer.resting:
                    self._wait(min(pacer.rest_left, _SNAPSHOT_SECONDS))
                elif self.upkeep.advance() or busy:
                    self._pace()
                elif not moved:
                    self._wait(_SNAPSHOT_SECONDS)
            self.close()
        except BaseException as error:  # nothing may be left waiting for a dead thread
            log.exception("the engine failed")
            self.board.health, self.board.error = "failed", f"{one_line(error)}; restart mag"
            self._abort(f"the engine failed: {self.board.error}")
        finally:
            self.governor.stop()

    def close(self) -> None:
        """Cancel every job, then save and unload."""
        self._shut("the engine has stopped")
        for job in self._jobs:
            self.cancel(job)
        self._show()
        self.residency.close()
        self.board.health, self._stale = "stopped", True
        self._show()

    def enqueue(self, *jobs: Job) -> None:
        self._jobs += jobs
        for job in jobs:
            resident = self.residency.of(job.model)
            prewarms = [
                j for j in self._jobs if j.prewarm and j.model is job.model and j is not job
            ]
            for i, other in enumerate(reversed(prewarms)):
                if (job.owner and other.owner == job.owner) or i + 1 >= _MOST_PREWARMS:
                    self.cancel(other)  # what it has read stays in the cache
            if job.prewarm and resident.state != "ready":
                job.finish("cancelled")
                continue
            if not job.prewarm:
                self.board.conversations.add(job)
            resident.waiting.append(job)
            resident.waiting.sort(key=lambda job: job.number)
            if resident.runner:
                resident.runner.admission.due = True

    def cancel(self, job: Job) -> None:
        resident = self.residency.of(job.model)
        if job.phase == "queued":
            resident.waiting.remove(job)
            job.finish("cancelled")
            self.residency.look_again()
        elif job.phase != "done" and (runner := resident.runner):
            self._guarded(resident, lambda: runner.end(job, "cancelled"))

    def steer(self, command: Pause | Resume | Cancel) -> None:
        if not (conversation := self.board.conversations.by_id.get(command.session)):
            return
        job = conversation.job
        job.paused = conversation.paused = isinstance(command, Pause)
        resident = self.residency.of(job.model)
        if isinstance(command, Cancel):
            self.cancel(job)
        elif job.paused and job.lease and (runner := resident.runner) and job.phase != "done":
            self._guarded(resident, lambda: runner.suspend(job))
        self.residency.look_again()

    def _serve(self) -> bool:
        """Take messages, give each loaded model a turn, and report. True if any had work."""
        while not self._inbox.empty():
            self._obey(self._inbox.get())
        self.residency.set_barriers()
        busy, pacer = False, self.governor.pacer
        if pacer.resting:
            pacer.count(time.monotonic(), busy=False)
        for resident in list(self.residency.residents.values()):
            if resident.runner and resident.state != "failed" and not pacer.resting:
                busy |= bool(self._guarded(resident, resident.runner.step))
        if busy:
            self._pace()
        elif not pacer.resting:
            pacer.count(time.monotonic(), busy=False)
        self._show()
        return busy

    def _pace(self) -> None:
        """Book the work just done. A rest begins only once the device has nothing queued."""
        pacer = self.governor.pacer
        pacer.count(time.monotonic(), busy=True)
        if pacer.share >= 1:
            return
        residents = self.residency.residents.values()
        runners = {r: r.runner for r in residents if r.runner and r.state != "failed"}
        # A prefill step can be a whole burst by itself, so nothing is queued behind one.
        if pacer.tired or any(j.phase == "prefill" for r in runners.values() for j in r.running):
            for resident, runner in runners.items():
                self._guarded(resident, runner.drain)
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

    def _guarded(self, resident: Resident, work: Callable[[], bool | None]) -> bool | None:
        """A fault costs the model's requests and its cache. The next request loads it anew."""
        try:
            return work()
        except Exception as error:
            self.board.error = self.residency.fail(resident, error)
        return True

    def _show(self) -> None:
        """The snapshot goes out before the events, so that whoever gets one finds it up to date."""
        now, jobs, ended = time.monotonic(), self._jobs, False
        for job in jobs:
            if job.phase is not job.shown:
                job.shown, self._stale = job.phase, True
                if job.phase == "done":
                    ended = True
                    self._count_out(job)
        if self._stale or self.residency.changed or now - self._published > _SNAPSHOT_SECONDS:
            self._stale = self.residency.changed = False
            self._published = now
            self.board.publish(self.residency)
            self._answer_loads()
        for job in jobs:
            if job.events:
                self._deliver(job)
        if ended:
            self._jobs = [job for job in jobs if job.shown != "done"]

    def _count_out(self, job: Job) -> None:
        if not job.prewarm:
            self.board.count(job)
            log.info(
                "%.80s: %d tokens in (%d cached), %d out in %.1f s, %s",
                job.request.agent or "a request",
                job.prompt_tokens,
                job.cached_tokens or 0,
                job.output_tokens,
                time.monotonic() - job.submitted,
                job.finish_reason,
            )
            with self._door:
                self._accepted -= 1
        elif job.node:
            for conversation in self.board.conversations.named(job)[:1]:
                conversation.node = job.node

    def _deliver(self, job: Job) -> None:
        events, job.events = job.events, []
        try:
            if job.sink:
                job.sink(events)
        except Exception:
            log.exception("a request's receiver failed, so the request is cancelled")
            job.sink = None
            self._inbox.put(lambda: self.cancel(job))
        if job.phase == "done":
            job.forget_caller()

    def _answer_loads(self) -> None:
        for resident in self.residency.residents.values():
            while resident.loaded and (resident.load_asked == math.inf or self._closed):
                future = resident.loaded.pop()
                if resident.state == "ready":
                    future.set_result(None)
                else:
                    reason = resident.error or self._closed or "the load was given up"
                    future.set_exception(MagError(reason))

    def _shut(self, reason: str) -> None:
        with self._door:
            self._closed = reason
        self.roster.abandon(None)
        while not self._inbox.empty():
            self._obey(self._inbox.get())

    def _abort(self, reason: str) -> None:
        """Trusts as little as it can of the state that a fault left behind."""
        while not (self._closed and self._inbox.empty()):
            with contextlib.suppress(Exception):
                self._shut(reason)
        self.board.announce()
        for job in self._jobs:
            if job.phase != "done":
                job.finish("error", reason)
            self._deliver(job)
        self._answer_loads()
