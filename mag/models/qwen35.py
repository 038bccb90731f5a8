"""Qwen3.5 and 3.6, dense and MoE: Gated DeltaNet layers, with gated attention every few."""

from __future__ import annotations

import numpy as np

from mag.formats import Checkpoint
from mag.kernels.ir.graph import Graph, Tracer
from mag.kernels.ir.ops import CausalConv1d, KVCache, RMSNorm, Value
from mag.kernels.ir.weights import Weight
from mag.models import rope
from mag.models.layers import AttentionHeads, expert_count, mlp, routed_experts
from mag.models.parts import HF_NAMES, Parts

ARCHITECTURES = {
    **dict.fromkeys(("qwen35", "qwen3_5", "qwen3_5_text"), "qwen35"),
    **dict.fromkeys(("qwen35moe", "qwen3_5_moe", "qwen3_5_moe_text"), "qwen35moe"),
}

NAMES = HF_NAMES | {
    "post_attention_norm": "post_attention_layernorm",
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    "ffn_gate_shexp": "mlp.shared_expert.gate_proj",
    "ffn_up_shexp": "mlp.shared_expert.up_proj",
    "ffn_down_shexp": "mlp.shared_expert.down_proj",
}
_RECURS: dict[object, bool] = {
    **dict.fromkeys(("linear_attention", True), True),
    **dict.fromkeys(("full_attention", False), False),
}


def trace(checkpoint: Checkpoint) -> Graph:
    t, model, c = Tracer(), Parts(checkpoint, NAMES), checkpoint.config
    c.expect("attn_output_gate", True)
    blocks = c.integer("block_count", "num_hidden_layers")
    layers = blocks - c.integer("nextn_predict_layers", default=0, least=0)
    embedding, head = model.embedding_and_head()
    turns = frequencies(model)

    x = t.embed(embedding)
    for index in range(layers):
        p = model.layer(index)
        t.layer_input(x)
        h = t.rms_norm(x, norm(p, "attn_norm"))
        x = t.add(x, _delta_net(t, p, h) if _recurrent(p) else gated_attention(t, p, h, turns))
        x = feed_forward(t, p, x)
    graph = t.finish(x, norm(model, "output_norm"), head)
    model.check_all_used(spare_layers=range(layers, blocks))  # those predict further tokens
    return graph


def norm(p: Parts, name: str, size: int | None = None) -> RMSNorm:
    """Norms multiply by 1 + w. GGUF stores the sum."""
    return p.norm(name, size, offset=0 if p.gguf else 1)


def frequencies(p: Parts) -> Weight:
    return rope.frequencies(p, p.integer("attention.key_length", "head_dim"), share=0.25)


def feed_forward(t: Tracer, p: Parts, x: Value) -> Value:
    """A layer's second half, from the residual stream to the residual stream."""
    h = t.rms_norm(x, norm(p, "post_attention_norm"))
    if not expert_count(p):
        return t.add(x, mlp(t, p, h))
    inner = p.integer("expert_shared_feed_forward_length", "shared_expert_intermediate_size")
    shared = mlp(t, p, h, inner, "_shexp")
    x = t.add(x, shared, gate=t.linear(h, p.row("ffn_gate_inp_shexp"), wide=True))
    return t.add(x, routed_experts(t, p, h))


def _recurrent(p: Parts) -> bool:
    usual = (p.index + 1) % p.integer("full_attention_interval", default=4) != 0
    return p.kind(_RECURS, "attention.recurrent_layers", "layer_types", default=usual)


def gated_attention(t: Tracer, p: Parts, x: Value, frequencies: Weight) -> Value:
    heads = AttentionHeads.of(p)
    queries, keys = heads.queries * heads.dim, heads.keys * heads.dim
    both, k, v = p.split("attn_qkv", {"attn_q": 2 * queries, "attn_k": keys, "attn_v": keys})
    rows = np.arange(2 * queries).reshape(-1, 2, heads.dim)  # each head's query, then its gate
    q, gate = (both.take(rows[:, half].ravel()) for half in (0, 1))
    mixed = t.attention(
        *(t.linear(x, p.weight(w)) for w in (q, k, v)),
        kv_cache=KVCache(heads.keys, heads.dim),
        scale=heads.dim**-0.5,
        frequencies=frequencies,
        q_norm=norm(p, "attn_q_norm", heads.dim),
        k_norm=norm(p, "attn_k_norm", heads.dim),
        gate=t.linear(x, p.weight(gate)),
    )
    return t.linear(mixed, p.matrix("attn_output", p.width, queries))


def _delta_net(t: Tracer, p: Parts, x: Value) -> Value:
    key_heads = p.integer("ssm.group_count", "linear_num_key_heads")
    heads = p.integer("ssm.time_step_rank", "linear_num_value_heads")
    key_dim = p.integer("ssm.state_size", "linear_key_head_dim")
    dim = p.integer("ssm.inner_size") // heads if p.gguf else p.integer("linear_value_head_dim")
    taps = p.integer("ssm.conv_kernel", "linear_conv_kernel_dim")
    if heads % key_heads or key_dim % 32 or dim % 32:
        raise p.error(
            f"has DeltaNet layers of {key_heads} key heads of {key_dim} and {heads} value heads "
            f"of {dim}, which is not supported"
        )
    values = heads * dim
    channels = 2 * key_heads * key_dim + values
    qkv, z = p.split("attn_qkv_gate", {"attn_qkv": channels, "attn_gate": values})
    beta, alpha = p.split("ssm_beta_alpha", {"ssm_beta": heads, "ssm_alpha": heads})
    conv = CausalConv1d(p.taps("ssm_conv1d", channels, taps))
    mixed = t.delta(
        t.conv(t.linear(x, p.weight(qkv)), conv),
        t.linear(x, p.weight(z)),
        t.linear(x, p.weight(alpha, exact=True), wide=True),
        t.linear(x, p.weight(beta, exact=True), wide=True),
        decay=p.vector("ssm_a", heads, lambda a: a if p.gguf else -np.exp(a)),
        bias=p.vector("ssm_dt.bias", heads),
        norm=p.norm("ssm_norm", dim),
        key_heads=key_heads,
        tiled=p.gguf,  # GGUF reorders the value heads, and `ssm_out` cannot be ordered back
    )
    return t.linear(mixed, p.matrix("ssm_out", p.width, values))
