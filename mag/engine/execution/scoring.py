"""A prompt's own log-probabilities, from prefill steps that keep every token's logits."""

from __future__ import annotations

from typing import NamedTuple

import torch

from mag.engine.cache.budget import MemoryBudget
from mag.engine.execution.builds import BudgetedBuilds
from mag.engine.request import Token
from mag.engine.scheduling.scheduler import MOST_SCORED
from mag.engine.scheduling.sequence import Sequence
from mag.kernels.ir.graph import Shape
from mag.kernels.runtime.executor import Executor

_LOGIT_BYTES = 4
_SHARE = 1 / 8  # of the spare memory, for a step's logits: scratch is never given back
_ROWS = 16  # normalised at a time, since that copies them


class ScoringSteps:
    """Which sizes of step can score a chunk. A decode step always can, one token at a time."""

    def __init__(self, executor: Executor, budget: MemoryBudget) -> None:
        self._executor, self._budget = executor, budget
        self._builds = BudgetedBuilds(executor, budget, "scoring")
        sizes = [size for size in executor.shapes.token_buckets if size <= MOST_SCORED]
        self._shapes = [Shape(1, size, every_token=True) for size in sizes]

    def shape_for(self, count: int, reserved: int) -> Shape:
        """The step for so many tokens, or a shorter one. The prompt's KV is to take `reserved`."""
        executor, spare = self._executor, _SHARE * (self._budget.room - reserved)
        affordable = [shape for shape in self._shapes if self._bytes(shape) <= spare]
        if count > 1 and affordable:
            wanted = _holding(affordable, count)
            self._builds.advance(wanted, self._bytes(wanted))
        return _holding([Shape(1, 1), *filter(executor.built, self._shapes)], count)

    def _bytes(self, shape: Shape) -> int:
        return _LOGIT_BYTES * shape.tokens * self._executor.graph.vocabulary


def _holding(shapes: list[Shape], count: int) -> Shape:
    return next((shape for shape in shapes if shape.tokens >= count), shapes[-1])


class ChunkScores(NamedTuple):
    """Of the token after each of a chunk's. They reach the host with the step's fence."""

    ids: torch.Tensor  # [tokens, 1 + alternatives]: the prompt's own, and then the likeliest
    logprobs: torch.Tensor  # likewise

    @classmethod
    def of(cls, executor: Executor, seq: Sequence, count: int) -> ChunkScores:
        """From the last forward pass, whose chunk begins at `seq.num_scheduled`."""
        logits, start = executor.logits()[0, :count], seq.num_scheduled + 1
        following = torch.tensor(seq.tokens[start : start + count].tolist(), device=logits.device)
        alternatives = min(seq.request.prompt_logprobs or 0, logits.shape[1])
        ids, logprobs = [], []
        for rows, own in zip(logits.split(_ROWS), following.split(_ROWS), strict=True):
            scores = rows.log_softmax(-1)
            ids.append(torch.cat([own[:, None], scores.topk(alternatives).indices], 1))
            logprobs.append(scores.gather(1, ids[-1]))
        return cls(*(torch.cat(parts).to("cpu", non_blocking=True) for parts in (ids, logprobs)))

    def tokens(self) -> list[Token] | None:
        """`None` if the logits were not finite."""
        if self.logprobs.isnan().any():
            return None
        return [
            Token(ids[0], "", scores[0], tuple(zip(ids[1:], scores[1:], strict=True)))
            for ids, scores in zip(self.ids.tolist(), self.logprobs.tolist(), strict=True)
        ]
