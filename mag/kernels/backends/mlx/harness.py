"""`Harness` on MLX, whose steps take their inputs as arguments."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import mlx.core as mx
import numpy as np
import torch

from mag.errors import MagError
from mag.kernels.backends.mlx.executor import MlxExecutor
from mag.kernels.checks.harness import Harness
from mag.kernels.ir import ops, reference
from mag.kernels.ir.graph import Shape
from mag.kernels.ir.weights import KvType
from mag.kernels.runtime.backend import Backend, Config, Program
from mag.kernels.runtime.executor import Row, Weights

_PAST = 570  # tokens: over several pages, and over the longest span of a Metal kernel


class MlxHarness(Harness):
    """A `Harness` whose ops take their inputs as MLX arrays."""

    _executor: MlxExecutor

    def __init__(
        self,
        backend: Backend[Any],
        twins: Sequence[ops.Op],
        weights: Weights,
        shape: Shape,
        *,
        kv: KvType,
        context: int,
    ) -> None:
        """Attention that has Metal kernels is checked behind a past, so that they read pages."""
        op, choices = twins[0], backend.candidates(twins[0], shape, kv)
        self._past = _PAST * (isinstance(op, ops.Attention) and len(choices) > 1)
        super().__init__(backend, twins, weights, shape, kv=kv, context=context + self._past)

    def launches(
        self, config: Config | None, *, timed: bool = False, shape: Shape | None = None
    ) -> list[Any]:
        return []

    def expect(self, counts: Sequence[Sequence[int]]) -> None:
        past = [self._past, *[1] * (len(counts[0]) - 1)]
        super().expect([past, *counts] if self._past else counts)

    def error(self, config: Config) -> float:
        executor, queue = self._executor, self._executor.queue
        for pool, count in ((executor.pages, self._pages_each), (executor.states, 1)):
            with pool.writing(0, count * self.shape.sessions) as data:
                data.fill_(0xFF)  # NaNs: nothing may leak in
        self._open([0] * self.shape.sessions, scattered=True)
        if self._past:
            self._write_past(*self._script[0])
        outputs, worst = self.op.outputs, 0.0
        program = executor.program(
            self._checked, self.shape, outputs, {self.op: config}, self._given
        )
        for rows, results in self._script[bool(self._past) :]:
            given = [self._array(value, results, self.shape) for value in self._given]
            try:
                flight = queue.forward(program, rows, given)
                queue.sample(flight, {})
                arrays = [np.array(array.astype(mx.float32)) for array in flight.arrays["kept"]]
            except (RuntimeError, ValueError) as failure:
                raise MagError(
                    f"{self.op.description} failed with {config}: {failure}"
                ) from failure
            held = dict(zip(outputs, map(torch.from_numpy, arrays), strict=True))
            worst = max(worst, self._distance(held, results))
        queue.settle()
        return worst

    def fill(self, depth: int) -> None:
        self._open([depth] * self.shape.sessions, scattered=False)
        self._executor.pages.fill_with_noise(self._pages_each * self.shape.sessions)
        self._executor.states.fill_with_noise(self.shape.sessions)

    def timed(self, config: Config) -> Program:
        """Each twin gets outputs of its own, since MLX would skip work that is overwritten."""
        executor, shape = self._executor, self.shape
        twins = [ops.substitute(op, {v: replace(v) for v in op.outputs}) for op in self._twins]
        kept = [value for op in twins for value in op.outputs]
        program = executor.program(twins, shape, kept, dict.fromkeys(twins, config), self._given)
        rows = [
            Row(self._slot(i), self._tokens(shape.tokens), False) for i in range(shape.sessions)
        ]
        inputs = [self._inputs(shape.tokens, timed=True)] * shape.sessions
        given = [self._array(value, inputs, shape) for value in self._given]

        def run() -> None:
            flight = executor.queue.forward(program, rows, given)
            mx.eval(flight.arrays, flight.group.arrays)

        run()  # which traces it
        return run

    def _write_past(self, rows: Sequence[Row], results: Sequence[reference.Values]) -> None:
        op, queue = self._checked[0], self._executor.queue
        append = op.append if isinstance(op, ops.Attention) else op
        assert append
        for row, result in zip(rows, results, strict=True):
            shape = Shape(1, len(row.tokens))
            program = self._executor.program([append], shape, [], {}, append.inputs)
            given = [self._array(value, [result], shape) for value in append.inputs]
            queue.sample(queue.forward(program, [row], given), {})

    def _array(
        self, value: ops.Value, results: Sequence[reference.Values], shape: Shape
    ) -> mx.array:
        size = shape.sessions, shape.rows_of(value) // shape.sessions, value.width
        whole = torch.full(size, 0.0 if value.kind == "index" else torch.nan)
        for i, result in enumerate(results):
            if result:
                held = self._as_held(value, result)
                whole[i, : len(held)] = held
        kinds = {"half": self._executor.backend.dtype, "float": mx.float32, "index": mx.int32}
        return mx.array(whole.numpy()).astype(kinds[value.kind])
