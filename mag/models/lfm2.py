"""LFM2 and 2.5, dense and MoE: gated short convolutions, with attention every few layers."""

from __future__ import annotations

from mag.formats import Checkpoint
from mag.kernels.ir.graph import Graph, Tracer
from mag.kernels.ir.ops import CausalConv1d, Value
from mag.models.layers import attention, expert_count, head_dim, mlp, route, routed_experts
from mag.models.parts import HF_NAMES, Parts
from mag.models.rope import Rope

ARCHITECTURES = {"lfm2": "lfm2", "lfm2moe": "lfm2moe", "lfm2_moe": "lfm2moe"}

_HF_NAMES = HF_NAMES | {
    "token_embd_norm": "embedding_norm",
    "attn_norm": "operator_norm",
    "attn_output": "self_attn.out_proj",
    "attn_q_norm": "self_attn.q_layernorm",
    "attn_k_norm": "self_attn.k_layernorm",
    "shortconv.in_proj": "conv.in_proj",
    "shortconv.conv": "conv.conv",
    "shortconv.out_proj": "conv.out_proj",
    "ffn_norm": "ffn_norm",
    "ffn_gate": "feed_forward.w1",
    "ffn_up": "feed_forward.w3",
    "ffn_down": "feed_forward.w2",
    "ffn_gate_inp": "feed_forward.gate",
    "exp_probs_b.bias": "feed_forward.expert_bias",
    "ffn_gate_exps": "feed_forward.experts.{}.w1 feed_forward.experts.gate_proj",
    "ffn_up_exps": "feed_forward.experts.{}.w3 feed_forward.experts.up_proj",
    "ffn_down_exps": "feed_forward.experts.{}.w2 feed_forward.experts.down_proj",
}
_ATTENDS: dict[object, bool] = {"full_attention": True, "conv": False}


def trace(checkpoint: Checkpoint) -> Graph:
    t, model, c = Tracer(), Parts(checkpoint, _HF_NAMES), checkpoint.config
    c.expect("conv_bias", False)
    c.expect("attention.sliding_window", 0)
    c.expect("expert_gating_func", 2)  # GGUF's number for the sigmoid
    dense = c.integer("leading_dense_block_count", "num_dense_layers", default=0, least=0)
    embedding, head = model.embedding_and_head()
    rope = Rope.of(model, head_dim(model), base=1e6)

    x = t.embed(embedding)
    for index in range(c.integer("block_count", "num_hidden_layers")):
        p = model.layer(index)
        t.layer_input(x)
        h = t.rms_norm(x, p.norm("attn_norm"))
        if _attends(p):
            x = t.add(x, attention(t, p, h, rope, head_norms=True))
        else:
            x = t.add(x, _short_conv(t, p, h))
        h = t.rms_norm(x, p.norm("ffn_norm"))
        routed = expert_count(p) and index >= dense
        x = t.add(x, _experts(t, p, h) if routed else mlp(t, p, h, _inner(p)))
    graph = t.finish(x, model.norm("token_embd_norm"), head)  # despite its name, the last norm
    model.check_all_used()
    return graph


def _attends(p: Parts) -> bool:
    if p.gguf:
        return p.integer("attention.head_count_kv", least=0) > 0
    listed = p.config.get("full_attn_idxs")  # older configs have no `layer_types`
    return p.kind(
        _ATTENDS, "layer_types", default=not isinstance(listed, list) or p.index in listed
    )


def _short_conv(t: Tracer, p: Parts, x: Value) -> Value:
    """C * conv(B * x)"""
    b, c, x = (t.linear(x, p.weight(w)) for w in p.runs("shortconv.in_proj", [p.width] * 3))
    taps = p.taps("shortconv.conv", p.width, p.integer("shortconv.l_cache", "conv_L_cache"))
    mixed = t.conv(t.activate(b, "linear", x), CausalConv1d(taps, activation="linear"), gate=c)
    return t.linear(mixed, p.matrix("shortconv.out_proj", p.width, p.width))


def _inner(p: Parts) -> int:
    """A dense model's config.json may state 3/2 of its MLP's width, before rounding."""
    c, stated = p.config, p.integer("feed_forward_length", "block_ff_dim", "intermediate_size")
    if p.gguf or expert_count(p) or c.get("block_auto_adjust_ff_dim") is False:
        return stated
    inner = int(2 * stated // 3 * c.number("block_ffn_dim_multiplier", default=1.0))
    return inner + -inner % c.integer("block_multiple_of", default=256)


def _experts(t: Tracer, p: Parts, x: Value) -> Value:
    biased = p.has("exp_probs_b.bias") if p.gguf else p.config.get("use_expert_bias") is not False
    bias = p.vector("exp_probs_b.bias", expert_count(p)) if biased else None
    scale = p.config.number("expert_weights_scale", "routed_scaling_factor", default=1.0)
    routing = route(t, p, x, score="sigmoid", bias=bias, scale=scale, eps=1e-6)
    return routed_experts(t, p, x, routing)
