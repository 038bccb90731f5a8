"""What the host adds to sampling: a constraint's masks before it, and log-probabilities after."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch

from mag.engine.execution.batch import Part
from mag.engine.request import Constraint
from mag.errors import MagError
from mag.kernels.ir.mixed import StepShape
from mag.kernels.runtime.executor import Executor
from mag.kernels.runtime.step import Masks


class Logprobs(NamedTuple):
    """The log-probabilities at one position."""

    everything: torch.Tensor  # every token's log-probability
    best: torch.Tensor  # the likeliest tokens

    def of(self, token: int) -> tuple[float, tuple[tuple[int, float], ...]]:
        """A token's log-probability, and the alternatives with theirs."""
        ranked = zip(self.best.tolist(), self.everything[self.best].tolist(), strict=True)
        return float(self.everything[token]), tuple(ranked)


def logprobs_for(
    executor: Executor, parts: Mapping[int, Part], shape: StepShape
) -> dict[int, Logprobs]:
    """By sample, for the sequences of the last forward pass that ask for them."""
    asking = {row: part for row, part in parts.items() if part.seq.request.logprobs is not None}
    logits = executor.logits().flatten(0, 1) if asking else ()
    return {
        sample: logprobs_of(logits[sample], part.seq.request.logprobs or 0)
        for row, part in asking.items()
        for sample in range(shape.first_sample(row), shape.first_sample(row) + len(part.draft) + 1)
    }


def masks_for(executor: Executor, parts: Mapping[int, Part]) -> tuple[Masks, dict[int, Exception]]:
    """By row, as are the errors of the constraints that failed."""
    masks, faults = {}, {}
    for row, (seq, _, draft) in parts.items():
        if (constraint := seq.request.constraint) and seq.phase != "done":
            try:
                masks[row] = masks_of(constraint, draft, executor.tables.masks.shape[1])
            except Exception as error:
                faults[row] = error
    return {row: mask for row, mask in masks.items() if mask is not None}, faults


def logprobs_of(logits: torch.Tensor, count: int) -> Logprobs:
    """Before penalties and temperature. They reach the host with the step's tokens."""
    scores = logits.log_softmax(-1)
    best = scores.topk(min(count, len(scores))).indices
    return Logprobs(scores.to("cpu", non_blocking=True), best.to("cpu", non_blocking=True))


def masks_of(
    constraint: Constraint, draft: Sequence[int], words: int
) -> npt.NDArray[np.int32] | None:
    """For the next sample and one after each drafted token. `None` if all of them are free."""
    given = constraint.masks_along(draft) if draft else [constraint.mask()]
    if all(mask is None for mask in given):
        return None
    masks = np.full((len(draft) + 1, words), -1, np.int32)
    for row, mask in zip(masks, given, strict=False):
        if mask is not None:
            row[:] = 0
            row[: len(mask)] = mask[:words]
    if not masks.any(1).all():
        raise MagError("it allows no token")
    return masks
