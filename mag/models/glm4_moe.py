"""GLM-4.5 to 4.7: half of each head rotates, and a shared expert runs beside sigmoid routing."""

from __future__ import annotations

from collections.abc import Callable

from mag.formats import Checkpoint
from mag.kernels.ir.graph import Graph, Tracer
from mag.kernels.ir.ops import RMSNorm, Value
from mag.models.layers import (
    QKV,
    attention,
    check_sigmoid_routing,
    expert_width,
    head_dim,
    mlp,
    routed_experts,
    sigmoid_route,
)
from mag.models.parts import HF_NAMES, Parts
from mag.models.rope import Rope

ARCHITECTURES = dict.fromkeys(("glm4moe", "glm4_moe"), "glm4moe")

NAMES = HF_NAMES | {
    "post_attention_norm": "post_attention_layernorm",
    "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
    **{f"ffn_{x}_shexp": f"mlp.shared_experts.{x}_proj" for x in ("gate", "up", "down")},
}
_DENSE: dict[object, bool] = {"dense": True, "sparse": False}


def trace(checkpoint: Checkpoint) -> Graph:
    model = Parts(checkpoint, NAMES)
    return decoder(model, layer, rope_of(model))


def decoder(model: Parts, each: Callable[..., Value], rope: Rope) -> Graph:
    """`each` is like `layer`."""
    t, c = Tracer(), model.config
    further = c.integer("nextn_predict_layers", "num_nextn_predict_layers", default=0, least=0)
    layers = c.integer("block_count") - further if model.gguf else c.integer("num_hidden_layers")
    leading = "leading_dense_block_count", "first_k_dense_replace"
    dense = c.integer(*leading, default=0 if model.gguf else 1, least=0)
    check_sigmoid_routing(model)
    embedding, head = model.embedding_and_head()

    x = t.embed(embedding)
    for index in range(layers):
        p = model.layer(index)
        t.layer_input(x)
        x = each(t, p, x, rope, dense=p.kind(_DENSE, "mlp_layer_types", default=index < dense))
    graph = t.finish(x, model.norm("output_norm"), head)
    model.check_all_used(spare_layers=range(layers, layers + further))
    return graph


def rope_of(p: Parts) -> Rope:
    return Rope.of(p, head_dim(p), share=0.5)


def layer(t: Tracer, p: Parts, x: Value, rope: Rope, *, dense: bool) -> Value:
    normed = p.has("attn_q_norm") if p.gguf else bool(p.config.get("use_qk_norm"))
    biased = p.has("attn_q.bias") if p.gguf else p.config.get("attention_bias")
    h = t.rms_norm(x, p.norm("attn_norm"))
    x = t.add(x, attention(t, p, h, rope, head_norms=normed, biased=QKV if biased else ()))
    return feed_forward(t, p, x, p.norm("post_attention_norm"), dense=dense)


def feed_forward(
    t: Tracer, p: Parts, x: Value, norm: RMSNorm, *, dense: bool, scale: float = 1.0
) -> Value:
    """A layer's second half, from the residual stream to the residual stream.

    `scale`: of the routed experts, where the settings give none.
    """
    h = t.rms_norm(x, norm)
    if dense:
        return t.add(x, mlp(t, p, h))
    if shared := p.integer("expert_shared_count", "n_shared_experts", default=1, least=0):
        x = t.add(x, mlp(t, p, h, shared * expert_width(p), "_shexp"))
    return t.add(x, routed_experts(t, p, h, sigmoid_route(t, p, h, scale=scale)))
