"""A mixed step on MLX. Each chunk is a segment, and the decoding sessions are one more.

It is not compiled, since its segments' sizes and depths seldom come twice.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import cache
from itertools import accumulate
from typing import Any

import mlx.core as mx
import numpy as np
import torch

from mag.kernels.backends.mlx.program import Arrays, MlxProgram
from mag.kernels.backends.mlx.registry import LOWERINGS
from mag.kernels.backends.mlx.step_queue import Flight, StepQueue
from mag.kernels.ir import ops
from mag.kernels.ir.control import MIXED_CHUNKS, NOTHING
from mag.kernels.ir.graph import Shape
from mag.kernels.ir.mixed import MixedShape, runs_once
from mag.kernels.runtime.step import DeviceStep, Masks, Row, SampledTokens


class MixedStep(DeviceStep):
    """A `DeviceStep` that is a flight for each segment."""

    def __init__(
        self,
        shape: MixedShape,
        queue: StepQueue,
        token_buckets: Sequence[int],
        trace: Callable[[Shape], MlxProgram],
    ) -> None:
        self._shape, self._queue, self._buckets = shape, queue, token_buckets
        self._trace = cache(trace)
        self._flights: dict[int, Flight] = {}  # by their first row
        self._samples = 0

    def compile(self) -> list[Future[Any]]:
        return []

    def build(self) -> None:
        self._trace(self._shape.decode)

    def forward(self, rows: Sequence[Row]) -> None:
        segments: dict[int, tuple[MlxProgram, Sequence[Row]]] = {}
        for i, row in enumerate(rows[:MIXED_CHUNKS]):
            if row.tokens:
                size = next(n for n in self._buckets if n >= len(row.tokens))
                segments[i] = self._trace(Shape(1, size)), [row]
        if decoding := rows[MIXED_CHUNKS:]:
            segments[MIXED_CHUNKS] = self._trace(self._shape.decode), decoding
        flights = self._queue.forward_together(list(segments.values()), _forward)
        self._flights = dict(zip(segments, flights, strict=True))
        self._samples = self._shape.first_sample(len(rows))

    def sample(self, masks: Masks | None) -> SampledTokens:
        sampled = torch.full((self._samples,), NOTHING, dtype=torch.int32)
        for first, flight in self._flights.items():
            rows = range(first, first + len(flight.rows))
            flight.sampled = sampled[first : first + len(flight.sampled)]
            own = {row - first: mask for row, mask in (masks or {}).items() if row in rows}
            self._queue.sample(flight, own)
        return SampledTokens(flight, sampled)

    def results(self) -> Sequence[torch.Tensor]:
        kept = {first: np.asarray(f.arrays["kept"][0]) for first, f in self._flights.items()}
        whole = np.zeros((self._samples, 1, next(iter(kept.values())).shape[2]), np.float32)
        for first, logits in kept.items():
            own = logits.reshape(-1, 1, logits.shape[2])[: self._samples - first]
            whole[first : first + len(own)] = own
        return [torch.from_numpy(whole)]


def _forward(programs: Sequence[MlxProgram], inputs: Sequence[Arrays]) -> list[Arrays]:
    """MLX is lazy, so a value is joined or split only where an op reads it that way."""
    steps = [program.opened(own) for program, own in zip(programs, inputs, strict=True)]
    whole = replace(steps[0], values={})

    def sizes(value: ops.Value) -> list[int]:
        return [s.shape.rows_of(value) for s in steps]

    for op in programs[0].steps:
        if not runs_once(op):
            for program, s in zip(programs, steps, strict=True):
                program.run(s, op)
            for v in op.outputs:
                whole.values[v] = mx.concatenate(
                    [s.values[v].reshape(1, -1, v.width) for s in steps], 1
                )
            continue
        LOWERINGS[op](whole, op)
        for v in op.outputs:
            parts = (
                mx.split(whole.values[v], list(accumulate(sizes(v)))[:-1], 1)
                if steps[1:]
                else [whole.values[v]]
            )
            for s, part in zip(steps, parts, strict=True):
                s.values[v] = part.reshape(s.shape.sessions, -1, v.width)
    return [program.closed(s) for program, s in zip(programs, steps, strict=True)]
