"""The indexer of sparse attention, which chooses the blocks of tokens that a row attends to."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from mag.kernels.ir.control import NOT_FINITE, NOTHING
from mag.kernels.ir.ops.append_kv import AppendKV, KVCache, positions, rotated
from mag.kernels.ir.ops.attention import Attention
from mag.kernels.ir.ops.base import (
    Case,
    ContextCost,
    Cost,
    Op,
    ReferenceState,
    Shape,
    Value,
    Values,
)
from mag.kernels.ir.ops.examples import frequencies
from mag.kernels.ir.ops.norm import RMSNorm, normed, random_norm
from mag.kernels.ir.weights import KvType, Weight

if TYPE_CHECKING:
    import torch

_SCORES = Value(1, "float")  # under which the reference leaves every block's
_NEAR_TIE = 1e-3  # of a row's best score: a query or a key rounded the other way in float16


@dataclass(frozen=True, eq=False)
class Indexer(Op):
    """The whole blocks up to a row that score highest, in rising order, and then NOTHING.

    An earlier op has appended a key for each block. Its score is the sum over the heads of
    relu(q . key), with q normalised, rotated and rounded to float16. The earlier block wins a tie.
    If a choice has to be made and a score is not finite, all of the row is NOT_FINITE.
    """

    out: Value
    q: Value
    kv_cache: KVCache  # which is pooled
    frequencies: Weight | None
    q_norm: RMSNorm | None = None
    positions: Value | None = None  # as of `Attention`

    tag = "indexer"
    heavy = True

    @classmethod
    def of(
        cls,
        q: Value,
        kv_cache: KVCache,
        blocks: int,
        frequencies: Weight | None,
        q_norm: RMSNorm | None = None,
    ) -> Self:
        return cls(Value(blocks, "index"), q, kv_cache, frequencies, q_norm)

    @property
    def heads(self) -> int:
        return self.q.width // self.kv_cache.head_dim

    @property
    def queries(self) -> Attention:
        """An op that readies its queries in the same way."""
        rotation = self.frequencies, self.q_norm
        return Attention(
            self.q, self.q, None, None, self.kv_cache, 1, *rotation, positions=self.positions
        )

    def context_cost(self, kv: KvType) -> ContextCost:
        flops = 2 * self.q.width / self.kv_cache.pooled
        return ContextCost(0, self.kv_cache.bytes_per_token(kv), flops)

    def cost(self, shape: Shape, depth: int, kv: KvType) -> Cost:
        return self.context_cost(kv).of_step(shape, depth, self.activation_bytes(shape))

    def reference(self, s: ReferenceState, v: Values) -> Values:
        import torch

        count, block = self.out.width, self.kv_cache.pooled
        q = normed(s, v[self.q].unflatten(-1, (self.heads, -1)), self.q_norm)
        given = v[self.positions] if self.positions else None
        q = rotated(s, q, self.frequencies, given).half().float()
        keys = s.tensors[self.kv_cache, 0][block - 1 :: block, 0]
        scores = (q @ keys.T).clamp_min(0).sum(1)
        scores = torch.nn.functional.pad(scores, (0, count))
        whole = (positions(s, len(q))[:, None] + 1) // block
        numbers = torch.arange(scores.shape[1], device=s.device)
        broken = (~scores.isfinite() & (numbers < whole)).any(-1, keepdim=True) & (whole > count)
        scores = scores.nan_to_num(0).masked_fill(numbers >= whole, -1)
        best = scores.sort(descending=True, stable=True).indices[:, :count].sort().values
        best = best.masked_fill(best >= whole, NOTHING).masked_fill(broken, NOT_FINITE)
        return {self.out: best, _SCORES: scores}

    def accepted(self, value: Value, got: torch.Tensor, results: Values) -> torch.Tensor:
        """Blocks in rising order whose scores are the best ones', to within rounding."""
        want, scores = results[value], results[_SCORES]
        got = got.to(want)
        ours, theirs = (
            scores.gather(1, each.clamp(0, scores.shape[1] - 1)).sort().values
            for each in (got, want)
        )
        close = (ours - theirs).abs() <= _NEAR_TIE * theirs[:, -1:]
        rising = (got.diff() > 0).all(1) & (got[:, 0] >= 0) & (want >= 0).all(1)
        tipped = rising & close.all(1) & (ours != theirs).any(1)  # an exact tie has its rule
        return got.where(tipped[:, None], want)

    def prerequisites(self) -> list[Op]:
        k = Value(self.kv_cache.width)
        return [AppendKV(k, None, self.kv_cache, self.frequencies, self.q_norm)]

    @classmethod
    def cases(cls) -> dict[str, Case]:
        def example(heads: int, dim: int, block: int, blocks: int) -> Case:
            cache, turns = KVCache(1, dim, pooled=block), frequencies(16)
            return Case(cls.of(Value(heads * dim), cache, blocks, turns, random_norm(dim)), "k8v8")

        return {"indexer": example(4, 128, 4, 2), "indexer-pairs": example(3, 96, 2, 21)}
