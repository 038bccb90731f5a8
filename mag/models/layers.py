"""What several families have in common."""

from __future__ import annotations

from dataclasses import dataclass

from mag.kernels.graph import Tracer
from mag.kernels.ops import Value
from mag.models.parts import Parts


@dataclass(frozen=True)
class Heads:
    queries: int
    keys: int
    dim: int

    @classmethod
    def of(cls, p: Parts) -> Heads:
        queries = p.integer("attention.head_count", "num_attention_heads")
        keys = p.integer("attention.head_count_kv", "num_key_value_heads", default=queries)
        dim = p.integer("attention.key_length", "head_dim", default=p.width // queries)
        if queries % keys:
            raise p.error(f"has {queries} attention heads, no multiple of its {keys} KV heads")
        if dim % 32:
            raise p.error(f"has attention heads of width {dim}: only multiples of 32 are supported")
        return cls(queries, keys, dim)


def mlp(t: Tracer, p: Parts, x: Value, inner: int | None = None, suffix: str = "") -> Value:
    inner = inner or p.integer("feed_forward_length", "intermediate_size")
    gate = t.linear(x, p.matrix(f"ffn_gate{suffix}", inner, p.width))
    up = t.linear(x, p.matrix(f"ffn_up{suffix}", inner, p.width))
    return t.linear(t.activate(gate, "silu", up), p.matrix(f"ffn_down{suffix}", p.width, inner))


def expert_count(p: Parts) -> int:
    """Zero in a dense model."""
    return p.config.integer("expert_count", "num_experts", "num_local_experts", default=0, least=0)


def routed_experts(t: Tracer, p: Parts, x: Value) -> Value:
    """A softmax router whose chosen experts' weights add up to one."""
    count, active = expert_count(p), p.integer("expert_used_count", "num_experts_per_tok")
    if active > count:
        raise p.error(f"routes each token to {active} experts, but has only {count}")
    p.config.expect("norm_topk_prob", True)
    inner = p.integer(
        "expert_feed_forward_length",
        "moe_intermediate_size",
        "feed_forward_length",
        "intermediate_size",
    )
    if p.has("mlp.experts.0.gate_proj"):
        gate = p.stack("mlp.experts.{}.gate_proj", count, inner, p.width)
        up = p.stack("mlp.experts.{}.up_proj", count, inner, p.width)
        down = p.stack("mlp.experts.{}.down_proj", count, p.width, inner)
    else:
        rows = {"ffn_gate_exps": inner, "ffn_up_exps": inner}
        gate, up = p.split("ffn_gate_up_exps", rows, count)
        down = p.tensor("ffn_down_exps", count, p.width, inner)
    logits = t.linear(x, p.matrix("ffn_gate_inp", count, p.width, exact=True), wide=True)
    return t.experts(x, t.route(logits, active), p.weight(gate), p.weight(up), p.weight(down))
