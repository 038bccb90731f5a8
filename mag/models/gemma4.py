"""Gemma 4: sliding and global attention, shared KV, per-layer inputs, and experts beside an MLP.

What a sub-layer gives out is large until its norm, so it is kept `wide`.
"""

from __future__ import annotations

from itertools import islice

import numpy as np

from mag.formats import Checkpoint
from mag.formats.tensor import computed
from mag.kernels.ir.graph import Graph, Tracer
from mag.kernels.ir.ops import KVCache, RMSNorm, Value
from mag.kernels.ir.weights import Weight
from mag.models import rope
from mag.models.layers import SLIDES, AttentionHeads, expert_count, mlp, route, routed_experts
from mag.models.parts import HF_NAMES, Parts

ARCHITECTURES = dict.fromkeys(
    ("gemma4", "gemma4_text", "gemma4_unified", "gemma4_unified_text"), "gemma4"
)

NAMES = HF_NAMES | {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
    "layer_output_scale": "layer_scalar",
    "per_layer_token_embd": "embed_tokens_per_layer",
    "per_layer_model_proj": "per_layer_model_projection",
    "per_layer_proj_norm": "per_layer_projection_norm",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    "ffn_gate_inp": "router.proj",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    "ffn_gate_up_exps": "experts.gate_up_proj",
    "ffn_gate_exps": "experts.gate_proj",
    "ffn_up_exps": "experts.up_proj",
    "ffn_down_exps": "experts.down_proj",
}


def trace(checkpoint: Checkpoint) -> Graph:
    t, model, c = Tracer(), Parts(checkpoint, NAMES), checkpoint.config
    c.expect("hidden_activation", "gelu_pytorch_tanh")
    c.expect("use_bidirectional_attention", "vision", False)
    layers = c.integer("block_count", "num_hidden_layers")
    sharing = c.integer("attention.shared_kv_layers", "num_kv_shared_layers", default=0, least=0)
    keys = "embedding_length_per_layer_input", "hidden_size_per_layer_input"
    own_width = c.integer(*keys, default=0, least=0)
    embedding, head = model.embedding_and_head()
    attention = _Attention(t, model)

    x = t.embed(embedding, model.width**0.5)
    own_inputs = _per_layer_inputs(t, model, x, layers, own_width) if own_width else None
    for index in range(layers):
        p, shares = model.layer(index), index >= layers - sharing
        t.layer_input(x)
        y = attention(p, t.rms_norm(x, p.norm("attn_norm")), shares=shares)
        x = t.add(x, t.rms_norm(y, p.norm("post_attention_norm"), wide=True))
        y, norm = _feed_forward(t, p, x, shares=shares), p.norm("post_ffw_norm")
        if own_inputs:
            x = t.add(x, t.rms_norm(y, norm, wide=True))
            gate = t.linear(t.columns(x, 0, p.width), p.matrix("inp_gate", own_width, p.width))
            h = t.activate(gate, "gelu", t.columns(own_inputs, index * own_width, own_width))
            y = t.linear(h, p.matrix("proj", p.width, own_width), wide=True)
            norm = p.norm("post_norm")
        x = t.add(x, t.rms_norm(y, norm, wide=True), gain=p.vector("layer_output_scale", 1))
    capped = c.get("final_logit_softcapping")
    softcap = c.number("final_logit_softcapping") if capped else 0.0
    graph = t.finish(x, model.norm("output_norm"), head, softcap=softcap)
    model.check_all_used()
    return graph


def _per_layer_inputs(t: Tracer, p: Parts, x: Value, layers: int, width: int) -> Value:
    """All layers' side by side: (a token's own row + a projection of its embedding) / sqrt(2)."""
    projection = p.matrix("per_layer_model_proj", layers * width, p.width)
    norm = RMSNorm(p.vector("per_layer_proj_norm", width, lambda w: w * 0.5**0.5), p.eps)
    projected = t.rms_norm(
        t.linear(t.columns(x, 0, p.width), projection, scale=p.width**-0.5), norm
    )
    rows = t.embed(p.table("per_layer_token_embd", layers * width), (width / 2) ** 0.5)
    return t.add(rows, projected)


