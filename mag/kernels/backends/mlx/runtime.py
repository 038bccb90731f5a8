"""A graph on MLX, where a step is a compiled function and not launches at fixed addresses."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np
import torch

from mag.errors import MagError
from mag.kernels.backends.mlx.metal import MetalKernels
from mag.kernels.backends.mlx.mixed import MixedStep
from mag.kernels.backends.mlx.probe import MlxProbe
from mag.kernels.backends.mlx.program import MlxProgram
from mag.kernels.backends.mlx.sliced import SlicedStep
from mag.kernels.backends.mlx.stateless import wide_matrices
from mag.kernels.backends.mlx.step import MlxModel
from mag.kernels.backends.mlx.step_queue import StepQueue
from mag.kernels.backends.mlx.vetting import Vetting
from mag.kernels.ir import ops
from mag.kernels.ir.graph import Shape
from mag.kernels.ir.mixed import MixedShape
from mag.kernels.ir.weights import Weight
from mag.kernels.runtime.backend import Backend, GraphRuntime, GraphSetup, Saving, Weights
from mag.kernels.runtime.loading import load_weights
from mag.kernels.runtime.step import (
    Config,
    DeviceStep,
    Masks,
    Row,
    SampledTokens,
    StepPlan,
    task_key,
)


class MlxRuntime(GraphRuntime):
    """A whole graph in unified memory. Its `tables` lag behind the steps that are queued."""

    def __init__(
        self,
        backend: Backend,
        setup: GraphSetup,
        weights: Weights,
        *,
        half: mx.Dtype,
        metal: MetalKernels | None,
        compiled: bool,
        vetting: Vetting,
    ) -> None:
        if not setup.split.whole:
            raise MagError(
                "--device mlx holds a whole model in unified memory, and cannot split it"
            )
        self.queue = queue = StepQueue(setup, compiled=compiled)
        self.tables, self.pages, self.states = queue.tables, queue.pages, queue.states
        self.weights, self.configs = weights, {}
        self._compiled = compiled
        self._backend, self._graph, self._kv, self._vetting = (
            backend,
            setup.graph,
            setup.kv,
            vetting,
        )
        self._arrays: dict[Weight, Any] = {}
        self._model = MlxModel(setup.kv, half, self._arrays, metal)

    @property
    def weight_bytes(self) -> int:
        return sum(held.nbytes for held in self.weights.values())

    @property
    def scratch_bytes(self) -> int:
        """MLX allocates a step's values as it runs."""
        return self.tables.nbytes

    def load(self, progress: Callable[[int], None], saving: Saving | None) -> None:
        self.weights = weights = dict[Weight, Any](
            load_weights(self._backend, self._graph, progress, saving=saving)
        )
        for weight in {weight for op in self._graph.ops for weight in wide_matrices(op)}:
            weights[weight] = weights[weight].widened().evaluated()
        self._arrays.clear()

    def step(self, plan: StepPlan) -> DeviceStep:
        if isinstance(plan.shape, MixedShape):
            each = partial(self._program, given=[], config=None, steps=plan.ops, kept=plan.results)
            return MixedStep(plan.shape, self.queue, self._backend.token_buckets, each)
        given = (
            plan.given if plan.ops else plan.results
        )  # with no ops, the caller writes the logits
        trace = partial(self._program, plan.shape, given, None, plan.ops, plan.results)
        if self._graph.packed:
            return SlicedStep(plan, trace, compiled=self._compiled)
        return QueuedStep(plan, self.queue, trace)

    def probe(
        self,
        steps: Sequence[ops.Op],
        shape: Shape,
        given: Sequence[ops.Value],
        outputs: Sequence[ops.Value],
        config: Config | None = None,
    ) -> MlxProbe:
        return MlxProbe(self.queue, partial(self._program, shape, given, config), steps, outputs)

    def tuned_as(self, shape: Shape) -> Shape:
        return Shape(shape.sessions, 1) if shape.verify else shape

    def close(self) -> None:
        self.queue.close()

    def _program(
        self,
        shape: Shape,
        given: Sequence[ops.Value],
        config: Config | None,
        steps: Sequence[ops.Op],
        kept: Sequence[ops.Value],
    ) -> MlxProgram:
        for weight in {w for op in steps for w in op.find(Weight)} - self._arrays.keys():
            held = self.weights[weight]
            self._arrays[weight] = mx.array(held.numpy()) if torch.is_tensor(held) else held
        configs: Mapping[ops.Op, Config] = {
            op: chosen
            for op in steps
            if (chosen := self._tuned(op, shape) if config is None or not op.outputs else config)
        }
        kv_caches, parts = self.queue.pages.kv_caches, list(self.queue.states.parts)
        return MlxProgram(self._model, shape, steps, kept, kv_caches, parts, configs, given)

    def _tuned(self, op: ops.Op, shape: Shape) -> Config:
        backend, kv = self._backend, self._kv
        config = self.configs.get(task_key(op, self.tuned_as(shape), kv))
        if not config or config not in backend.candidates(op, shape, kv):
            return {}
        return config if self._vetting.passes(backend, op, self.weights, shape, kv, config) else {}


class QueuedStep(DeviceStep):
    """A step that is one function of arrays. MLX traces it when it first runs at a depth."""

    program: MlxProgram  # once built

    def __init__(self, plan: StepPlan, queue: StepQueue, trace: Callable[[], MlxProgram]) -> None:
        self._plan, self._queue, self._trace = plan, queue, trace

    def compile(self) -> list[Future[Any]]:
        return []

    def build(self) -> None:
        self.program = self._trace()

    def forward(self, rows: Sequence[Row]) -> None:
        program, shape = self.program, self.program.shape
        sessions = shape.sessions
        given = [mx.zeros((sessions, shape.rows_of(v) // sessions, v.width)) for v in program.given]
        for array, own in zip(given, rows[0].given, strict=False):
            array[0, : len(own)] = mx.array(own.numpy())
        self._queue.forward(program, rows, given)

    def sample(self, masks: Masks | None) -> SampledTokens:
        return self._queue.sample(self._queue.latest, masks or {})

    def results(self) -> Sequence[torch.Tensor]:
        """Waits for them. The tensors are views of MLX's arrays."""
        plan, flight = self._plan, self._queue.latest
        return [
            plan.wanted(value, torch.from_numpy(np.asarray(array)))[: len(flight.rows)]
            for value, array in zip(plan.results, flight.arrays["kept"], strict=True)
        ]
