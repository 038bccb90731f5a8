"""Llama-style models: attention and a gated MLP in every layer."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass

from mag.formats import Checkpoint
from mag.formats.config import Config
from mag.kernels.ir.graph import Graph, Tracer
from mag.models.layers import (
    QKV,
    SLIDES,
    AttentionHeads,
    attention,
    expert_count,
    mlp,
    routed_experts,
)
from mag.models.parts import Parts
from mag.models.rope import Rope

ARCHITECTURES = {"llama": "llama", "mistral": "llama", "idefics3": "smolvlm", "smolvlm": "smolvlm"}
_BIASES = {"attention_bias": (*QKV, "attn_output"), "mlp_bias": ("ffn_gate", "ffn_up", "ffn_down")}


@dataclass(frozen=True)
class Scales:
    """The multipliers by which a family departs from Llama."""

    embedding: float = 1.0
    residual: float = 1.0
    attention: float | None = None  # in place of 1 / sqrt(head width)
    logits: float = 1.0
    temperature: tuple[float, int] | None = None  # of queries: its beta and its period


def trace(checkpoint: Checkpoint) -> Graph:
    windowed = checkpoint.format == "gguf" or checkpoint.architecture == "mistral"
    return decoder(Parts(checkpoint), Scales(), window=window_of(checkpoint.config) * windowed)


def window_of(c: Config) -> int:
    """The sliding window, or 0 if there is none that a session could reach."""
    window = c.integer("attention.sliding_window", "sliding_window", default=0, least=0)
    return window if window < c.integer("context_length", "max_position_embeddings") else 0


def decoder(
    model: Parts,
    scales: Scales,
    *,
    head_norms: bool = False,
    interleaved: bool = True,
    window: int = 0,
    base: float = 1e4,
    biased: Collection[str] = (),
    rotates: Callable[[Parts], bool] = lambda layer: True,
) -> Graph:
    """`interleaved`: the family's GGUF files reorder the rows of Q and K.

    `base`: of RoPE, where the settings give none.
    `biased`: the matrices that have a bias whatever the settings say.
    """
    t = Tracer()
    embedding, head = model.embedding_and_head()
    rope = Rope.of(model, AttentionHeads.of(model).dim, base=base)

    x = t.embed(embedding, scales.embedding)
    for index in range(model.config.integer("block_count", "num_hidden_layers")):
        p = model.layer(index)
        biases = {*biased, *_stated_biases(p)}
        t.layer_input(x)
        slides = window and p.kind(SLIDES, "layer_types", default=True)
        mixed = attention(
            t,
            p,
            t.rms_norm(x, p.norm("attn_norm")),
            rope if rotates(p) else None,
            scale=scales.attention,
            temperature=scales.temperature,
            head_norms=head_norms,
            interleaved=interleaved,
            window=window if slides else 0,
            biased=biases,
        )
        x = t.add(x, mixed, scale=scales.residual)
        h = t.rms_norm(x, p.norm("ffn_norm"))
        y = routed_experts(t, p, h) if expert_count(model) else mlp(t, p, h, biased=biases)
        x = t.add(x, y, scale=scales.residual)
    graph = t.finish(x, model.norm("output_norm"), head, scales.logits)
    model.check_all_used()
    return graph


def _stated_biases(p: Parts) -> list[str]:
    """config.json has a setting for each group of matrices. A GGUF file just holds the tensors."""
    if p.gguf:
        return [name for names in _BIASES.values() for name in names if p.has(f"{name}.bias")]
    for key in _BIASES:
        p.config.expect(key, False, True)
    return [name for key, names in _BIASES.items() if p.config.get(key) for name in names]
