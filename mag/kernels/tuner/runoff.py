"""Decides between close candidates in a whole step, where a GPU's kernels overlap.

A kernel that wins alone can lose there, as by holding registers that the next one needs.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import closing

from mag.kernels.runtime.executor import Executor
from mag.kernels.tuner.step_harness import StepHarness
from mag.kernels.tuner.tasks import Task
from mag.kernels.tuner.trial import Timed, race

_CLOSE = 1.35  # of the best time alone
_LEAST_GAIN = 0.003  # of the step


def run(
    executor: Executor, contenders: Mapping[Task, list[Timed]]
) -> Iterator[tuple[Task, Timed] | None]:
    """The tasks are of one size of step. Yields each new winner, and None between runs."""
    first = next(iter(contenders))
    with closing(StepHarness(executor, first.shape, first.depth)) as harness:
        fusions = dict.fromkeys(executor.ops.fusions_of(first.shape), 1)
        leader = harness.timed(fusions, first.depth)
        for task, timed in contenders.items():
            chosen, best = harness.configs[task.key], min(each.micros for each in timed)
            for rival in [t for t in timed if t.micros < _CLOSE * best and t.config != chosen]:
                yield None
                harness.configs[task.key] = rival.config
                program = harness.timed(fusions, first.depth)
                ratio, wins = yield from race(executor.backend, program, leader, None)
                if wins and ratio < 1 - _LEAST_GAIN:
                    chosen, leader = rival.config, program
                    yield task, rival
            harness.configs[task.key] = chosen
