"""`Executor` on MLX, where a step is a compiled function and not launches at fixed addresses."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import closing
from typing import Any

import mlx.core as mx
import numpy as np
import torch

from mag.errors import MagError
from mag.kernels.backends.mlx.backend import MlxBackend
from mag.kernels.backends.mlx.pools import Ints
from mag.kernels.backends.mlx.program import Program
from mag.kernels.backends.mlx.stateless import wide_matrices
from mag.kernels.backends.mlx.step import MlxModel
from mag.kernels.backends.mlx.step_queue import Flight, StepQueue
from mag.kernels.ir import ops
from mag.kernels.ir.graph import Draft, Graph, Shape
from mag.kernels.ir.weights import Weight
from mag.kernels.runtime.backend import Backend, Config
from mag.kernels.runtime.executor import Executor, Row, SampledTokens, Weights, task_key

_TOLERANCE = 0.01  # relative RMS error of a Metal kernel
log = logging.getLogger(__name__)


class MlxExecutor(Executor):
    """Its `tables` are the host's, and lag behind the steps that are queued."""

    backend: MlxBackend

    def __init__(
        self, backend: Backend[Any], graph: Graph, weights: Weights, **options: Any
    ) -> None:
        super().__init__(backend, graph, weights, **options)
        if not self.whole:
            raise MagError(
                "--device mlx holds a whole model in unified memory, and cannot split it"
            )
        sizes, compiled = (self.pages.capacity, self.states.capacity), self.backend.compiled
        self.queue = StepQueue(graph, self.kv, self.tables, *sizes, compiled=compiled)
        self.pages, self.states = self.queue.pages, self.queue.states
        self.backend.queues.add(self.queue)
        self._built: dict[tuple[Shape, Draft | None], Program] = {}
        self._arrays: dict[Weight, Any] = {}
        self._flight: Flight | None = None
        settle, write = self.queue.settle, self.tables.open

        def open_session(*arguments: Any, **settings: Any) -> None:
            settle()  # or the slot's earlier session would land on the new one
            write(*arguments, **settings)

        self.tables.open = open_session  # type: ignore[method-assign]

    def load(self, progress: Callable[[int], None] = lambda done: None) -> None:
        super().load(progress)
        self.home.weights = weights = dict[Weight, Any](self.weights)
        for weight in {weight for op in self.graph.ops for weight in wide_matrices(op)}:
            weights[weight] = weights[weight].widened().evaluated()
        self._arrays.clear()
        self._built.clear()

    def compile(self, shape: Shape, draft: Draft | None = None) -> list[Future[Any]]:
        """MLX traces a step when it first runs at a depth."""
        return []

    def build(self, shape: Shape, draft: Draft | None = None) -> None:
        if not self.built(shape, draft):
            steps = draft.ops if draft else self.ops_for(shape)
            kept = draft.picks if draft else [self.graph.logits]
            given = [] if steps else kept  # with no ops, the caller writes the `logits`
            configs = {op: config for op in steps if (config := self._tuned(op, shape))}
            self._built[shape, draft] = self.program(steps, shape, kept, configs, given)

    def built(self, shape: Shape, draft: Draft | None = None) -> bool:
        return (shape, draft) in self._built

    def forget(self, shape: Shape) -> None:
        """Verify steps go too, since they follow a decode step's tuning."""
        self._built = {k: v for k, v in self._built.items() if k[0] != shape and not k[0].verify}

    def program(
        self,
        steps: Sequence[ops.Op],
        shape: Shape,
        kept: Sequence[ops.Value],
        configs: Mapping[ops.Op, Config],
        given: Sequence[ops.Value] = (),
    ) -> Program:
        for weight in {w for op in steps for w in op.find(Weight)} - self._arrays.keys():
            held = self.weights[weight]
            self._arrays[weight] = mx.array(held.numpy()) if torch.is_tensor(held) else held
        model = MlxModel(self.kv, self.backend.dtype, self._arrays, self.backend.metal)
        kv_caches, parts = self.queue.pages.kv_caches, list(self.queue.states.parts)
        return Program(model, shape, steps, kept, kv_caches, parts, configs, given)

    def run(self, rows: Sequence[Row], shape: Shape) -> None:
        self.build(shape)
        program, sessions = self._built[shape, None], shape.sessions
        given = [mx.zeros((sessions, shape.rows_of(v) // sessions, v.width)) for v in program.given]
        self._flight = self.queue.forward(program, rows, given)

    def sample(self, masks: Mapping[int, Ints] | None = None) -> SampledTokens:
        assert self._flight
        return self.queue.sample(self._flight, masks or {})

    def draft(self, slots: Sequence[int], draft: Draft) -> list[list[int]]:
        shape = self.drafting(len(slots), draft)
        self.build(shape, draft)
        rows = [Row(slot, draft.tokens, False) for slot in slots]
        picks = self.queue.forward(self._built[shape, draft], rows).arrays["kept"]
        columns = [
            np.asarray(array)[:, 0 if pick.per_session else draft.first_row : len(draft.tokens), 0]
            for pick, array in zip(draft.picks, picks, strict=True)
        ]
        guesses: list[list[int]] = np.concatenate(columns, 1)[: len(slots)].tolist()
        return guesses

    def logits(self) -> torch.Tensor:
        """Waits for them. The tensor is a view of MLX's array."""
        assert self._flight
        return torch.from_numpy(np.asarray(self._flight.arrays["kept"][0]))[
            : len(self._flight.rows)
        ]

    def close(self) -> None:
        self.queue.close()
        self._built.clear()
        self._flight = None
        super().close()

    def ops_for(self, shape: Shape, fusions: frozenset[str] | None = None) -> tuple[ops.Op, ...]:
        """Unfused, since `mx.compile` fuses what MLX can."""
        return super().ops_for(shape, frozenset())

    def _tuned(self, op: ops.Op, shape: Shape) -> Config:
        """A saved result may come from another machine, so its kernel is checked here first."""
        like = Shape(shape.sessions, 1) if shape.verify else shape
        config = self.configs.get(task_key(op, like, self.kv))
        if not config or config not in self.backend.candidates(op, shape, self.kv):
            return {}
        key = f"{task_key(op, shape, self.kv)} {config}"
        if key not in self.backend.verdicts:
            self.backend.verdicts[key] = self._matches(op, shape, config)
        return config if self.backend.verdicts[key] else {}

    def _matches(self, op: ops.Op, shape: Shape, config: Config) -> bool:
        from mag.kernels.backends.mlx.harness import MlxHarness  # which runs on this class

        harness = MlxHarness(
            self.backend, [op], self.weights, shape, kv=self.kv, context=2 * shape.tokens
        )
        with closing(harness):
            harness.expect([[min(shape.tokens, n)] * shape.sessions for n in (40, 3)])
            try:
                error = harness.error(config)
            except MagError as failure:
                log.warning("%s, so MLX's own ops run in its place", failure)
                return False
        if error > _TOLERANCE:
            log.warning(
                "the Metal kernel for %s is off by %.3f, and is not used", op.description, error
            )
        return error <= _TOLERANCE