class _Attention:
    """A layer that `shares` reads the keys and values of the last one of its kind that did not."""

    def __init__(self, t: Tracer, model: Parts) -> None:
        self._t, self._model = t, model
        self._stores: dict[bool, KVCache] = {}  # by whether the layer slides
        self._frequencies: dict[tuple[bool, int], Weight] = {}

    def __call__(self, p: Parts, x: Value, *, shares: bool) -> Value:
        t, slides = self._t, is_sliding(p)
        heads = heads_of(p, slides=slides)
        if (slides, heads.dim) not in self._frequencies:
            found = rope.of_kind(self._model, heads.dim, sliding=slides)
            self._frequencies[slides, heads.dim] = found

        # Without a matrix of their own, the values are the keys before their norm and rotation.
        own = p.has("attn_v") if p.gguf else slides or not p.config.get("attention_k_eq_v")
        stored = 3 if p.has("attn_qkv") else 1 if shares else 2 + own
        wq, *others = p.split("attn_qkv", dict(islice(heads.rows.items(), stored)))
        q, k, v = t.linear(x, p.weight(wq)), None, None
        if shares:
            p.skip("attn_k", "attn_v", "attn_k_norm")
            kv_cache = self._stores.get(slides)
            if not kv_cache or kv_cache.head_dim != heads.dim or heads.queries % kv_cache.heads:
                raise p.error(f"has no earlier layer whose keys layer {p.index} could share")
        else:
            projected = [t.linear(x, p.weight(w)) for w in others]
            ones = computed("ones", (heads.dim,), lambda: np.ones(heads.dim))
            k, v = projected[0], t.rms_norm(projected[-1], RMSNorm(ones, p.eps))
            window = p.integer("attention.sliding_window", "sliding_window") if slides else 0
            kv_cache = self._stores[slides] = KVCache(heads.keys, heads.dim, window)
        mixed = t.attention(
            *(q, k, v),
            kv_cache=kv_cache,
            scale=1.0,
            frequencies=self._frequencies[slides, heads.dim],
            q_norm=p.norm("attn_q_norm", heads.dim),
            k_norm=None if shares else p.norm("attn_k_norm", heads.dim),
        )
        return t.linear(mixed, p.matrix("attn_output", p.width, q.width), wide=True)


def is_sliding(p: Parts) -> bool:
    usual = (p.index + 1) % p.config.integer("sliding_window_pattern", default=6) != 0
    return p.kind(SLIDES, "attention.sliding_window_pattern", "layer_types", default=usual)


def heads_of(p: Parts, *, slides: bool) -> AttentionHeads:
    c = p.config
    if p.gguf:
        return AttentionHeads.of(p, dim=p.integer("attention.key_length" + "_swa" * slides))
    if c.get("per_layer_config") is not None:  # as `save_pretrained` writes them
        own = c.overridden(*(f"per_layer_config.{p.index:0{digits}}" for digits in (1, 2, 3)))
        return AttentionHeads.of(
            p, keys=own.integer("num_key_value_heads"), dim=own.integer("head_dim")
        )
    if slides:
        return AttentionHeads.of(p)
    fewer = c.get("attention_k_eq_v") and c.get("num_global_key_value_heads")
    keys = c.integer("num_global_key_value_heads") if fewer else None
    return AttentionHeads.of(p, keys=keys, dim=c.integer("global_head_dim", default=512))


def _feed_forward(t: Tracer, p: Parts, x: Value, *, shares: bool) -> Value:
    inner = p.integer("feed_forward_length", "intermediate_size")
    inner *= 2 if shares and p.config.get("use_double_wide_mlp") else 1
    h = t.rms_norm(x, p.norm("ffn_norm"))
    if not expert_count(p) or p.config.get("enable_moe_block") is False:
        return mlp(t, p, h, inner, activation="gelu", wide=True)
    scale = p.vector("ffn_gate_inp.scale", p.width, lambda w: w * p.width**-0.5)
    folded = p.gguf and not p.has("ffn_down_exps.scale")  # into the scales of NVFP4 experts
    gains = None if folded else p.vector("ffn_down_exps.scale", expert_count(p))
    routing = route(t, p, t.rms_norm(x, RMSNorm(scale, p.eps)), gains=gains)
    dense = mlp(t, p, h, inner, activation="gelu", wide=True)  # the experts are chosen beside it
    routed = routed_experts(t, p, t.rms_norm(x, p.norm("pre_ffw_norm_2")), routing, "gelu")
    dense = t.rms_norm(dense, p.norm("post_ffw_norm_1"), wide=True)
    return t.add(dense, t.rms_norm(routed, p.norm("post_ffw_norm_2"), wide=True))
