"""MiniMax-M2: queries and keys are normalised across all their heads, and routing is by sigmoid."""

from __future__ import annotations

from mag.formats import Checkpoint
from mag.kernels.ir.graph import Graph, Tracer
from mag.kernels.ir.ops import KVCache, Value
from mag.models.layers import (
    AttentionHeads,
    check_sigmoid_routing,
    head_dim,
    routed_experts,
    sigmoid_route,
)
from mag.models.parts import HF_NAMES, Parts
from mag.models.rope import Rope

ARCHITECTURES = dict.fromkeys(("minimax-m2", "minimax_m2"), "minimax_m2")

_NAMES = HF_NAMES | {
    "ffn_gate_inp": "block_sparse_moe.gate",
    "exp_probs_b.bias": "block_sparse_moe.e_score_correction_bias",
    "ffn_gate_exps": "block_sparse_moe.experts.{}.w1",
    "ffn_up_exps": "block_sparse_moe.experts.{}.w3",
    "ffn_down_exps": "block_sparse_moe.experts.{}.w2",
}


def trace(checkpoint: Checkpoint) -> Graph:
    t, model, c = Tracer(), Parts(checkpoint, _NAMES), checkpoint.config
    check_sigmoid_routing(model)
    embedding, head = model.embedding_and_head()
    dim = head_dim(model)
    rope = Rope.of(model, dim, share=c.integer("rotary_dim", default=dim) / dim, base=5e6)

    x = t.embed(embedding)
    for index in range(c.integer("block_count", "num_hidden_layers")):
        p = model.layer(index)
        t.layer_input(x)
        x = t.add(x, _attention(t, p, t.rms_norm(x, p.norm("attn_norm")), rope))
        h = t.rms_norm(x, p.norm("ffn_norm"))
        x = t.add(x, routed_experts(t, p, h, sigmoid_route(t, p, h)))
    graph = t.finish(x, model.norm("output_norm"), head)
    model.check_all_used()
    return graph


def _attention(t: Tracer, p: Parts, x: Value, rope: Rope) -> Value:
    heads = AttentionHeads.of(p)
    q, k, v = (t.linear(x, p.weight(matrix)) for matrix in p.split("attn_qkv", heads.rows))
    mixed = t.attention(
        t.rms_norm(q, p.norm("attn_q_norm", q.width, times=rope.query_gains(heads.queries))),
        t.rms_norm(k, p.norm("attn_k_norm", k.width)),
        v,
        kv_cache=KVCache(heads.keys, heads.dim),
        scale=heads.dim**-0.5,
        frequencies=rope.frequencies,
    )
    return t.linear(mixed, p.matrix("attn_output", p.width, q.width))
