"""Gemma 4's assistant: a few narrow layers whose queries read the target's keys and values."""

from __future__ import annotations

import functools

from mag.formats import Checkpoint
from mag.kernels.ir.graph import Graph, Tracer
from mag.kernels.ir.ops import KVCache, Value
from mag.kernels.ir.weights import Weight
from mag.models import gemma4, rope
from mag.models.drafters.chain import chained
from mag.models.drafters.target import TargetModel
from mag.models.layers import AttentionHeads, mlp
from mag.models.parts import Parts

_HF_NAMES = gemma4.NAMES | {
    "nextn.pre_projection": "pre_projection",
    "nextn.post_projection": "post_projection",
}


def trace(target: TargetModel, checkpoint: Checkpoint) -> Graph:
    """Every pass stands at the position of the last sampled token, and sees those before it."""
    model = target.parts(checkpoint, _HF_NAMES, "embedding_length_out", "backbone_hidden_size")
    model.config.expect("hidden_activation", "gelu_pytorch_tanh")

    @functools.cache
    def frequencies(dim: int, sliding: bool) -> Weight:
        return rope.of_kind(model, dim, sliding=sliding)

    def attend(t: Tracer, p: Parts, x: Value) -> Value:
        sliding = gemma4.is_sliding(p)
        heads = gemma4.heads_of(p, slides=sliding)
        mixed = t.attention(
            t.linear(x, p.matrix("attn_q", heads.queries * heads.dim, p.width)),
            *(None, None),
            kv_cache=_store(target, p, heads, sliding),
            scale=1.0,
            frequencies=frequencies(heads.dim, sliding),
            q_norm=p.norm("attn_q_norm", heads.dim),
            sight="past",
        )
        return t.linear(mixed, p.matrix("attn_output", p.width, mixed.width), wide=True)

    def guess(t: Tracer, token: Value, hidden: Value) -> tuple[Value, Value]:
        inward = model.matrix("nextn.pre_projection", model.width, 2 * target.width)
        x = t.linear(t.concat(token, hidden), inward, wide=True)
        for index in range(model.config.integer("block_count", "num_hidden_layers")):
            p = model.layer(index)
            y = attend(t, p, t.rms_norm(x, p.norm("attn_norm")))
            x = t.add(x, t.rms_norm(y, p.norm("post_attention_norm"), wide=True))
            y = mlp(t, p, t.rms_norm(x, p.norm("ffn_norm")), activation="gelu", wide=True)
            y = t.rms_norm(y, p.norm("post_ffw_norm"), wide=True)
            x = t.add(x, y, gain=p.vector("layer_output_scale", 1))
        h = t.rms_norm(x, model.norm("output_norm"))
        outward = model.matrix("nextn.post_projection", target.width, model.width)
        return t.linear(h, model.embedding_and_head()[1], wide=True), t.linear(h, outward)

    graph = chained(target, guess)
    model.skip("masked_embd_centroids", "masked_embd_ordering")  # a shortcut to the same logits
    model.check_all_used()
    return graph


def _store(target: TargetModel, p: Parts, heads: AttentionHeads, sliding: bool) -> KVCache:
    """That of the target's last layer of this kind."""
    alike = [kv_cache for kv_cache in target.graph.kv_caches if bool(kv_cache.window) == sliding]
    if not alike or (alike[-1].heads, alike[-1].head_dim) != (heads.keys, heads.dim):
        kind = "sliding" if sliding else "global"
        raise target.misfit(p, f"{heads.keys} KV heads of {heads.dim} in its {kind} layers")
    return alike[-1]
