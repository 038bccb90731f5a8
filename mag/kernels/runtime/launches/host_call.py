"""An op that runs on the host, in the middle of a step."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch

from mag.kernels.ir import ops
from mag.kernels.ir.control import VERIFY_ROWS, BatchField
from mag.kernels.ir.ops.base import Values
from mag.kernels.ir.reference import ReferenceSession
from mag.kernels.memory.frame import StepFrame
from mag.kernels.runtime.launches.backend import LaunchBackend


class HostCall:
    """`ask` goes where the op is, and `answer` before the first op that needs its result.

    The device runs the ops between the two while the host works.
    """

    def __init__(
        self,
        op: ops.Op,
        frame: StepFrame,
        backend: LaunchBackend[Any],
        view: Callable[[ops.Value], torch.Tensor],
    ) -> None:
        """`view` finds a value in the scratch, once that has memory."""
        self.op, self._backend, self._view, self._kv = op, backend, view, frame.kv
        self._batch = frame.tables.batch[: frame.shape.sessions]

    def ask(self) -> None:
        """Queues the copies of the op's inputs to the host."""
        sources = [self._held[value] for value in self.op.inputs]
        sources += [self._batch] * (len(sources[0]) > 1)  # a lone row does no harm as padding
        self._copies = [each.to("cpu", non_blocking=True, copy=True) for each in sources]
        self._copied = self._backend.fence()

    def answer(self) -> None:
        """Waits for those, and queues the copies of its results to the device, which now idles."""
        self._copied.wait()
        if len(self._copies[0]) == 1:
            for value, numbers in self._results(self._copies).items():
                held = self._held[value]
                held.copy_(numbers.to(held.dtype), non_blocking=True)
            return
        *given, batch = self._copies
        spans = ((each[BatchField.FIRST], each[BatchField.COUNT]) for each in batch.tolist())
        if real := [first + i for first, count in spans for i in range(count)]:
            rows = slice(real[0], real[-1] + 1) if real[-1] - real[0] + 1 == len(real) else real
            for value, numbers in self._results([each[rows] for each in given]).items():
                held = self._held[value]
                held[rows] = numbers.to(held.device, held.dtype)

    def _results(self, given: Sequence[torch.Tensor]) -> Values:
        few = len(given[0]) <= VERIFY_ROWS  # for which a GPU's launches take longer than the work
        session = ReferenceSession(self._kv, None if few else self._backend.device)
        inputs = {v: each.float() for v, each in zip(self.op.inputs, given, strict=True)}
        return self.op.reference(session, inputs)

    @cached_property
    def _held(self) -> dict[ops.Value, torch.Tensor]:
        return {value: self._view(value) for value in self.op.find(ops.Value)}
