"""Attention to the blocks of tokens that an indexer has chosen."""

from __future__ import annotations

from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Self

from mag.kernels.ir.control import NOT_FINITE
from mag.kernels.ir.ops.append_kv import positions
from mag.kernels.ir.ops.attention import Attention
from mag.kernels.ir.ops.base import Case, ContextCost, ReferenceState, Value, Values
from mag.kernels.ir.weights import KvType

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True, eq=False, kw_only=True)
class SparseAttention(Attention):
    """A row sees its `chosen` blocks, and the tokens up to itself that fill no block yet.

    A number in `chosen` that is not that of a whole block up to the row is passed over. If the
    first is NOT_FINITE, the result is NaN. It has no window, no sinks and its own sight.
    """

    chosen: Value
    block: int  # tokens: a power of two, and no more than a page

    tag = "sparse-attention"

    @classmethod
    def within(cls, dense: Attention, chosen: Value, block: int) -> Self:
        own = {each.name: getattr(dense, each.name) for each in fields(dense)}
        own["kv_cache"] = replace(dense.kv_cache, by_token=True)
        return cls(**own, chosen=chosen, block=block)

    @property
    def most_seen(self) -> int:
        return (self.chosen.width + 1) * self.block

    def context_cost(self, kv: KvType) -> ContextCost:
        return super().context_cost(kv)._replace(window=self.most_seen)

    def masked(self, scores: torch.Tensor, s: ReferenceState, v: Values) -> torch.Tensor:
        import torch

        chosen = v[self.chosen]
        blocks = torch.arange(scores.shape[-1], device=s.device) // self.block
        whole = (positions(s, len(chosen))[:, None] + 1) // self.block
        seen = (blocks >= whole) | torch.stack([torch.isin(blocks, row.long()) for row in chosen])
        scores = super().masked(scores.masked_fill_(~seen, -torch.inf), s, v)
        return scores.masked_fill_(chosen[:, :1] == NOT_FINITE, torch.nan)

    def valid_inputs(self, normal: Values, random: torch.Generator, *, timed: bool) -> Values:
        """Rising, and from the first block on, so that every row sees something."""
        gaps = normal[self.chosen].abs().mul(2).long() + 1
        chosen = {self.chosen: gaps.cumsum(-1) - gaps}
        return super().valid_inputs(normal, random, timed=timed) | chosen

    @classmethod
    def cases(cls) -> dict[str, Case]:
        def example(
            heads: int, kv_heads: int, dim: int, block: int, blocks: int
        ) -> SparseAttention:
            dense = Attention.example(heads, kv_heads, dim, 32, extras=dim > 64)
            return cls.within(dense, Value(blocks, "index"), block)

        return {
            "sparse-f16": Case(example(3, 1, 64, 4, 3)),
            "sparse-k8v8": Case(example(24, 2, 256, 4, 20), "k8v8"),
            "sparse-k8v4": Case(example(18, 1, 96, 2, 5), "k8v4"),
        }
