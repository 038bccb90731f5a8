"""A layer's KV cache, and the op that appends keys and values to it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from mag.kernels.ir.ops.base import Op, OpPart, ReferenceState, Value, Values
from mag.kernels.ir.ops.norm import RMSNorm, normed
from mag.kernels.ir.weights import KV_LAYOUTS, Q4_MIN, KvType, Layout, Weight

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True, eq=False)
class KVCache(OpPart):
    """One layer's keys and values: in the session's pages, or with a window, in its state."""

    heads: int
    head_dim: int  # a multiple of 32
    window: int = 0  # a query at position p sees no position below p - window + 1
    # Its keys have a bias, which can be hundreds of times the rest of a key. Eight bits would
    # spend their range on that, so it is kept in 16, whatever type of KV was asked for.
    outliers: bool = False
    by_token: bool = False  # it is read a few tokens at a time, and not in whole pages
    latent: int = 0  # if not 0, it holds no values: they are so many of a key's last numbers
    # If not 0, it holds no values, and one float16 key for each block of so many tokens. That is
    # the key of a block's last token, rotated as if it were the first.
    pooled: int = 0

    tag = "kv"

    @property
    def width(self) -> int:
        return self.heads * self.head_dim

    def layouts(self, kv: KvType) -> tuple[Layout, ...]:
        """Of its keys, and of its values if it holds any."""
        both = KV_LAYOUTS["f16" if self.pooled else kv]
        return both[:1] if self.latent or self.pooled else both

    def bytes_per_token(self, kv: KvType) -> float:
        bits = sum(
            layout.bits_per_weight for layout in self.layouts("f16" if self.outliers else kv)
        )
        return self.width * bits / 8 / (self.pooled or 1)


def positions(s: ReferenceState, count: int) -> torch.Tensor:
    import torch

    return s.length + s.ahead + torch.arange(count, device=s.device)


def rotated(
    s: ReferenceState,
    heads: torch.Tensor,
    frequencies: Weight | None,
    given: torch.Tensor | None,
    block: int = 1,
) -> torch.Tensor:
    """RoPE on [tokens, heads, width], by the `given` positions or the first of each `block`."""
    import torch

    if frequencies is None:
        return heads
    own = positions(s, len(heads))[:, None] // block * block + s.shift
    angles, n = ((own if given is None else given) * s.read(frequencies))[:, None], frequencies.size
    a, b, cos, sin = heads[..., :n], heads[..., n : 2 * n], angles.cos(), angles.sin()
    return torch.cat([a * cos - b * sin, b * cos + a * sin, heads[..., 2 * n :]], -1)


@dataclass(frozen=True, eq=False)
class AppendKV(Op):
    """Normalise and rotate k, and append k and v to a KV cache: `Attention` with no query."""

    k: Value
    v: Value | None  # None if the cache holds no values
    kv_cache: KVCache
    frequencies: Weight | None
    k_norm: RMSNorm | None = None
    positions: Value | None = None  # as of `Attention`

    tag = "append-kv"

    @property
    def appends_to(self) -> Sequence[KVCache]:
        return (self.kv_cache,)

    def reference(self, s: ReferenceState, v: Values) -> Values:
        import torch

        from mag.kernels.ir.quantise import quantise

        k = v[self.k].unflatten(-1, (-1, self.kv_cache.head_dim))
        given, block = v[self.positions] if self.positions else None, self.kv_cache.pooled or 1
        k = rotated(s, normed(s, k, self.k_norm), self.frequencies, given, block)
        for side, layout in enumerate(self.kv_cache.layouts(s.kv)):
            new = v[self.v].reshape(k.shape) if side and self.v else k
            kept = s.tensors.get((self.kv_cache, side), new[:0])[: s.length + s.ahead]
            stored = quantise(new, layout).dequantise()
            s.tensors[self.kv_cache, side] = torch.cat([kept, stored])
        return {}

    def valid_inputs(self, normal: Values, random: torch.Generator, *, timed: bool) -> Values:
        """No value lies midway between two 4-bit codes, where either code would be right."""
        from mag.kernels.ir.quantise import quantise

        if not self.v:
            return {}
        quantized = quantise(normal[self.v], Q4_MIN)
        assert quantized.scales is not None
        nearest, step = quantized.dequantise(), quantized.scales.repeat_interleave(Q4_MIN.group, -1)
        tied = (nearest - normal[self.v]).abs() > 0.499 * step.float()
        return {self.v: nearest.half().float().where(tied, normal[self.v])}
