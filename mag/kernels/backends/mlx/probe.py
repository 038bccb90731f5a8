"""Ops by themselves on MLX, whose steps take their inputs as arguments."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import cached_property
from typing import Any

import mlx.core as mx
import numpy as np
import torch

from mag.errors import MagError
from mag.kernels.backends.mlx.program import MlxProgram
from mag.kernels.backends.mlx.step_queue import StepQueue
from mag.kernels.ir import ops
from mag.kernels.ir.control import NOTHING
from mag.kernels.ir.reference import Values
from mag.kernels.runtime.step import Probe, Program, Row

# From ops, and the values to keep of them.
Tracing = Callable[[Sequence[ops.Op], Sequence[ops.Value]], MlxProgram]


class MlxProbe(Probe):
    """A `Probe` that goes through the queue of steps."""

    def __init__(
        self,
        queue: StepQueue,
        trace: Tracing,
        steps: Sequence[ops.Op],
        outputs: Sequence[ops.Value],
    ) -> None:
        self._queue, self._trace, self._steps, self._outputs = queue, trace, steps, outputs

    def compile(self) -> list[Future[Any]]:
        """MLX compiles a function when it first runs."""
        return []

    def run(self, rows: Sequence[Row], given: Values) -> Values:
        program = self._program
        try:
            flight = self._queue.forward(program, rows, _arrays(program, given))
            self._queue.sample(flight, {})
            arrays = [np.array(array.astype(mx.float32)) for array in flight.arrays["kept"]]
        except (RuntimeError, ValueError) as failure:
            op = self._steps[-1]
            config = program.configs.get(op, {})
            raise MagError(f"{op.description} failed with {config}: {failure}") from failure
        return dict(zip(self._outputs, map(torch.from_numpy, arrays), strict=True))

    def timed(self, rows: Sequence[Row], given: Values) -> Program:
        """Each op gets outputs of its own, since MLX would skip work that is overwritten."""
        own: dict[ops.Value, ops.Value] = {}
        steps = []
        for op in self._steps:
            own |= {value: replace(value) for value in op.outputs}
            steps.append(ops.substitute(op, own))
        program = self._trace(steps, [value for op in steps for value in op.outputs])
        arrays = _arrays(program, given)

        def run() -> None:
            flight = self._queue.forward(program, rows, arrays)
            mx.eval(flight.arrays, flight.group.arrays)

        run()  # which traces it
        return run

    @cached_property
    def _program(self) -> MlxProgram:
        return self._trace(self._steps, self._outputs)


def _arrays(program: MlxProgram, given: Values) -> list[mx.array]:
    """MLX computes padding too, so its indexes must be in range."""
    kinds = {"half": program.model.half, "float": mx.float32, "index": mx.int32}
    held = {v: given[v] for v in program.given}
    held |= {v: x.masked_fill(x == NOTHING, 0) for v, x in held.items() if v.kind == "index"}
    return [mx.array(tensor.numpy()).astype(kinds[value.kind]) for value, tensor in held.items()]
