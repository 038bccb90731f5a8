"""Qwen4 and Qwen3.8-Flash-Next: Qwen3.5 with hyper-connections, n-grams and an indexer."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from mag.formats import Checkpoint
from mag.formats.tensor import Tensor, computed
from mag.kernels.ir.graph import Graph, Tracer
from mag.kernels.ir.ops import AppendKV, CausalConv1d, KVCache, Value
from mag.kernels.ir.ops.expression import sigmoid
from mag.kernels.ir.ops.indexer import Indexer
from mag.models import hyper_connections, ngrams, qwen35
from mag.models.hyper_connections import Streams, stream_count
from mag.models.layers import expert_count, mlp, routed_experts
from mag.models.parts import Parts
from mag.models.rope import Rope

ARCHITECTURES = {
    **dict.fromkeys(("qwen4exp", "qwen4_exp", "qwen4_exp_text"), "qwen4exp"),
    **dict.fromkeys(("qwen4_moe", "qwen4_moe_text"), "qwen4moe"),
    **dict.fromkeys(("qwen4", "qwen4_text"), "qwen4"),
}

NAMES = {
    **qwen35.NAMES,
    **ngrams.NAMES,
    **hyper_connections.names("hc_attn", "attn_hyper_connection"),
    **hyper_connections.names("hc_ffn", "mlp_hyper_connection"),
    **hyper_connections.names("output_hc", "hyper_connection_mixer"),
    "indexer.qk_proj": "self_attn.indexer.index_qk_proj",
    **{f"indexer.{x}_norm": f"self_attn.indexer.{x}_layernorm" for x in "qk"},
}
_RECURS = qwen35.RECURS | {"indexed_attention": False}
_MOST_BLOCKS = 4096


def trace(checkpoint: Checkpoint) -> Graph:
    t, model, c = Tracer(), Parts(checkpoint, NAMES), checkpoint.config
    c.expect("attn_output_gate", True)
    c.expect("output_gate_type", "sigmoid", "silu")
    sigmoid_gate = model.gguf or c.get("output_gate_type") == "sigmoid"
    blocks = c.integer("block_count", "num_hidden_layers")
    layers = blocks - c.integer("nextn_predict_layers", default=0, least=0)
    embedding, head = model.embedding_and_head()
    rope = qwen35.rope_of(model)

    embedded, looked_up = t.embed(embedding), ngrams.embeddings(t, model, layers)
    streams = Streams(t, t.concat(*[embedded] * stream_count(model), wide=True))
    for index in range(layers):
        p = model.layer(index)
        if index in looked_up:
            t.layer_input(x := streams.raw())
            streams = Streams(t, ngrams.add_to_streams(t, p, x, looked_up[index]))
        h = streams.read(p, "hc_attn")
        if index not in looked_up:
            t.layer_input(streams.raw())
        if qwen35.recurrent(p, _RECURS):
            streams.add(qwen35.delta_net(t, p, h, qwen35.delta_inputs, sigmoid_gate=sigmoid_gate))
        else:
            streams.add(indexed_attention(t, p, h, rope))
        streams.add(feed_forward(t, p, streams.read(p, "hc_ffn")))
    x = streams.raw()
    h = Streams(t, t.row(x)).read(model, "output_hc", last=True)
    graph = t.graph(x, t.linear(h, head, wide=True), None, head)
    model.check_all_used(spare_layers=range(layers, blocks))  # those predict further tokens
    return graph


def feed_forward(t: Tracer, p: Parts, h: Value) -> Value:
    if not expert_count(p):
        return mlp(t, p, h, wide=True)
    shared, gate = qwen35.shared_expert(t, p, h)
    return t.add(t.compute(sigmoid(gate) * shared, wide=True), routed_experts(t, p, h))


def _indexer_inputs(p: Parts, rows: Mapping[str, int]) -> Iterator[Tensor]:
    """Safetensors have them in one matrix, and GGUF in two."""
    fused, first = "indexer.qk_proj", 0
    for (name, count), matrix in zip(rows.items(), p.split(fused, rows), strict=True):
        if p.gguf:
            yield p.elsewhere(matrix, fused, sum(rows.values()), first + np.arange(count))
        else:
            yield p.elsewhere(matrix, name, count)
        first += count


def indexed_attention(t: Tracer, p: Parts, x: Value, rope: Rope) -> Value:
    p.config.expect("indexer_kv_heads", 1)
    heads = p.integer("attention.indexer.head_count", "indexer_n_heads")
    dim = p.integer("attention.indexer.key_length", "indexer_head_dim")
    budget = p.integer("attention.indexer.top_k", "indexer_budget")
    size = p.integer("attention.compress_ratios", "indexer_compress_ratio")
    fits = size in (2, 4) and budget % size == 0 and budget <= _MOST_BLOCKS * size and heads <= 64
    if not fits or dim % 32 or not 2 * rope.frequencies.size <= dim <= 256:
        raise p.error(
            f"has an indexer with {heads} heads of {dim} that chooses {budget} tokens in blocks "
            f"of {size}, which is not supported"
        )
    rows = {"indexer.q_proj": heads * dim, "indexer.k_proj": dim}
    q, k = (t.linear(x, p.weight(matrix)) for matrix in _indexer_inputs(p, rows))
    average = computed("block average", (dim, size), lambda: np.full((dim, size), 1 / size))
    pooled, keys = (
        t.conv(k, CausalConv1d(average, activation="linear")),
        KVCache(1, dim, pooled=size),
    )
    t.ops.append(
        AppendKV(pooled, None, keys, rope.frequencies, qwen35.norm(p, "indexer.k_norm", dim))
    )
    q_norm = qwen35.norm(p, "indexer.q_norm", dim, replace(rope, head_dim=dim).query_gains())
    chosen = t.record(Indexer.of(q, keys, budget // size, rope.frequencies, q_norm))
    return qwen35.gated_attention(t, p, x, rope, (chosen, size))
