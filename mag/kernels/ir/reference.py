"""Runs ops' references, one session at a time, and samples: the oracle for tests and the tuner."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from mag.kernels.ir.control import NOT_FINITE, Sampling
from mag.kernels.ir.graph import Graph
from mag.kernels.ir.ops.base import Op, ReferenceState
from mag.kernels.ir.ops.base import Values as Values
from mag.kernels.ir.weights import KvType


class ReferenceSession(ReferenceState):
    """One session's keys, values and recurrent state, in plain float32 PyTorch."""

    def __init__(self, kv: KvType = "f16", device: torch.device | None = None) -> None:
        super().__init__(kv, device or torch.device("cpu"))

    def forward(self, graph: Graph, tokens: Sequence[int]) -> Tensor:
        """Logits [tokens, vocabulary]."""
        return self.step(graph.ops, {}, tokens)[graph.logits]

    def step(
        self, steps: Sequence[Op], inputs: Values, tokens: Sequence[int], *, verify: bool = False
    ) -> Values:
        """Run ops on the next tokens. A verify step leaves the session as it was."""
        values, before = dict(inputs), dict(self.tensors)
        self.tokens, self.ahead = tokens, 0
        for op in steps:
            values.update(op.reference(self, values))
        if verify:
            self.tensors = before
        else:
            self.length += len(tokens)
        return values


def sample(
    logits: Tensor,
    sampling: Sampling,
    position: int,
    seen: Tensor | None = None,
    allowed: Tensor | None = None,
) -> int:
    """The token at `position`: the best of the kept logits after adding seeded Gumbel noise.

    `seen` is as in `control.py`. Tokens tied with the last one kept are kept too, and of equal
    results the lowest token wins. Logits that are not finite give NOT_FINITE.
    """
    if not logits.isfinite().all():
        return NOT_FINITE
    x = logits.float().cpu().clone()
    if seen is not None:
        penalty = sampling.repetition_penalty
        x = torch.where(seen > 0, torch.where(x > 0, x / penalty, x * penalty), x)
        x -= (seen > 1) * sampling.presence_penalty + (seen // 2) * sampling.frequency_penalty
    for token, bias in sampling.logit_bias.items():
        x[token] += bias
    if allowed is not None:
        x[~allowed] = -torch.inf
    if sampling.temperature == 0:
        return int(x.argmax())
    x /= sampling.temperature
    ranked = x.sort(descending=True).values
    if sampling.top_k:
        ranked = ranked[ranked >= ranked[min(sampling.top_k, len(x)) - 1]]
    if sampling.top_p < 1:
        shares = ranked.double().softmax(0)
        ranked = ranked[: max(1, int((shares.cumsum(0) - shares < sampling.top_p).sum()))]
    kept = (x >= ranked[-1]) & ((x - ranked[0]).exp() >= sampling.min_p)
    return int(
        (x + gumbel_noise(sampling.seed, position, len(x))).masked_fill(~kept, -torch.inf).argmax()
    )


def gumbel_noise(seed: int, position: int, count: int) -> Tensor:
    low, high = (np.array([seed >> shift & 0xFFFFFFFF], np.uint32) for shift in (0, 32))
    key = _mix(_mix(low ^ _mix(high)) + np.uint32(position))
    bits = _mix(_mix(np.arange(count, dtype=np.uint32) + np.uint32(0x9E3779B9)) ^ key)
    uniform = ((bits >> 9).astype(np.float32) + 0.5) / 2**23
    return torch.from_numpy(-np.log(-np.log(uniform)))


def _mix(h: npt.NDArray[np.uint32]) -> npt.NDArray[np.uint32]:
    """MurmurHash3's finaliser."""
    h = (h ^ h >> 16) * np.uint32(0x85EBCA6B)
    h = (h ^ h >> 13) * np.uint32(0xC2B2AE35)
    return (h ^ h >> 16).astype(np.uint32)
