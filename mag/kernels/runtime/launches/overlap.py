"""Pipeline parallelism: stages work at once, each on another step.

A step goes from the first device through the others, and back for the head and the sampler. That
last stretch is a stage of its own, with its own scratch and tables. So every stage holds one step,
and all steps move on together: copies between the stages, and then each one's next program.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby, pairwise
from typing import Any

import torch

from mag.kernels.ir import ops
from mag.kernels.ir.control import SessionField
from mag.kernels.runtime.backend import Where
from mag.kernels.runtime.launches.inputs import StepInputs
from mag.kernels.runtime.launches.pipeline import joined, stages_of
from mag.kernels.runtime.launches.stage import ReceiveValue, SendValue, Stage
from mag.kernels.runtime.step import DeviceStep, Fence, Masks, Program, Row, SampledTokens, StepPlan


def stretches(steps: Sequence[ops.Op], where: Where, stages: int) -> list[list[ops.Op]] | None:
    """The ops of each stage and then of the last stretch, if a step passes each of them once."""
    placed = groupby(zip(stages_of(steps, where), steps, strict=True), lambda pair: pair[0])
    runs = [(number, [op for _, op in run]) for number, run in placed]
    if stages < 2 or [number for number, _ in runs] != [*range(stages), 0]:
        return None
    first, last = runs[0][1], runs[-1][1]
    caches = [{cache for op in run for cache in op.find(ops.KVCache)} for run in (first, last)]
    if caches[0] & caches[1] or any(isinstance(op, ops.PrepareBatch) for op in last):
        return None  # the first stretch is some steps ahead of the last
    return [run for _, run in runs]


@dataclass(eq=False)
class _Flight(Fence):
    """A step on its way through the stages."""

    queue: StageQueue
    step: OverlappedStep
    rows: Sequence[Row]
    close: Callable[[], Fence] | None = None  # samples, once `sample` has been called
    done: Fence | None = None
    slots: set[int] = field(init=False)

    def __post_init__(self) -> None:
        self.slots = {row.slot for row in self.rows if row.tokens}

    def passed(self) -> bool:
        return self.done is not None and self.done.passed()

    def wait(self) -> None:
        self.queue.advance_while(lambda flight: flight is self)
        assert self.done
        self.done.wait()


class StageQueue:
    """The steps that have not reached the last stretch. They move only when the caller needs it.

    A GPU takes its work and returns. A CPU stage but the first gets a thread for the same effect.
    """

    def __init__(self, stages: Sequence[Stage], inputs: StepInputs, last: Stage) -> None:
        """`inputs` are the first stage's."""
        self.stages, self.inputs = [*stages, last], inputs
        self.last_inputs = inputs.for_tables(last.tables)
        self._held: list[_Flight | None] = [None] * len(stages)
        self._threads = {
            number: ThreadPoolExecutor(1, "mag-stage")
            for number, stage in enumerate(stages)
            if number and stage.backend.kind == "cpu"
        }
        self._working: list[Future[None]] = []

    def submit(self, flight: _Flight) -> None:
        """A session's next chunk may follow the one before at once. A token must be waited for."""

        def in_the_way(other: _Flight) -> bool:
            sampling = {row.slot for row in other.rows if row.sample}
            return other is self._held[0] or not flight.slots.isdisjoint(sampling)

        self.advance_while(in_the_way)
        ahead = Counter[int]()  # tokens that the sessions' lengths do not count yet
        for row in (row for other in self._held if other for row in other.rows):
            ahead[row.slot] += len(row.tokens) * (row.slot in flight.slots)
        lengths = self.inputs.tables.sessions[:, SessionField.LENGTH]
        self.inputs.set_rows(flight.rows, flight.step.plan.shape)
        for slot, count in (+ahead).items():
            lengths[slot].add_(count)
        flight.step.programs[0]()
        for slot, count in (+ahead).items():
            lengths[slot].sub_(count)
        self._held[0] = flight

    def advance_while(self, matters: Callable[[_Flight], bool]) -> None:
        while any(flight and matters(flight) for flight in self._held):
            self._advance()

    def settle(self, slot: int | None = None) -> None:
        self.advance_while(lambda flight: slot is None or slot in flight.slots)

    def holds(self, flight: _Flight) -> bool:
        return flight in self._held

    def close(self) -> None:
        for thread in self._threads.values():
            thread.shutdown()
        self._held = [None] * len(self._held)
        self.stages[-1].scratch.close()

    def _advance(self) -> None:
        working, self._working = self._working, []
        for future in working:
            future.result()
        for number, flight in reversed(list(enumerate(self._held))):
            for copy in flight.step.crossings[number] if flight else ():
                copy()
        *moved, arrived = self._held
        self._held = [None, *moved]
        for number, flight in enumerate(self._held):
            if flight and number in self._threads:
                self._working.append(self._threads[number].submit(flight.step.programs[number]))
            elif flight:
                flight.step.programs[number]()
        if arrived:
            self.last_inputs.set_rows(arrived.rows, arrived.step.plan.shape)
            arrived.step.programs[-2]()
            arrived.done = arrived.close() if arrived.close else None


