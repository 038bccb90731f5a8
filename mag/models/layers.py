"""What several families have in common."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from mag.kernels.ir.graph import Tracer
from mag.kernels.ir.ops import Activation, KVCache, Value
from mag.kernels.ir.ops.attention_temperature import AttentionTemperature
from mag.models.parts import Parts
from mag.models.rope import Rope

QKV = "attn_q", "attn_k", "attn_v"
SLIDES: dict[object, bool] = {  # by a layer's entry in `layer_types`, or in GGUF's pattern
    **dict.fromkeys(("sliding_attention", True), True),
    **dict.fromkeys(("full_attention", False), False),
}


@dataclass(frozen=True)
class AttentionHeads:
    """The numbers of a layer's query and KV heads, and their width."""

    queries: int
    keys: int
    dim: int

    @classmethod
    def of(cls, p: Parts, *, keys: int | None = None, dim: int | None = None) -> AttentionHeads:
        queries = p.integer("attention.head_count", "num_attention_heads")
        keys = keys or p.integer("attention.head_count_kv", "num_key_value_heads", default=queries)
        dim = dim or head_dim(p)
        if queries % keys:
            raise p.error(f"has {queries} attention heads, no multiple of its {keys} KV heads")
        if dim % 32:
            raise p.error(f"has attention heads of width {dim}: only multiples of 32 are supported")
        return cls(queries, keys, dim)

    @property
    def rows(self) -> dict[str, int]:
        keys = self.keys * self.dim
        return {"attn_q": self.queries * self.dim, "attn_k": keys, "attn_v": keys}


def head_dim(p: Parts) -> int:
    usual = p.width // p.integer("attention.head_count", "num_attention_heads")
    return p.integer("attention.key_length", "head_dim", "attention_head_dim", default=usual)


