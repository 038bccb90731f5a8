"""Checks and times one task's candidates. Its generators yield wherever a request may cut in."""

from __future__ import annotations

import logging
import statistics
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import wait
from contextlib import closing
from typing import NamedTuple, TypeVar

from mag.errors import MagError, OutOfMemoryError
from mag.kernels.checks.limits import limit
from mag.kernels.ir.ops import Case
from mag.kernels.ir.weights import KvType
from mag.kernels.runtime.backend import Backend
from mag.kernels.runtime.executor import Executor
from mag.kernels.runtime.harness import FEW_NUMBERS, Harness
from mag.kernels.runtime.step import Config, Program
from mag.kernels.tuner.step_harness import StepHarness, chosen_fusions
from mag.kernels.tuner.store import TuningResult
from mag.kernels.tuner.tasks import Task

_MOST_ERROR = 0.03  # relative RMS, for a default and for a whole step
_OVER_DEFAULT = 4  # how many times the default's error another candidate may have
_LEAST_GAIN = 0.02
_ROUNDS = 5
_NARROW_STEPS = 12  # that an op is checked on, if an output has too few numbers to judge in two
T = TypeVar("T")
log = logging.getLogger(__name__)


class Timed(NamedTuple):
    """A correct candidate, and its time alone."""

    config: Config
    micros: float


def compile_ahead(executor: Executor, task: Task) -> Iterator[None]:
    probe, shape = executor.runtime.probe, task.shape
    for config in task.candidates:
        for op in task.twins[:1]:
            executor.runtime.compile_op(task.stages[0], op, shape, config)
        if not task.twins and executor.backend.slow_builds:
            steps = executor.ops.of(shape, chosen_fusions(config))
            probe(steps, shape, [], [executor.graph.logits]).compile()
        yield


def run(
    executor: Executor, task: Task, in_time: Callable[[], bool], timed: list[Timed]
) -> Iterator[TuningResult | None]:
    """Yields the best so far, or None while the default is still being timed. Adds to `timed`."""
    shape, (backend, stage) = task.shape, executor.stages[task.stages[0]]
    twins = task.twins[: max(40 // shape.rows, 2)]  # enough to hide the cost of starting
    counts = [[min(shape.tokens, n)] * shape.sessions for n in (70, 3)]
    if twins and any(value.width * sum(counts[0]) < FEW_NUMBERS for value in twins[0].outputs):
        counts *= _NARROW_STEPS // len(counts)
    context = max(task.depth + shape.tokens, 80)
    harness = (
        Harness(backend, twins, stage.weights, shape, kv=executor.kv, context=context)
        if twins
        else StepHarness(executor, shape, task.depth)
    )
    with closing(harness):
        yield None
        harness.expect(counts)
        best: TuningResult | None = None
        leader: Program | None = None
        allowed = _MOST_ERROR
        for tried, config in enumerate(task.candidates, 1):
            if best and not in_time():
                return
            compiling = harness.compile(config)
            while wait(compiling, timeout=0.02).not_done:
                yield best
            if best and backend.takes_lasting_memory(compiling):
                log.debug("%s: %s spills too much, and was left out", task.name, config)
                best = best.model_copy(update={"tried": tried})
                yield best
                continue
            error = _error(harness, task, config, allowed)
            program = None if error is None else harness.timed(config, task.depth)
            if tried == 1:
                allowed = _allowed_after(error, backend, executor.kv, task)
            yield best
            if program and best and leader:
                ratio, wins = yield from race(backend, program, leader, best)
                timed.append(Timed(config, best.best_us * ratio))
                if wins and ratio < 1 - _LEAST_GAIN:
                    changes = {"config": dict(config), "best_us": timed[-1].micros}
                    best, leader = best.model_copy(update=changes), program
            elif program:
                seconds = min(backend.seconds(program) for _ in range(3))
                micros = seconds / max(len(twins), 1) * 1e6
                best = TuningResult(config=dict(config), default_us=micros, best_us=micros, tried=0)
                leader = program
                timed.append(Timed(config, micros))
            best = best and best.model_copy(update={"tried": tried})
            yield best


def _allowed_after(default_error: float | None, backend: Backend, kv: KvType, task: Task) -> float:
    """The error that the other candidates may have: the limit of `mag doctor`, as a rule.

    That limit was measured on random weights. Where a model's own round worse, as a gate with one
    output can, the default shows it on the same inputs. Over a whole step, rounding alone can
    change a token's experts.
    """
    if not task.twins:
        return _MOST_ERROR
    measured = limit(backend, Case(task.twins[0], kv))
    return min(max(measured, _OVER_DEFAULT * (default_error or 0)), _MOST_ERROR)


def _error(
    harness: Harness | StepHarness, task: Task, config: Config, allowed: float
) -> float | None:
    """The candidate's error, if it compiles and is close enough to the reference."""
    try:
        error = harness.error(config)
    except OutOfMemoryError:
        raise
    except MagError as failure:
        log.debug("%s: %s was left out: %s", task.name, config, failure)
        return None
    if error > allowed:
        log.log(
            logging.WARNING if task.twins else logging.INFO,
            "%s: %s is off by %.2g, and was left out",
            task.name,
            config,
            error,
        )
        return None
    return error


def race(
    backend: Backend, program: Program, leader: Program, between: T
) -> Generator[T, None, tuple[float, bool]]:
    """Time over the leader's, from runs in turn, and whether it won nearly all of them."""
    ratios: list[float] = []
    for _ in range(_ROUNDS):
        ratios.append(backend.seconds(program) / backend.seconds(leader))
        if min(ratios) > 1.3 or sum(ratio >= 1 for ratio in ratios) > 1:
            return statistics.median(ratios), False
        yield between
    return statistics.median(ratios), True
