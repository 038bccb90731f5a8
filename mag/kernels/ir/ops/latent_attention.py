"""Multi-head latent attention, over a cache that stays compressed."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Self

from mag.kernels.ir.ops.append_kv import KVCache
from mag.kernels.ir.ops.attention import Attention
from mag.kernels.ir.ops.base import Case, Value
from mag.kernels.ir.ops.examples import frequencies
from mag.kernels.ir.weights import Weight


@dataclass(frozen=True, eq=False)
class LatentAttention(Attention):
    """All heads share one key, whose first numbers rotate. The rest of it is also the value.

    It has no norms, gate, window or sinks, and its own sight.
    """

    tag = "latent-attention"

    @classmethod
    def over(cls, q: Value, k: Value, scale: float, frequencies: Weight) -> Self:
        cache = KVCache(1, k.width, by_token=True, latent=k.width - 2 * frequencies.size)
        out = Value(q.width // k.width * cache.latent)
        return cls(out, q, k, None, cache, scale, frequencies)

    @classmethod
    def cases(cls) -> dict[str, Case]:
        def example(heads: int, turned: int, latent: int) -> LatentAttention:
            dim = turned + latent
            return cls.over(Value(heads * dim), Value(dim), dim**-0.5, frequencies(turned // 2))

        return {
            "latent-f16": Case(example(3, 32, 96)),
            "latent-wide": Case(example(20, 64, 512), "k8v8"),
            "latent-k8v4": Case(example(32, 32, 64), "k8v4"),
        }
