"""A step as every backend runs it: what goes in, what comes out, and the two ways to run ops."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch

from mag.kernels.ir.control import PREVIOUS
from mag.kernels.ir.graph import Shape
from mag.kernels.ir.mixed import MixedShape, StepShape
from mag.kernels.ir.ops import Op, Value
from mag.kernels.ir.reference import Values
from mag.kernels.ir.weights import KvType

Config = Mapping[str, int]  # one point of a kernel's search space
Program = Callable[[], None]  # queues many ops, with no Python for each
Masks = Mapping[int, npt.NDArray[np.int32]]  # the allowed tokens' bits, by row of the step


def task_key(op: Op, shape: Shape, kv: KvType) -> str:
    """What a tuning result applies to."""
    return f"{shape.sessions}x{shape.tokens}{'?' * shape.verify} {op.tuning_key(kv)}"


class Row(NamedTuple):
    """One session's part in a step."""

    slot: int
    tokens: Sequence[int] = (PREVIOUS,)
    sample: bool = True  # False in the middle of a prompt
    shared: int = 0  # tokens at its start, in whole pages, whose pages the row before has too
    given: Sequence[torch.Tensor] = ()  # float32 [tokens, width], for each of the plan's `given`


class Fence:
    """A mark in a device's queue. As it is, for programs that have finished when they return."""

    def passed(self) -> bool:
        return True

    def wait(self) -> None:
        """Returns once `passed`, without holding the GIL meanwhile."""


@dataclass(frozen=True)
class SampledTokens:
    """The tokens of a queued step."""

    fence: Fence
    _tokens: torch.Tensor

    def result(self) -> list[int]:
        """Waits for the step. A token for each sample, or `NOTHING`; see `control.py`."""
        self.fence.wait()
        return self._tokens.tolist()


@dataclass(frozen=True)
class StepPlan:
    """What one size of step computes."""

    shape: StepShape
    ops: Sequence[Op]  # without the `PrepareBatch` that opens it and the `Sample` that closes it
    results: Sequence[Value]
    rows: slice  # of each session's rows of a result, those that are wanted
    samples: bool  # from the first result. A drafter's step does not, and leaves sessions alone
    outline: bool = False  # it is only to be compiled, so one op of each kind is enough
    given: Sequence[Value] = ()  # that the host writes, in a step of one session
    cuts: Sequence[int] = ()  # of a step over packed inputs: the ops that begin a further slice

    def wanted(self, result: Value, whole: torch.Tensor) -> torch.Tensor:
        """Of a result's [sessions, rows, width]."""
        return whole if result.per_session else whole[:, self.rows]

    def shaped(self, result: Value, flat: torch.Tensor) -> torch.Tensor:
        """`wanted`, of a result's [rows, width]."""
        rows = (-1, 1) if isinstance(self.shape, MixedShape) else (self.shape.sessions, -1)
        return self.wanted(result, flat.view(*rows, result.width))

    def real(self, results: Sequence[torch.Tensor], sessions: int) -> list[torch.Tensor]:
        """Of `shaped` results, the part for a step's first so many sessions."""
        mixed = isinstance(self.shape, MixedShape)
        return [
            each[: self.shape.first_sample(sessions) if mixed else sessions] for each in results
        ]


class DeviceStep(ABC):
    """A `StepPlan` on its devices. `forward` and `sample` return before the devices are done."""

    @abstractmethod
    def compile(self) -> list[Future[Any]]:
        """Start, off this thread, whatever `build` would wait for. Weights may be stand-ins."""

    @abstractmethod
    def build(self) -> None:
        """Make it ready to run, and run nothing."""

    @abstractmethod
    def forward(self, rows: Sequence[Row]) -> None: ...

    def slices(self, rows: Sequence[Row]) -> Iterator[None]:
        """`forward`, a slice for each item that is taken."""
        self.forward(rows)
        yield

    @abstractmethod
    def sample(self, masks: Masks | None) -> SampledTokens:
        """Close the last `forward`, and advance its sessions."""

    @abstractmethod
    def results(self) -> Sequence[torch.Tensor]:
        """The last `forward`'s, each [its sessions, wanted rows, width], until the next step.

        Those of a mixed step are [samples, 1, width].
        """


class Probe(ABC):
    """Ops that run by themselves on the caller's inputs, to be checked or timed.

    Values are [sessions, rows, width], padding included. The caller opens the sessions each time.
    """

    @abstractmethod
    def compile(self) -> list[Future[Any]]:
        """Start, off this thread, whatever running it would wait for. It takes no scratch."""

    @abstractmethod
    def run(self, rows: Sequence[Row], given: Values) -> Values:
        """The outputs, until the next run. KV and state move on, also in a verify step.

        It raises `MagError` if a kernel does not compile or start.
        """

    @abstractmethod
    def timed(self, rows: Sequence[Row], given: Values) -> Program:
        """For `Backend.seconds`. It runs every op, even one whose outputs a later one replaces."""
