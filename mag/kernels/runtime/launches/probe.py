"""Ops by themselves on one stage, with their inputs written straight into its scratch."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch

from mag.kernels.ir import ops
from mag.kernels.ir.graph import Shape
from mag.kernels.ir.reference import Values
from mag.kernels.runtime.launches.inputs import StepInputs
from mag.kernels.runtime.launches.pipeline import joined
from mag.kernels.runtime.launches.stage import Stage
from mag.kernels.runtime.step import Config, Probe, Program, Row


class LaunchProbe(Probe):
    """A `Probe` of launches. An output that a kernel fails to write is NaN."""

    def __init__(
        self,
        stage: Stage,
        inputs: StepInputs,
        steps: Sequence[ops.Op],
        shape: Shape,
        given: Sequence[ops.Value],
        outputs: Sequence[ops.Value],
        config: Config | None,
    ) -> None:
        self._stage, self._inputs, self._shape = stage, inputs, shape
        # As in a model, no op follows the first `PrepareBatch`, which it may overlap.
        self._steps = [ops.PrepareBatch(), ops.PrepareBatch(), *steps]
        self._outputs, self._kept = outputs, [*given, *outputs]
        by_op, self._scratch = stage.lower(self._steps, shape, self._kept, config)
        self._launches = [launch for op in by_op for launch in op]

    def compile(self) -> list[Future[Any]]:
        return self._stage.backend.compile(it for it in self._launches if not callable(it))

    def run(self, rows: Sequence[Row], given: Values) -> Values:
        program, commit = self._program, self._commit
        for value in self._outputs:
            self._held(value).fill_(-1 if value.kind == "index" else torch.nan)
        self._write(rows, given)
        program()
        outputs = {value: self._held(value) for value in self._outputs}
        if commit:
            outputs = {value: held.clone() for value, held in outputs.items()}
            commit()
        return outputs

    def timed(self, rows: Sequence[Row], given: Values) -> Program:
        program = self._program
        self._write(rows, given)
        return program

    @cached_property
    def _program(self) -> Program:
        self._stage.scratch.reserve(self._scratch.size)
        return joined([self._stage], ((0, launch) for launch in self._launches))

    @cached_property
    def _commit(self) -> Program | None:
        """A verify step writes no state, so the ops run once more. Kept values stay in place."""
        if not self._shape.verify:
            return None
        shape = replace(self._shape, verify=False)
        by_op, scratch = self._stage.lower(self._steps, shape, self._kept)
        self._stage.scratch.reserve(scratch.size)
        return joined([self._stage], ((0, launch) for op in by_op for launch in op))

    def _write(self, rows: Sequence[Row], given: Values) -> None:
        for value, tensor in given.items():
            self._held(value).copy_(tensor)
        self._inputs.set_rows(rows, self._shape)

    def _held(self, value: ops.Value) -> torch.Tensor:
        rows = self._stage.view(self._scratch.addresses[value], value, self._shape)
        return rows.view(self._shape.sessions, -1, value.width)
