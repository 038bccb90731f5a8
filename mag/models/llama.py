"""Llama-style models: attention and a gated MLP in every layer."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from mag.formats import Checkpoint
from mag.formats.tensor import Tensor
from mag.kernels.graph import Graph, Tracer
from mag.kernels.ops import Store, Value
from mag.kernels.weights import Weight
from mag.models import rope
from mag.models.layers import Heads, expert_count, mlp, routed_experts
from mag.models.parts import Parts

ARCHITECTURES = {"llama": "llama", "mistral": "llama"}


@dataclass(frozen=True)
class Scales:
    embedding: float = 1.0
    residual: float = 1.0
    attention: float | None = None  # in place of 1 / sqrt(head width)
    logits: float = 1.0


def trace(checkpoint: Checkpoint) -> Graph:
    return decoder(Parts(checkpoint), Scales())


def decoder(
    model: Parts, scales: Scales, *, head_norms: bool = False, interleaved: bool = True
) -> Graph:
    """`interleaved`: the family's GGUF files reorder the rows of Q and K."""
    t = Tracer()
    embedding, head = model.embedding_and_head()
    frequencies = rope.frequencies(model, Heads.of(model).dim)
    feed_forward = routed_experts if expert_count(model) else mlp

    x = t.embed(embedding, scales.embedding)
    for index in range(model.config.integer("block_count", "num_hidden_layers")):
        p = model.layer(index)
        t.layer_input(x)
        h = t.rms_norm(x, p.norm("attn_norm"))
        mixed = _attention(t, p, h, frequencies, scales.attention, head_norms, interleaved)
        x = t.add(x, mixed, scale=scales.residual)
        h = t.rms_norm(x, p.norm("ffn_norm"))
        x = t.add(x, feed_forward(t, p, h), scale=scales.residual)
    graph = t.finish(x, model.norm("output_norm"), head, scales.logits)
    model.check_all_used()
    return graph


def _attention(
    t: Tracer,
    p: Parts,
    x: Value,
    frequencies: Weight,
    scale: float | None,
    norms: bool,
    interleaved: bool,
) -> Value:
    heads = Heads.of(p)
    queries, keys = heads.queries * heads.dim, heads.keys * heads.dim
    q, k, v = p.split("attn_qkv", {"attn_q": queries, "attn_k": keys, "attn_v": keys})
    if p.gguf and interleaved:
        q, k = (_half_split(w, heads.dim, frequencies.size) for w in (q, k))
    mixed = t.attention(
        *(t.linear(x, p.weight(w)) for w in (q, k, v)),
        store=Store(heads.keys, heads.dim),
        scale=scale or heads.dim**-0.5,
        frequencies=frequencies,
        q_scaling=p.norm("attn_q_norm", heads.dim) if norms else None,
        k_scaling=p.norm("attn_k_norm", heads.dim) if norms else None,
    )
    return t.linear(mixed, p.matrix("attn_output", p.width, queries))


def _half_split(matrix: Tensor, dim: int, pairs: int) -> Tensor:
    """GGUF orders a head's rows for rotating (2i, 2i + 1); the op rotates (i, i + pairs)."""
    head = np.r_[0 : 2 * pairs : 2, 1 : 2 * pairs : 2, 2 * pairs : dim]
    return matrix.take(np.arange(matrix.shape[0]).reshape(-1, dim)[:, head].ravel())