class OverlappedStep(DeviceStep):
    """A `DeviceStep` whose later stages run while the next step's earlier ones do."""

    def __init__(self, plan: StepPlan, runs: Sequence[Sequence[ops.Op]], queue: StageQueue) -> None:
        """`runs` are its `stretches`. The last ends with the `Sample`."""
        self.plan, self._queue = plan, queue
        self._carried = _carried(runs)
        self._lowered = [
            stage.lower(
                [*map(ReceiveValue, before), *run, *map(SendValue, after)],
                plan.shape,
                () if after else plan.results,
                outline=plan.outline,
            )
            for stage, run, (before, after) in zip(
                queue.stages, runs, pairwise([[], *self._carried, []]), strict=True
            )
        ]
        self.programs: list[Program] = []  # of each stretch, and then the sampler's
        self.crossings: list[list[Callable[[], object]]] = []  # from each stage to the next
        self._results: Sequence[torch.Tensor] = ()

    def compile(self) -> list[Future[Any]]:
        return [
            future
            for stage, (launches, _) in zip(self._queue.stages, self._lowered, strict=False)
            for future in stage.backend.compile(
                item for own in launches for item in own if not callable(item)
            )
        ]

    def build(self) -> None:
        if not self._lowered:
            return
        stages, shape = self._queue.stages, self.plan.shape

        def view(number: int, value: ops.Value) -> torch.Tensor:
            return stages[number].view(self._lowered[number][1].addresses[value], value, shape)

        def program(number: int, launches: Sequence[Sequence[Any]]) -> Program:
            return joined(stages, ((number, item) for own in launches for item in own))

        for stage, (_, scratch) in zip(stages, self._lowered, strict=True):
            stage.scratch.reserve(scratch.size)
        self.compile()
        *earlier, last = (launches for launches, _ in self._lowered)
        self.programs = [program(number, launches) for number, launches in enumerate(earlier)]
        self.programs += [program(len(earlier), part) for part in (last[:-1], last[-1:])]
        for number, values in enumerate(self._carried):
            pairs = [(stages[number].tables.batch, stages[number + 1].tables.batch)]
            pairs += [(view(number, value), view(number + 1, value)) for value in values]
            self.crossings.append([partial(target.copy_, source) for source, target in pairs])
        self._results = [self.plan.shaped(v, view(len(earlier), v)) for v in self.plan.results]
        self._lowered = []  # it holds every launch

    def forward(self, rows: Sequence[Row]) -> None:
        self._flight = _Flight(self._queue, self, rows)
        self._queue.submit(self._flight)

    def sample(self, masks: Masks | None) -> SampledTokens:
        flight, last, shape = self._flight, self._queue.stages[-1], self.plan.shape
        sampled = last.tables.sampled[: shape.first_sample(len(flight.rows))]
        on_host = torch.empty(len(sampled), dtype=sampled.dtype, pin_memory=sampled.is_cuda)

        def close() -> Fence:
            if masks:
                self._queue.last_inputs.set_masks(masks, shape)
            self.programs[-1]()
            on_host.copy_(sampled, non_blocking=True)
            return last.backend.fence()

        if self._queue.holds(flight):
            flight.close = close
        else:
            flight.done = close()
        return SampledTokens(flight, on_host)

    def results(self) -> Sequence[torch.Tensor]:
        self._queue.settle()
        return self.plan.real(self._results, len(self._flight.rows))


def _carried(runs: Sequence[Sequence[ops.Op]]) -> list[list[ops.Value]]:
    """What each stretch hands to the next: all that has been written and is still to be read."""
    carried = []
    for cut in range(1, len(runs)):
        later = {value for run in runs[cut:] for op in run for value in op.inputs}
        written = (value for run in runs[:cut] for op in run for value in op.outputs)
        carried.append([value for value in dict.fromkeys(written) if value in later])
    return carried
