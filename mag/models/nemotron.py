"""Nemotron-H, 3 and 3.5: each layer is one of Mamba-2, attention, an MLP or routed experts."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from mag.formats import Checkpoint
from mag.kernels.ir.graph import Graph, Tracer
from mag.kernels.ir.ops import CausalConv1d, RMSNorm, Value
from mag.models.layers import attention, expert_count, expert_width, sigmoid_route
from mag.models.parts import Parts

ARCHITECTURES = dict.fromkeys(("nemotron_h", "nemotron_h_moe"), "nemotron_h")

Mixer = Callable[[Tracer, Parts, Value], Value]

NAMES = {
    "token_embd": "embeddings embedding",
    "output_norm": "norm_f",
    "attn_norm": "norm",
    "attn_q": "mixer.q_proj",
    "attn_k": "mixer.k_proj",
    "attn_v": "mixer.v_proj",
    "attn_output": "mixer.o_proj",
    "ssm_in": "mixer.in_proj",
    "ssm_conv1d": "mixer.conv1d",
    "ssm_conv1d.bias": "mixer.conv1d.bias",
    "ssm_a": "mixer.A_log",
    "ssm_d": "mixer.D",
    "ssm_dt.bias": "mixer.dt_bias",
    "ssm_norm": "mixer.norm",
    "ssm_out": "mixer.out_proj",
    "ffn_up": "mixer.up_proj",
    "ffn_down": "mixer.down_proj",
    "ffn_gate_inp": "mixer.gate",
    "exp_probs_b.bias": "mixer.gate.e_score_correction_bias",
    "ffn_up_exps": "mixer.experts.{}.up_proj mixer.experts.up_proj",
    "ffn_down_exps": "mixer.experts.{}.down_proj mixer.experts.down_proj",
    "ffn_up_shexp": "mixer.shared_experts.up_proj",
    "ffn_down_shexp": "mixer.shared_experts.down_proj",
    "ffn_latent_down": "mixer.fc1_latent_proj",
    "ffn_latent_up": "mixer.fc2_latent_proj",
}
_EXPECTED: dict[str, list[object]] = {
    "mlp_hidden_act": ["relu2"],
    "mamba_hidden_act": ["silu"],
    "n_group": [1],
    "expert_group_count": [0, 1],
    "time_step_limit": [[0, math.inf], [0, {"__float__": "Infinity"}]],
    "sliding_window": [0],
}


def trace(checkpoint: Checkpoint) -> Graph:
    t, model, c = Tracer(), Parts(checkpoint, NAMES), checkpoint.config
    for key, values in _EXPECTED.items():
        c.expect(key, *values)
    listed = c.get("layers_block_type")
    blocks = (
        len(listed) if isinstance(listed, list) else c.integer("block_count", "num_hidden_layers")
    )
    layers = blocks - c.integer("nextn_predict_layers", default=0, least=0)
    embedding, head = model.embedding_and_head()

    x = t.embed(embedding)
    for index in range(layers):
        p = model.layer(index)
        t.layer_input(x)
        h, mixer = t.rms_norm(x, p.norm("attn_norm")), _mixer(p)
        x = add_experts(t, p, x, h) if mixer is _experts else t.add(x, mixer(t, p, h))
    graph = t.finish(x, model.norm("output_norm"), head)
    model.check_all_used(spare_layers=range(layers, blocks))  # those predict further tokens
    return graph


def add_experts(t: Tracer, p: Parts, x: Value, h: Value) -> Value:
    """`x` plus what the shared and the routed experts make of `h`."""
    inner = p.integer("expert_shared_feed_forward_length", "moe_shared_expert_intermediate_size")
    x = t.add(x, _mlp(t, p, h, inner, "_shexp"))
    return t.add(x, _experts(t, p, h))


def _mixer(p: Parts) -> Mixer:
    if not p.gguf:
        return p.kind(_MIXERS, "hybrid_override_pattern", "layers_block_type")
    if p.integer("feed_forward_length", least=0):
        return _experts if expert_count(p) else _mlp
    return _attention if p.integer("attention.head_count_kv", least=0) else _mamba


def _attention(t: Tracer, p: Parts, x: Value) -> Value:
    """No RoPE, whatever the settings say. GGUF reorders Q and K alike, which cancels."""
    return attention(t, p, x, None, interleaved=True)


def _mamba(t: Tracer, p: Parts, x: Value) -> Value:
    heads = p.integer("ssm.time_step_rank", "mamba_num_heads")
    groups = p.integer("ssm.group_count", "n_groups", "mamba_n_groups")
    state = p.integer("ssm.state_size", "ssm_state_size")
    dim = p.integer("ssm.inner_size") // heads if p.gguf else p.integer("mamba_head_dim")
    if heads % groups or dim % 16 or state % 32 or not dim or heads * dim // groups % 32:
        raise p.error(
            f"has Mamba layers of {heads} heads of {dim} in {groups} groups with a state of "
            f"{state}, which is not supported"
        )
    inner, channels = heads * dim, heads * dim + 2 * groups * state
    z, xbc, step = p.runs("ssm_in", [inner, channels, heads])
    taps = p.taps("ssm_conv1d", channels, p.integer("ssm.conv_kernel", "conv_kernel"))
    biased = p.has("ssm_conv1d.bias") if p.gguf else p.config.get("use_conv_bias") is not False
    conv = CausalConv1d(taps, p.vector("ssm_conv1d.bias", channels) if biased else None)
    mixed = t.scan(
        t.conv(t.linear(x, p.weight(xbc)), conv),
        t.linear(x, p.weight(z)),
        t.linear(x, p.weight(step, exact=True), wide=True),
        decay=p.vector("ssm_a", heads, lambda a: a if p.gguf else -np.exp(a)),
        bias=p.vector("ssm_dt.bias", heads),
        skip=p.vector("ssm_d", heads),
        groups=groups,
    )
    weight = p.vector("ssm_norm", inner, rows=groups if p.gguf else 1)
    mixed = t.rms_norm(mixed, RMSNorm(weight, p.eps, inner // groups))
    return t.linear(mixed, p.matrix("ssm_out", p.width, inner), wide=True)


def _mlp(t: Tracer, p: Parts, x: Value, inner: int | None = None, suffix: str = "") -> Value:
    inner = inner or p.integer("feed_forward_length", "intermediate_size")
    hidden = t.activate(t.linear(x, p.matrix(f"ffn_up{suffix}", inner, p.width)), "relu2")
    return t.linear(hidden, p.matrix(f"ffn_down{suffix}", p.width, inner), wide=True)


def _experts(t: Tracer, p: Parts, x: Value) -> Value:
    """They work in a narrower, latent space where the model has one."""
    count, inner = expert_count(p), expert_width(p)
    routing = sigmoid_route(t, p, x, eps=1e-20)
    if latent := p.integer("moe_latent_size", default=0, least=0):
        x = t.linear(x, p.matrix("ffn_latent_down", latent, p.width))
    up = p.matrix("ffn_up_exps", count, inner, x.width)
    y = t.experts(x, routing, None, up, p.matrix("ffn_down_exps", count, x.width, inner), "relu2")
    if not latent:
        return y
    return t.linear(t.columns(y, 0, latent), p.matrix("ffn_latent_up", p.width, latent), wide=True)


_MIXERS: dict[object, Mixer] = {
    **dict.fromkeys(("M", "mamba", "linear_attention"), _mamba),
    **dict.fromkeys(("*", "attention", "full_attention"), _attention),
    **dict.fromkeys(("-", "mlp"), _mlp),
    **dict.fromkeys(("E", "moe"), _experts),
}
