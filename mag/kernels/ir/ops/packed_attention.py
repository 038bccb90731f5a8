"""Block-diagonal attention over packed inputs, with no KV cache."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from mag.kernels.ir.ops.base import Case, Cost, Op, ReferenceState, Rounding, Shape, Value, Values
from mag.kernels.ir.ops.packed_inputs import random_positions, spans
from mag.kernels.ir.weights import KvType

if TYPE_CHECKING:
    import torch

WIDEST_HEAD = 128


@dataclass(frozen=True, eq=False)
class PackedAttention(Op):
    """A token sees all of its own input, or if `causal` only as far as itself."""

    out: Value
    q: Value
    k: Value
    v: Value
    positions: Value  # of `UnpackInputs`
    head_dim: int  # a multiple of 8, up to WIDEST_HEAD
    scale: float
    causal: bool = False

    tag = "packed-attention"
    heavy = True

    @classmethod
    def of(
        cls, q: Value, k: Value, v: Value, positions: Value, head_dim: int, *, causal: bool = False
    ) -> Self:
        if head_dim % 8 or head_dim > WIDEST_HEAD:
            raise ValueError(f"heads of {head_dim}, not a multiple of 8 up to {WIDEST_HEAD}")
        return cls(q.like(), q, k, v, positions, head_dim, head_dim**-0.5, causal)

    @property
    def heads(self) -> int:
        return self.q.width // self.head_dim

    @property
    def kv_heads(self) -> int:
        return self.k.width // self.head_dim

    def cost(self, shape: Shape, depth: int, kv: KvType) -> Cost:
        """For inputs of `depth` tokens, or else one that fills the step."""
        seen = min(depth or shape.tokens, shape.tokens) / (2 if self.causal else 1)
        return Cost(self.activation_bytes(shape), 4 * shape.rows * seen * self.q.width)

    def reference(self, s: ReferenceState, v: Values) -> Values:
        import torch

        def heads(value: Value, rows: slice) -> torch.Tensor:
            own: torch.Tensor = v[value][rows].unflatten(-1, (-1, self.head_dim)).transpose(0, 1)
            return own.repeat_interleave(self.heads // len(own), 0)

        results = []
        for rows in spans(v[self.positions]):
            scores = heads(self.q, rows) @ heads(self.k, rows).mT * self.scale
            if self.causal:
                scores = scores.masked_fill(torch.ones_like(scores).triu(1).bool(), -torch.inf)
            results.append((scores.softmax(-1) @ heads(self.v, rows)).transpose(0, 1).flatten(1))
        return {self.out: torch.cat(results)}

    def valid_inputs(self, normal: Values, random: torch.Generator, *, timed: bool) -> Values:
        return {self.positions: random_positions(len(normal[self.q]), random)}

    def rounding(self, kv: KvType) -> Rounding:
        return Rounding(float16=4e-4)

    @classmethod
    def cases(cls) -> dict[str, Case]:
        def case(heads: int, kv_heads: int, dim: int, causal: bool) -> Case:
            q, k, v = (Value(n * dim) for n in (heads, kv_heads, kv_heads))
            return Case(cls.of(q, k, v, Value(1, "index"), dim, causal=causal))

        return {"packed-both-ways": case(3, 3, 24, False), "packed-causal": case(4, 2, 128, True)}
