"""A graph over one or more stages, and its steps as programs that replay."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any

import torch

from mag.kernels.ir import ops
from mag.kernels.ir.graph import Shape
from mag.kernels.ir.mixed import MixedShape, with_commits
from mag.kernels.ir.ops.ngram_embedding import NgramEmbedding
from mag.kernels.ir.weights import Weight
from mag.kernels.memory.multi_device_pool import MultiDevicePool
from mag.kernels.memory.pool import Pool
from mag.kernels.memory.tables import Tables, upload
from mag.kernels.planning.state_layout import SessionLayout
from mag.kernels.runtime.backend import GraphRuntime, GraphSetup, Saving, Weights
from mag.kernels.runtime.launches.backend import LaunchBackend, launching
from mag.kernels.runtime.launches.inputs import StepInputs
from mag.kernels.runtime.launches.overlap import OverlappedStep, StageQueue, stretches
from mag.kernels.runtime.launches.pipeline import Pipeline, stages_of
from mag.kernels.runtime.launches.probe import LaunchProbe
from mag.kernels.runtime.launches.stage import Stage
from mag.kernels.runtime.loading import load_weights
from mag.kernels.runtime.step import (
    Config,
    DeviceStep,
    Masks,
    Program,
    Row,
    SampledTokens,
    StepPlan,
)


class LaunchRuntime(GraphRuntime):
    """The `GraphRuntime` of every `LaunchBackend`: a `Stage` for it, and one for each guest."""

    def __init__(self, backend: LaunchBackend[Any], setup: GraphSetup, weights: Weights) -> None:
        self._graph, self._split = graph, split = setup.graph, setup.split
        self.stages: list[Stage] = []
        numbers = stages_of(graph.ops, split.where)
        guests = [launching(guest.backend) for guest in split.guests]
        for number, each in enumerate([backend, *guests]):
            own = [op for op, at in zip(graph.ops, numbers, strict=True) if at == number]
            vocabulary = 0 if number else graph.vocabulary
            arena = None if each.slabs else each.arena
            stage = Stage(
                each,
                weights,
                Tables(each.zeros, setup.sessions, setup.rows, setup.context, vocabulary, arena),
                SessionLayout(own, partial(each.page_bytes, kv=setup.kv)),
                kv=setup.kv,
                pages=setup.pages,
                states=setup.states,
                expert_cache=split.expert_caches.get(number),
            )
            self.stages.append(stage)
        self.home = home = self.stages[0]
        self.guests = self.stages[1:]
        self.weights, self.tables, self.configs = weights, home.tables, home.configs
        self.tables.mirrors = [stage.tables for stage in self.stages[1:]]
        self.pages, self.states = self._joint(lambda s: s.pages), self._joint(lambda s: s.states)
        self._inputs = StepInputs(self.tables, backend.least_saving)
        self._queue: StageQueue | None = None
        if stretches([*graph.ops, ops.Sample(graph.logits)], split.where, len(self.stages)):
            self._queue = StageQueue(self.stages, self._inputs, home.twin())
            self.overlapping = len(self.stages)

    @property
    def weight_bytes(self) -> int:
        return self.home.weight_bytes

    @property
    def scratch_bytes(self) -> int:
        last = self._queue.stages[-1].scratch.backed_bytes if self._queue else 0
        return self.home.scratch_bytes + last

    def settle(self, slot: int | None = None) -> None:
        if self._queue:
            self._queue.settle(slot)

    def places(self, steps: Sequence[ops.Op]) -> Sequence[int | None]:
        placed = zip(steps, stages_of(steps, self._split.where), strict=True)
        return [None if self.stages[number].offloads(op) else number for op, number in placed]

    def compile_op(self, stage: int, op: ops.Op, shape: Shape, config: Config) -> None:
        there = self.stages[stage]
        LaunchProbe(there, self._inputs, [op], shape, op.inputs, op.outputs, config).compile()

    def load(self, progress: Callable[[int], None], saving: Saving | None) -> None:
        offloaded = {w for cache in self._split.expert_caches.values() for w in cache.weights}
        done = 0

        def wanted(number: int, matrix: Weight) -> bool:
            return self._split.where.get(matrix, 0) == number and matrix not in offloaded

        def report(more: int) -> None:
            progress(done + more)

        for number, stage in enumerate(self.stages):
            own = partial(wanted, number)
            stage.weights = load_weights(stage.backend, self._graph, report, own, saving)
            done += sum(weight.nbytes for weight in stage.weights)
            if stage.expert_cache:
                stage.expert_cache.load(report)
                done += sum(weight.nbytes for weight in stage.expert_cache.weights)
        for op in self._graph.ops:
            if self._split.pins_tables and isinstance(op, NgramEmbedding):
                table = self.home.backend.pinned_table(op, partial(report, 0))
                self.home.pinned_tables[op.table] = table
        self.weights = self.home.weights
        if self._queue:
            self._queue.stages[-1].weights = self.weights

    def step(self, plan: StepPlan) -> DeviceStep:
        forward, commits = plan.ops, [op for op in plan.ops if plan.shape.verify and op.recurrent]
        if commits and isinstance(plan.shape, MixedShape):
            forward, commits = with_commits(plan.ops)
        steps = [ops.PrepareBatch(), *forward]
        if plan.samples:
            steps += [ops.Sample(plan.results[0]), *commits]
        plain = plan.samples and not (plan.shape.verify or plan.given)
        if (
            plain
            and self._queue
            and (runs := stretches(steps, self._split.where, len(self.stages)))
        ):
            return OverlappedStep(plan, runs, self._queue)
        cuts = {plan.ops[place] for place in plan.cuts}
        pipeline = Pipeline(
            self.stages,
            self._split.where,
            steps,
            plan.shape,
            plan.results,
            plan.outline,
            plan.given,
            cuts,
        )
        return LaunchStep(plan, pipeline, self.home.backend, self._inputs, self.settle)

    def probe(
        self,
        steps: Sequence[ops.Op],
        shape: Shape,
        given: Sequence[ops.Value],
        outputs: Sequence[ops.Value],
        config: Config | None = None,
    ) -> LaunchProbe:
        self.settle()
        return LaunchProbe(self.home, self._inputs, steps, shape, given, outputs, config)

    def close(self) -> None:
        if self._queue:
            self._queue.close()
        for stage in self.stages:
            stage.close()

    def _joint(self, pool_of: Callable[[Stage], Pool]) -> Pool:
        others = {stage.backend.label: pool_of(stage) for stage in self.stages[1:]}
        return MultiDevicePool(pool_of(self.home), others) if others else pool_of(self.home)


class LaunchStep(DeviceStep):
    """A `DeviceStep` that is one program for `forward`, and one for `sample`."""

    def __init__(
        self,
        plan: StepPlan,
        pipeline: Pipeline,
        backend: LaunchBackend[Any],
        inputs: StepInputs,
        settle: Callable[[], None],
    ) -> None:
        """`settle` frees every stage of other steps."""
        self._plan, self._backend, self._inputs, self._settle = plan, backend, inputs, settle
        self._pipeline: Pipeline | None = pipeline  # let go once built: it holds every launch
        self._programs: Sequence[Program] = ()
        self._results: Sequence[torch.Tensor] = ()
        self._given: Sequence[torch.Tensor] = ()
        self._sessions = 0

    def compile(self) -> list[Future[Any]]:
        return self._pipeline.compile() if self._pipeline else []

    def build(self) -> None:
        if pipeline := self._pipeline:
            plan, self._programs = self._plan, pipeline.programs()
            self._results = [plan.shaped(value, pipeline.view(value)) for value in plan.results]
            self._given = list(map(pipeline.view, plan.given))
            self._pipeline = None

    def forward(self, rows: Sequence[Row]) -> None:
        self._settle()
        self._sessions = len(rows)
        self._inputs.set_rows(rows, self._plan.shape)
        for i, held in enumerate(self._given):
            upload(held[: len(rows[0].tokens)], rows[0].given[i].numpy())
        for program in self._programs[: 1 + len(self._plan.cuts)]:
            program()

    def slices(self, rows: Sequence[Row]) -> Iterator[None]:
        self._sessions = len(rows)
        self._inputs.set_rows(rows, self._plan.shape)
        for program in self._programs[: 1 + len(self._plan.cuts)]:
            yield program()

    def sample(self, masks: Masks | None) -> SampledTokens:
        if masks:
            self._inputs.set_masks(masks, self._plan.shape)
        self._programs[1]()
        sampled = self._inputs.tables.sampled[: self._plan.shape.first_sample(self._sessions)]
        return self._backend.read_back(sampled)

    def results(self) -> Sequence[torch.Tensor]:
        return self._plan.real(self._results, self._sessions)
