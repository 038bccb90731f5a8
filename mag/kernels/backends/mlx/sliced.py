"""A step over packed inputs on MLX: a function of arrays for each slice, and no pools."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from functools import partial
from itertools import pairwise
from typing import Any

import mlx.core as mx
import numpy as np
import torch

from mag.kernels.backends.mlx.program import MlxProgram
from mag.kernels.backends.mlx.step import MlxStep
from mag.kernels.ir import ops
from mag.kernels.runtime.step import DeviceStep, Masks, Row, SampledTokens, StepPlan

Arrays = list[mx.array]


class SlicedStep(DeviceStep):
    """A `DeviceStep` whose plan has cuts. Only the values that are still to be read cross one."""

    def __init__(self, plan: StepPlan, trace: Callable[[], MlxProgram], *, compiled: bool) -> None:
        self._plan, self._trace, self._compiled = plan, trace, compiled
        self._slices: list[Callable[..., Arrays]] = []
        self._arrays: Arrays = []

    def compile(self) -> list[Future[Any]]:
        return []

    def build(self) -> None:
        plan, program = self._plan, self._trace()
        wanted = list(plan.results)
        for first, end in reversed(list(pairwise((0, *plan.cuts, len(plan.ops))))):
            own = plan.ops[first:end]
            written = {value for op in own for value in op.outputs}
            read = dict.fromkeys([*wanted, *(value for op in own for value in op.inputs)])
            given = [value for value in read if value not in written]
            function = partial(_run, program, own, given, wanted)
            self._slices.insert(0, mx.compile(function) if self._compiled else function)
            wanted = given

    def forward(self, rows: Sequence[Row]) -> None:
        for _ in self.slices(rows):
            pass

    def slices(self, rows: Sequence[Row]) -> Iterator[None]:
        tokens = np.zeros((len(rows), self._plan.shape.tokens), np.int32)
        for own, row in zip(tokens, rows, strict=True):
            own[: len(row.tokens)] = row.tokens
        tables = mx.array(tokens), mx.array([[len(row.tokens)] for row in rows])
        arrays: Arrays = []
        for function in self._slices:
            self._arrays = arrays = function(*tables, arrays)
            mx.async_eval(arrays)
            yield

    def sample(self, masks: Masks | None) -> SampledTokens:
        raise TypeError("a step over packed inputs has no logits to sample from")

    def results(self) -> Sequence[torch.Tensor]:
        """Waits for them."""
        return [torch.from_numpy(np.asarray(array)) for array in self._arrays]


def _run(
    program: MlxProgram,
    steps: Sequence[ops.Op],
    given: Sequence[ops.Value],
    wanted: Sequence[ops.Value],
    tokens: mx.array,
    count: mx.array,
    arrays: Arrays,
) -> Arrays:
    values = dict(zip(given, arrays, strict=True))
    s = MlxStep(program.model, program.shape, mx.zeros_like(count), count, {}, values, tokens)
    for op in steps:
        program.run(s, op)
    return [s.values[value] for value in wanted]
