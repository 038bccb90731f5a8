"""Spends the budget on the tasks by their worth, a short slice at a time."""

from __future__ import annotations

import logging
import time
from collections.abc import Generator, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property, partial

from torch import OutOfMemoryError as TorchOutOfMemoryError

from mag.errors import OutOfMemoryError
from mag.kernels.ir.graph import Shape
from mag.kernels.runtime.executor import Executor
from mag.kernels.runtime.step import Config
from mag.kernels.tuner import runoff, trial
from mag.kernels.tuner.migration import alias_of, with_aliases
from mag.kernels.tuner.progress import TaskProgress, TuningProgress
from mag.kernels.tuner.step_harness import chosen_fusions
from mag.kernels.tuner.store import TuningResult, TuningResults, TuningStore
from mag.kernels.tuner.tasks import Task, digest_of, tasks_of

_COMPILED_AHEAD = 24  # tasks, which are enough to keep 16 compilers busy
_WIND_UP = 0.04  # of the budget, kept for the slice under way and for saving
log = logging.getLogger(__name__)


class Tuner:
    """The search for a model's fastest kernels and fusions."""

    def __init__(self, executor: Executor, seconds: float = 60.0, *, afresh: bool = False) -> None:
        """Applies saved results unless `afresh`. Only time in `step` counts as spent."""
        self._executor = executor
        self._store = TuningStore(executor.backend.fingerprint)
        self._tasks = tasks_of(executor)
        self._digest = digest_of(task.key for task in self._tasks)
        self._budget, self._used, self._slice_start = seconds, 0.0, 0.0
        self._holding = False
        self._results: dict[Task, TuningResult] = {}
        self._contenders: dict[Shape, dict[Task, list[trial.Timed]]] = {}  # for the run-offs
        saved = TuningResults(fingerprint="") if afresh else self._store.load()
        elsewhere = {} if afresh else self._store.starting_points()
        here, elsewhere = with_aliases(saved.tasks), with_aliases(elsewhere)
        for task in self._tasks:
            if result := usable(here, task):
                self._results[task] = result
            if result := result or usable(elsewhere, task):
                self._apply(task, result.config)
        self._settled = set(self._results)
        self._work = None if self._digest in saved.finished else self._search()

    @property
    def progress(self) -> TuningProgress:
        # A kernel that reads faster than the probe did shows that the limit is at least that high.
        limit = max([1.0, *(r.limit_share or 0 for r in self._results.values())])

        def of(task: Task) -> TaskProgress:
            r = self._results.get(task)
            shape = f"{task.shape.sessions}x{task.shape.tokens}"
            known = (
                (r.default_us, r.best_us, r.limit_share and r.limit_share / limit)
                if r
                else (None, None, None)
            )
            tried = r.tried if r else 0
            return TaskProgress(task.name, shape, task.share, tried, len(task.candidates), *known)

        return TuningProgress(
            "done" if self._work is None else "running" if self._used else "waiting",
            len(self._settled),
            len(self._tasks),
            self._used,
            self._budget,
            tuple(map(of, self._tasks)),
        )

    def step(self) -> bool:
        """Do a little, while no step is queued. False once there is nothing left to do."""
        if self._work is None:
            return False
        self._slice_start, self._holding = time.monotonic(), True
        going = next(self._work, False) is None
        self._used = self._spent()
        if not going or self._used >= self._budget * (1 - _WIND_UP):
            self.close()
            self._save({}, self._digest)
        return self._work is not None

    def pause(self) -> None:
        """Give back what the trial under way holds. The next `step` begins that task again."""
        if self._work is not None and self._holding:
            self.close()
            self._work = self._search()

    def restart(self, seconds: float = 60.0) -> None:
        """Measure everything again. Earlier results stay in use until they are replaced."""
        self.close()
        self._budget, self._used, self._settled = seconds, 0.0, set()
        self._work = self._search()

    def close(self) -> None:
        if self._work is not None:
            self._work.close()
            self._work, self._holding = None, False
            self._executor.backend.idle()

    @cached_property
    def _bandwidth(self) -> float:
        return self._executor.backend.bandwidth()

    def _spent(self) -> float:
        return self._used + time.monotonic() - self._slice_start

    def _search(self) -> Generator[None, None, None]:
        waiting = [task for task in self._tasks if task not in self._settled]
        compiled = 0
        for i, task in enumerate(waiting):
            while compiled < min(i + _COMPILED_AHEAD, len(waiting)):
                yield from trial.compile_ahead(self._executor, waiting[compiled])
                compiled += 1
            # The worthiest may exceed their part, since most tasks leave some of theirs.
            part = min(3 * task.worth / sum(rest.worth for rest in waiting[i:]), 0.5)
            until = self._spent() + part * (self._budget - self._spent())
            timed: list[trial.Timed] = []
            with _unless_out_of_memory(task.name):
                for best in trial.run(self._executor, task, partial(self._before, until), timed):
                    if best:
                        share = task.cost.bytes / self._bandwidth / (best.best_us / 1e6)
                        self._results[task] = best.model_copy(update={"limit_share": share})
                    yield
            self._settled.add(task)
            if task in self._results:
                self._adopt(task)
            if task.overlaps and len(timed) > 1:
                self._contenders.setdefault(task.shape, {})[task] = timed
        for shape, contenders in list(self._contenders.items()):
            with _unless_out_of_memory("a whole step"):
                for winner in runoff.run(self._executor, contenders):
                    if winner:
                        task, (config, micros) = winner
                        changes = {"config": dict(config), "best_us": micros}
                        self._results[task] = self._results[task].model_copy(update=changes)
                        self._adopt(task)
                    yield
            del self._contenders[shape]

    def _before(self, seconds: float) -> bool:
        return self._spent() < seconds

    def _adopt(self, task: Task) -> None:
        self._save({task.key: self._results[task]})
        self._apply(task, self._results[task].config)

    def _save(self, results: dict[str, TuningResult], *finished: str) -> None:
        try:
            self._store.add(results, finished)
        except OSError as error:  # it costs only the next start's idle time
            log.warning("tuning results were not saved to %s: %s", self._store.path, error)

    def _apply(self, task: Task, config: Config) -> None:
        executor = self._executor
        changed = config != executor.runtime.configs.get(task.key, task.candidates[0])
        executor.runtime.configs[task.key] = config
        if not task.twins:
            executor.ops.fusions[task.shape] = chosen_fusions(config)
        if changed and executor.built(task.shape):
            executor.forget(task.shape)
            executor.build(task.shape)


@contextmanager
def _unless_out_of_memory(name: str) -> Iterator[None]:
    try:
        yield
    except (OutOfMemoryError, TorchOutOfMemoryError):
        log.info("%s was not tuned, for lack of memory", name)


def usable(results: Mapping[str, TuningResult], task: Task) -> TuningResult | None:
    """The task's result, if it names a candidate. A fusion that came after it stays on."""
    result = results.get(task.key) or results.get(alias_of(task.key))
    if result and not task.twins:
        result = result.model_copy(update={"config": {**task.candidates[0], **result.config}})
    return result if result and result.config in task.candidates else None
