"""Paged attention, with RoPE, grouped queries and sliding windows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal, Self

from mag.kernels.ir.ops.append_kv import AppendKV, KVCache, positions, rotated
from mag.kernels.ir.ops.base import (
    Case,
    ContextCost,
    Cost,
    Op,
    ReferenceState,
    Rounding,
    Shape,
    Value,
    Values,
)
from mag.kernels.ir.ops.examples import array, frequencies, wide
from mag.kernels.ir.ops.norm import RMSNorm, normed, random_norm
from mag.kernels.ir.weights import KvType, Weight

if TYPE_CHECKING:
    import torch

Sight = Literal["own", "step", "past"]


@dataclass(frozen=True, eq=False)
class Attention(Op):
    """Normalise and rotate q and k, append k and v to the KV cache, attend, times sigmoid(gate).

    Rotation pairs (i, i + n) for the n `frequencies`; the rest of a head is left alone. Every
    key and value is read back as stored, the step's own too, so chunking changes no result.

    Without `k` and `v` it reads what an earlier op has appended. If that cache has a window, no
    other windowed cache is appended to in between.
    """

    out: Value
    q: Value
    k: Value | None
    v: Value | None
    kv_cache: KVCache
    scale: float
    frequencies: Weight | None  # float32 [n], radians per position
    q_norm: RMSNorm | None = None
    k_norm: RMSNorm | None = None
    gate: Value | None = None
    # The newest position that a row sees: its own, the step's last, or the last before the step.
    # A step whose rows see only the past never starts at position 0.
    sight: Sight = "own"
    sinks: Weight | None = None  # for each head, the score of a further key whose value is zero
    positions: Value | None = (
        None  # float [n]: what each pair rotates by, in place of the row's own
    )

    tag = "attention"
    heavy = True

    @classmethod
    def of(
        cls,
        q: Value,
        k: Value | None,
        v: Value | None,
        *,
        kv_cache: KVCache,
        scale: float,
        frequencies: Weight | None,
        q_norm: RMSNorm | None = None,
        k_norm: RMSNorm | None = None,
        gate: Value | None = None,
        sight: Sight = "own",
        sinks: Weight | None = None,
    ) -> Self:
        options = q_norm, k_norm, gate, sight, sinks
        return cls(q.like(), q, k, v, kv_cache, scale, frequencies, *options)

    @property
    def head_dim(self) -> int:
        return self.kv_cache.head_dim

    @property
    def heads(self) -> int:
        return self.q.width // self.head_dim

    @property
    def kv_heads(self) -> int:
        return self.kv_cache.heads

    @property
    def append(self) -> AppendKV | None:
        """What it does with k and v, as an op of its own."""
        if not self.k:
            return None
        return AppendKV(
            self.k, self.v, self.kv_cache, self.frequencies, self.k_norm, self.positions
        )

    @property
    def appends_to(self) -> Sequence[KVCache]:
        return (self.kv_cache,) if self.k else ()

    @property
    def label(self) -> str:
        return f"attention {self.heads}/{self.kv_heads}x{self.head_dim}"

    def tuning_key(self, kv: KvType) -> str:
        return f"{super().tuning_key(kv)} {kv}"

    def context_cost(self, kv: KvType) -> ContextCost:
        flops = 2 * (self.q.width + self.out.width)
        return ContextCost(self.kv_cache.window, self.kv_cache.bytes_per_token(kv), flops)

    def cost(self, shape: Shape, depth: int, kv: KvType) -> Cost:
        return self.context_cost(kv).of_step(shape, depth, self.activation_bytes(shape))

    def reference(self, s: ReferenceState, v: Values) -> Values:
        import torch

        if append := self.append:
            append.reference(s, v)
        q = normed(s, v[self.q].unflatten(-1, (-1, self.head_dim)), self.q_norm)
        q = rotated(s, q, self.frequencies, v[self.positions] if self.positions else None)
        q = q.unflatten(1, (self.kv_heads, -1))
        keys, latent = s.tensors[self.kv_cache, 0], self.kv_cache.latent
        values = keys[..., -latent:] if latent else s.tensors[self.kv_cache, 1]
        scores = self.masked(torch.einsum("tghd,sgd->ghts", q, keys) * self.scale, s, v)
        shares = scores.softmax(-1)
        if self.sinks:
            sinks = s.read(self.sinks).view(self.kv_heads, -1, 1, 1)
            shares *= (scores.logsumexp(-1, keepdim=True) - sinks).sigmoid()
        out = torch.einsum("ghts,sgd->tghd", shares, values).flatten(1)
        return {self.out: out * v[self.gate].sigmoid() if self.gate else out}

    def masked(self, scores: torch.Tensor, s: ReferenceState, v: Values) -> torch.Tensor:
        """Scores [..., rows, positions], with minus infinity for what a row does not see."""
        import torch

        own = positions(s, scores.shape[-2])[:, None]
        stored = torch.arange(scores.shape[-1], device=s.device)
        hidden = stored > {"own": own, "step": own[-1], "past": own[0] - 1}[self.sight]
        if self.kv_cache.window:
            hidden = hidden | (stored <= own - self.kv_cache.window)
        return scores.masked_fill_(hidden, -torch.inf)

    def prerequisites(self) -> list[Op]:
        k, v = Value(self.kv_cache.width), Value(self.kv_cache.width)
        return [] if self.k else [AppendKV(k, v, self.kv_cache, self.frequencies, self.q_norm)]

    def valid_inputs(self, normal: Values, random: torch.Generator, *, timed: bool) -> Values:
        return self.append.valid_inputs(normal, random, timed=timed) if self.append else {}

    def rounding(self, kv: KvType) -> Rounding:
        """A key that is off by a bit may be stored as the next number, or the next code."""
        return Rounding(1.1e-5, 6e-4) if kv == "f16" else Rounding(2.2e-4, 1e-3, 8.4e-3)

    @classmethod
    def cases(cls) -> dict[str, Case]:
        example = cls.example
        return {
            "attention-f16": Case(example(3, 1, 64, 64, False)),
            "attention-k8v8": Case(example(2, 2, 96, 32, True), "k8v8"),
            "attention-k8v4": Case(example(8, 2, 64, 16, True), "k8v4"),
            "attention-wide": Case(example(8, 1, 256, 64, True), "k8v8"),
            "attention-128": Case(example(6, 2, 128, 128, False), "k8v8"),
            "attention-512": Case(example(4, 1, 512, 512, True), "k8v4"),
            "attention-unturned": Case(example(16, 1, 128, 0, False), "k8v4"),
            "attention-shared": Case(example(4, 2, 64, 64, True, k=None, v=None), "k8v8"),
            "attention-sevens": Case(example(14, 2, 128, 128, False)),
            "attention-m-rope": Case(example(4, 2, 64, 32, True, positions=wide(16)), "k8v8"),
            "window-f16": Case(example(3, 1, 64, 64, False, window=3)),
            "window-wide": Case(example(2, 1, 256, 256, True, window=30), "k8v4"),
            "window-shared": Case(example(4, 2, 64, 64, True, window=70, k=None, v=None), "k8v4"),
            "sinks": Case(example(8, 2, 64, 64, False, sinks=array(8, mean=2)), "k8v8"),
            "sinks-window": Case(example(8, 1, 64, 64, False, window=20, sinks=array(8, mean=2))),
            "sight-step": Case(example(4, 2, 128, 128, True, sight="step"), "k8v4"),
            "sight-step-window": Case(example(2, 2, 64, 64, False, window=20, sight="step")),
        }

    @classmethod
    def example(
        cls,
        heads: int,
        kv_heads: int,
        dim: int,
        turned: int,
        extras: bool,
        window: int = 0,
        **changes: Any,
    ) -> Self:
        """RoPE turns `turned` of a head's numbers. `extras` are the two norms and the gate."""
        q, k, v = Value(heads * dim), Value(kv_heads * dim), Value(kv_heads * dim)
        cache, turns = KVCache(kv_heads, dim, window), frequencies(turned // 2) if turned else None
        op = cls.of(q, k, v, kv_cache=cache, scale=dim**-0.5, frequencies=turns)
        if extras:
            op = replace(op, q_norm=random_norm(dim), k_norm=random_norm(dim), gate=q.like())
        return replace(op, **changes)
