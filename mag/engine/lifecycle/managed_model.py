"""A served model as the engine's thread keeps it: its state, its queue and what was asked of it."""

from __future__ import annotations

import math
import time
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from mag.engine.pooling.queue import PoolingQueue
from mag.engine.scheduling.sequence import Sequence
from mag.engine.spec import ModelSpec
from mag.engine.status.snapshot import ModelState, Progress
from mag.kernels.tuner.progress import TuningProgress

if TYPE_CHECKING:  # they import torch
    from mag.engine.execution.runner import ModelRunner
    from mag.engine.lifecycle.loaded_model import LoadedModel
    from mag.engine.pooling.runner import PoolingRunner


@dataclass
class TuningState:
    """Whether a model's kernels are to be tuned, and how far that has come."""

    enabled: bool
    asked: bool = False  # by a command, and not merely left on
    seconds: float | None = None  # a fresh budget that the tuner has yet to get
    progress: TuningProgress | None = None  # as of the tuner's last slice

    @property
    def due(self) -> bool:
        done = self.seconds is None and self.progress and self.progress.state == "done"
        return self.enabled and not done


@dataclass(eq=False)
class ManagedModel:
    """A served model and its queue. Numbers are tickets, which say what was asked for first."""

    model: ModelSpec
    tuning: TuningState
    state: ModelState = "unloaded"
    progress: Progress | None = None
    error: str | None = None
    waiting: list[Sequence] = field(default_factory=list)
    loaded: LoadedModel | None = None
    load_asked: float = math.inf
    unload_asked: float = math.inf
    load_waiters: list[Future[None]] = field(default_factory=list)
    used: float = 0.0  # when it last had work
    keep_alive: float | None = None  # seconds, in place of `idle` until it unloads
    footprint: int | None = None  # bytes with one empty sequence, as of its last load
    alone: bool = False  # its last load ran out of memory beside another model
    # An embedding model or a reranker has these in the place of `waiting` and `loaded`.
    queue: PoolingQueue = field(default_factory=PoolingQueue)
    pooler: PoolingRunner | None = None

    @property
    def resident(self) -> bool:
        return bool(self.loaded or self.pooler)

    @property
    def idle_seconds(self) -> float:
        """Without a request, after which it unloads."""
        if self.model.pinned:
            return math.inf
        return self.keep_alive or self.model.options.idle or math.inf

    @property
    def may_yield(self) -> bool:
        """Whether it holds memory that another model can wait for."""
        return not self.model.pinned or bool(self.loaded and self.loaded.busy)

    @property
    def runner(self) -> ModelRunner | None:
        return self.loaded.runner if self.loaded else None

    @property
    def ticket(self) -> float:
        """That of the earliest thing that waits for it."""
        seqs = (seq.arrival for seq in self.waiting if not (seq.paused or seq.prewarm))
        return min(self.load_asked, next(seqs, math.inf), self.queue.ticket)

    @property
    def lacks_room(self) -> bool:
        """Whether it waits to load, or one of its requests waits for other models to go."""
        if self.runner:
            cramped = self.runner.admission.cramped
            return cramped is not None and cramped.phase == "queued" and not cramped.paused
        if self.pooler:
            return self.pooler.cramped
        return self.ticket < math.inf and self.state not in ("loading", "compiling")

    def done_with(self, ticket: float) -> bool:
        """Whether it is loaded, and has served everything that came before a ticket."""
        running = self.runner.running if self.runner else self.pooler and self.pooler.busy
        return self.resident and not running and self.ticket > ticket

    def ask_load(self, ticket: int, loaded: Future[None]) -> None:
        self.load_waiters.append(loaded)
        self.unload_asked, self.used = math.inf, time.monotonic()
        if self.state != "ready":
            self.load_asked = min(self.load_asked, ticket)

    def ask_unload(self, ticket: int) -> None:
        self.load_asked, self.unload_asked = math.inf, min(self.unload_asked, ticket)
