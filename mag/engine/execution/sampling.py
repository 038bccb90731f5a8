"""What the host adds to sampling: a constraint's masks before it, and log-probabilities after."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch

from mag.engine.request import Constraint
from mag.errors import MagError


class Logprobs(NamedTuple):
    """The log-probabilities at one position."""

    everything: torch.Tensor  # every token's log-probability
    best: torch.Tensor  # the likeliest tokens

    def of(self, token: int) -> tuple[float, tuple[tuple[int, float], ...]]:
        """A token's log-probability, and the alternatives with theirs."""
        ranked = zip(self.best.tolist(), self.everything[self.best].tolist(), strict=True)
        return float(self.everything[token]), tuple(ranked)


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