def attention(
    t: Tracer,
    p: Parts,
    x: Value,
    rope: Rope | None,
    *,
    scale: float | None = None,
    temperature: tuple[float, int] | None = None,
    head_norms: bool = False,
    interleaved: bool = False,
    window: int = 0,
    biased: Collection[str] = (),
    sinks: bool = False,
) -> Value:
    """`interleaved`: GGUF orders the rows of Q and K for rotating adjacent pairs.

    `biased` names the matrices that have a bias. `temperature` is for queries that have no norm.
    """
    heads = AttentionHeads.of(p)
    projected = []
    for (name, rows), matrix in zip(
        heads.rows.items(), p.split("attn_qkv", heads.rows), strict=True
    ):
        order = None
        if interleaved and name != "attn_v":
            split = _half_split(rows, heads.dim, rope.frequencies.size if rope else heads.dim // 2)
            matrix = p.converted(matrix, np.argsort(split))
            if rope and p.gguf:
                order, matrix = split, matrix.take(split)
        bias = p.bias(name, rows, order) if name in biased else None
        projected.append(t.linear(x, p.weight(matrix), bias))
    if temperature:
        projected[0] = t.record(AttentionTemperature.of(projected[0], *temperature))
    outliers, scale, q_norm = "attn_k" in biased and not head_norms, scale or heads.dim**-0.5, None
    if head_norms:
        q_norm = p.norm("attn_q_norm", heads.dim, times=rope.query_gains() if rope else 1)
    elif rope:
        scale *= rope.score_gain(p)
    mixed = t.attention(
        *projected,
        kv_cache=KVCache(heads.keys, heads.dim, window, outliers),
        scale=scale,
        frequencies=rope.frequencies if rope else None,
        q_norm=q_norm,
        k_norm=p.norm("attn_k_norm", heads.dim) if head_norms else None,
        sinks=p.vector("attn_sinks", heads.queries) if sinks else None,
    )
    return _linear(t, p, mixed, "attn_output", p.width, biased)


def _linear(
    t: Tracer, p: Parts, x: Value, name: str, rows: int, biased: Collection[str], wide: bool = False
) -> Value:
    matrix = p.matrix(name, rows, x.width)
    return t.linear(x, matrix, p.bias(name, rows) if name in biased else None, wide=wide)


def _half_split(rows: int, dim: int, pairs: int) -> npt.NDArray[np.intp]:
    """GGUF orders a head's rows for rotating (2i, 2i + 1); the op rotates (i, i + pairs)."""
    head = np.r_[0 : 2 * pairs : 2, 1 : 2 * pairs : 2, 2 * pairs : dim]
    return np.arange(rows).reshape(-1, dim)[:, head].ravel()


def mlp(
    t: Tracer,
    p: Parts,
    x: Value,
    inner: int | None = None,
    suffix: str = "",
    *,
    activation: Activation = "silu",
    wide: bool = False,
    biased: Collection[str] = (),
) -> Value:
    inner = inner or p.integer("feed_forward_length", "intermediate_size")
    gate, up = (_linear(t, p, x, f"ffn_{name}{suffix}", inner, biased) for name in ("gate", "up"))
    hidden = t.activate(gate, activation, up)
    return _linear(t, p, hidden, f"ffn_down{suffix}", p.width, biased, wide)


def expert_count(p: Parts) -> int:
    """Zero in a dense model."""
    keys = "expert_count", "num_experts", "num_local_experts", "n_routed_experts"
    return p.config.integer(*keys, default=0, least=0)


def expert_width(p: Parts) -> int:
    own = "expert_feed_forward_length", "moe_intermediate_size", "expert_intermediate_size"
    return p.integer(*own, "feed_forward_length", "intermediate_size")


def route(
    t: Tracer, p: Parts, x: Value, *, biased: bool = False, **options: Any
) -> tuple[Value, Value]:
    """A router that renormalises its chosen experts' scores. `options` are the op's fields."""
    count = expert_count(p)
    active = p.integer("expert_used_count", "num_experts_per_tok", "top_k_experts")
    if active > count:
        raise p.error(f"routes each token to {active} experts, but has only {count}")
    for key in ("norm_topk_prob", "expert_weights_norm"):
        p.config.expect(key, True)
    router = p.matrix("ffn_gate_inp", count, p.width, exact=True)
    logits = t.linear(x, router, p.bias("ffn_gate_inp", count) if biased else None, wide=True)
    return t.route(logits, active, **options)


def check_sigmoid_routing(p: Parts) -> None:
    """Refuse settings that ask for another router than `sigmoid_route`."""
    p.config.expect("expert_gating_func", 2)  # GGUF's number for the sigmoid
    p.config.expect("scoring_func", "sigmoid")
    for key in ("n_group", "expert_group_count"):
        p.config.expect(key, 0, 1)


def sigmoid_route(
    t: Tracer, p: Parts, x: Value, *, scale: float = 1.0, **options: Any
) -> tuple[Value, Value]:
    """DeepSeek's router in one group. Its bias decides which experts run, and not their weights.

    The file overrides `scale`.
    """
    bias = p.vector("exp_probs_b.bias", expert_count(p))
    scale = p.config.number("expert_weights_scale", "routed_scaling_factor", default=scale)
    return route(t, p, x, score="sigmoid", bias=bias, scale=scale, **options)


def routed_experts(
    t: Tracer,
    p: Parts,
    x: Value,
    routing: tuple[Value, Value] | None = None,
    activation: Activation = "silu",
) -> Value:
    """Gated experts, by default under a softmax router that reads `x` too."""
    routing, count, inner = routing or route(t, p, x), expert_count(p), expert_width(p)
    gate, up = p.split("ffn_gate_up_exps", {"ffn_gate_exps": inner, "ffn_up_exps": inner}, count)
    down = p.tensor("ffn_down_exps", count, p.width, inner)
    return t.experts(x, routing, p.weight(gate), p.weight(up), p.weight(down), activation)
