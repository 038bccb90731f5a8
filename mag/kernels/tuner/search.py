"""Spends the budget on the tasks by their worth, a short slice at a time."""

from __future__ import annotations

import logging
import time
from collections.abc import Generator, Iterator, Mapping
from contextlib import contextmanager
from functools import partial

from torch import OutOfMemoryError as TorchOutOfMemoryError

from mag.errors import OutOfMemoryError
from mag.kernels.ir.graph import Shape
from mag.kernels.runtime.backend import Backend
from mag.kernels.runtime.executor import Executor
from mag.kernels.runtime.step import Config
from mag.kernels.tuner import runoff, trial
from mag.kernels.tuner.migration import alias_of, with_aliases
from mag.kernels.tuner.progress import TaskProgress, TuningProgress
from mag.kernels.tuner.step_harness import chosen_fusions
from mag.kernels.tuner.store import TuningResult, TuningStore
from mag.kernels.tuner.tasks import Task, alike_stages, digest_of, tasks_of

_COMPILED_AHEAD = 24  # tasks, which are enough to keep 16 compilers busy
_WIND_UP = 0.04  # of the budget, kept for the slice under way and for saving
log = logging.getLogger(__name__)


class Tuner:
    """The search for a model's fastest kernels and fusions."""

    def __init__(self, executor: Executor, seconds: float = 60.0, *, afresh: bool = False) -> None:
        """Applies saved results unless `afresh`. Only time in `step` counts as spent."""
        self._executor = executor
        self._tasks = tasks_of(executor)
        self._budget, self._used, self._slice_start = seconds, 0.0, 0.0
        self._holding = False
        self._results: dict[Task, TuningResult] = {}
        self._contenders: dict[Shape, dict[Task, list[trial.Timed]]] = {}  # for the run-offs
        self._bandwidths: dict[Backend, float] = {}
        self._stores = {  # one for each kind of device that the model is on
            TuningStore(fingerprint): [task for task in self._tasks if task.stages[0] in stages]
            for fingerprint, stages in alike_stages(executor).items()
        }
        finished = [self._recall(store, afresh=afresh) for store in self._stores]
        self._settled = set(self._results)
        self._work = None if all(finished) else self._search()

    @property
    def progress(self) -> TuningProgress:
        # A kernel that reads faster than the probe did shows that the limit is at least that high.
        limits: dict[Task, float] = {}
        for tasks in self._stores.values():
            shares = (self._results[t].limit_share or 0 for t in tasks if t in self._results)
            limits |= dict.fromkeys(tasks, max([1.0, *shares]))

        def of(task: Task) -> TaskProgress:
            r = self._results.get(task)
            shape = f"{task.shape.sessions}x{task.shape.tokens}"
            default, best, limit = (
                (r.default_us, r.best_us, r.limit_share and r.limit_share / limits[task])
                if r
                else (None, None, None)
            )
            counts = r.tried if r else 0, len(task.candidates)
            device = self._backend(task).label if self._executor.split.guests else ""
            return TaskProgress(task.name, shape, task.share, *counts, default, best, limit, device)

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
            for store in self._stores:
                _save(store, {}, self._digest(store))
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
            for backend, _ in self._executor.stages:
                backend.idle()

    def _recall(self, store: TuningStore, *, afresh: bool) -> bool:
        """Apply what is saved for one kind of device, and say whether its budget was spent."""
        if afresh:
            return False
        saved = store.load()
        here, elsewhere = with_aliases(saved.tasks), with_aliases(store.starting_points())
        for task in self._stores[store]:
            if result := usable(here, task):
                self._results[task] = result
            if result := result or usable(elsewhere, task):
                self._apply(task, result.config)
        return self._digest(store) in saved.finished

    def _digest(self, store: TuningStore) -> str:
        return digest_of(task.key for task in self._stores[store])

    def _backend(self, task: Task) -> Backend:
        return self._executor.stages[task.stages[0]][0]

    def _bandwidth(self, task: Task) -> float:
        if (backend := self._backend(task)) not in self._bandwidths:
            self._bandwidths[backend] = backend.bandwidth()
        return self._bandwidths[backend]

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
                        share = task.cost.bytes / self._bandwidth(task) / (best.best_us / 1e6)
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
        store = next(store for store, tasks in self._stores.items() if task in tasks)
        _save(store, {task.key: self._results[task]})
        self._apply(task, self._results[task].config)

    def _apply(self, task: Task, config: Config) -> None:
        executor, changed = self._executor, False
        for configs in (executor.stages[number][1].configs for number in task.stages):
            changed |= config != configs.get(task.key, task.candidates[0])
            configs[task.key] = config
        if not task.twins:
            executor.ops.fusions[task.shape] = chosen_fusions(config)
        if changed and executor.built(task.shape):
            executor.forget(task.shape)
            executor.build(task.shape)


def _save(store: TuningStore, results: dict[str, TuningResult], *finished: str) -> None:
    try:
        store.add(results, finished)
    except OSError as error:  # it costs only the next start's idle time
        log.warning("tuning results were not saved to %s: %s", store.path, error)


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
