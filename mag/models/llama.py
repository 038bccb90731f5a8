"""Llama-style models: attention and a gated MLP in every layer."""

from __future__ import annotations

from dataclasses import dataclass

from mag.formats import Checkpoint
from mag.kernels.graph import Graph, Tracer
from mag.models import rope
from mag.models.layers import SLIDES, AttentionHeads, attention, expert_count, mlp, routed_experts
from mag.models.parts import Parts

ARCHITECTURES = {"llama": "llama", "mistral": "llama"}


@dataclass(frozen=True)
class Scales:
    embedding: float = 1.0
    residual: float = 1.0
    attention: float | None = None  # in place of 1 / sqrt(head width)
    logits: float = 1.0


def trace(checkpoint: Checkpoint) -> Graph:
    c = checkpoint.config
    windowed = checkpoint.format == "gguf" or checkpoint.architecture == "mistral"
    window = c.integer("attention.sliding_window", "sliding_window", default=0, least=0)
    reached = window < c.integer("context_length", "max_position_embeddings")
    return decoder(Parts(checkpoint), Scales(), window=window if windowed and reached else 0)


def decoder(
    model: Parts,
    scales: Scales,
    *,
    head_norms: bool = False,
    interleaved: bool = True,
    window: int = 0,
) -> Graph:
    """`interleaved`: the family's GGUF files reorder the rows of Q and K."""
    t = Tracer()
    embedding, head = model.embedding_and_head()
    frequencies = rope.frequencies(model, AttentionHeads.of(model).dim)
    feed_forward = routed_experts if expert_count(model) else mlp

    x = t.embed(embedding, scales.embedding)
    for index in range(model.config.integer("block_count", "num_hidden_layers")):
        p = model.layer(index)
        t.layer_input(x)
        slides = window and p.kind(SLIDES, "layer_types", default=True)
        mixed = attention(
            t,
            p,
            t.rms_norm(x, p.norm("attn_norm")),
            frequencies,
            scale=scales.attention,
            head_norms=head_norms,
            interleaved=interleaved and p.gguf,
            window=window if slides else 0,
        )
        x = t.add(x, mixed, scale=scales.residual)
        h = t.rms_norm(x, p.norm("ffn_norm"))
        x = t.add(x, feed_forward(t, p, h), scale=scales.residual)
    graph = t.finish(x, model.norm("output_norm"), head, scales.logits)
    model.check_all_used()
    return graph
