"""Between a workload and whoever waits for it: progress and rows one way, cancelling the other."""

import threading
from collections.abc import Coroutine
from dataclasses import dataclass
from typing import Any, TypeVar

from mag.bench.results import Row

POLL_SECONDS = 0.1
STARTING = "starting"  # the stage in which a workload checks what it was asked for
T = TypeVar("T")


class CancelledError(Exception):
    """The error that unwinds a cancelled workload."""


@dataclass(frozen=True)
class BenchProgress:
    """How far a benchmark has come."""

    stage: str = STARTING
    done: int = 0  # rows
    total: int = 1

    @property
    def share(self) -> float:
        return self.done / self.total


class Watch:
    """A workload's progress and rows, and the means to cancel it.

    Its values are replaced and never changed, so any thread may read them.
    """

    def __init__(self, total: int = 1) -> None:
        self.progress = BenchProgress(total=total)
        self.rows: tuple[Row, ...] = ()
        self.notes: tuple[str, ...] = ()
        self.requests = 0  # that the workload has sent
        self.cancelled = threading.Event()

    def check(self) -> None:
        if self.cancelled.is_set():
            raise CancelledError

    def stage(self, stage: str) -> None:
        self.check()
        self.progress = BenchProgress(stage, len(self.rows), self.progress.total)

    def add(self, row: Row) -> None:
        self.rows += (row,)
        self.progress = BenchProgress(self.progress.stage, len(self.rows), self.progress.total)

    def note(self, note: str) -> None:
        if note not in self.notes:
            self.notes += (note,)

    def wait(self, work: Coroutine[Any, Any, T]) -> T:
        """Run `work` to its end, or cancel it wherever it is waiting."""
        import asyncio  # slow to import, and `mag models` may come this way

        async def guarded() -> T:
            task = asyncio.create_task(work)
            while not (await asyncio.wait([task], timeout=POLL_SECONDS))[0]:
                self.check()  # `asyncio.run` cancels the tasks that are left
            return task.result()

        return asyncio.run(guarded())
