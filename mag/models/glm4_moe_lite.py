"""GLM-4.7-Flash: GLM's experts, with DeepSeek's latent attention.

The cache holds a token's latent and its rotated key. The matrices that would expand a latent into
keys and values multiply the queries and the results in its place.
"""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from mag.formats import Checkpoint
from mag.formats.tensor import Tensor
from mag.kernels.ir.graph import Graph, Tracer
from mag.kernels.ir.ops import Value
from mag.kernels.ir.ops.head_linear import HeadLinear
from mag.kernels.ir.ops.latent_attention import LatentAttention
from mag.kernels.ir.weights import Q8, QuantizedTensor, Weight
from mag.models import glm4_moe
from mag.models.parts import Parts
from mag.models.rope import Rope
from mag.models.yarn import Yarn

if TYPE_CHECKING:
    import torch

ARCHITECTURES = dict.fromkeys(("deepseek2", "glm4_moe_lite"), "glm4moelite")

NAMES = glm4_moe.NAMES | {
    **{f"attn_{x}": f"self_attn.{x}_proj" for x in ("q_a", "q_b", "kv_b")},
    **{f"attn_{x}_a_norm": f"self_attn.{x}_a_layernorm" for x in ("q", "kv")},
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
}
_INNER_EPS = 1e-6  # of the latents' norms, whatever the settings say
_VOCABULARY = 154880


def trace(checkpoint: Checkpoint) -> Graph:
    model, c = Parts(checkpoint, NAMES), checkpoint.config
    # DeepSeek-V2's files have this architecture, and a softmax router that they do not name.
    if model.gguf and not c.get("expert_gating_func") and c.get("vocab_size") != _VOCABULARY:
        raise model.error("has the architecture deepseek2, of which mag runs only GLM-4.7-Flash")
    return glm4_moe.decoder(model, layer, rope_of(model))


def rope_of(p: Parts) -> Rope:
    if Yarn.of(p.config) or p.config.get("attention.temperature_scale"):
        raise p.error("scales the scores of latent attention by position, which is not supported")
    return Rope.of(p, p.integer("rope.dimension_count", "qk_rope_head_dim"))


def layer(t: Tracer, p: Parts, x: Value, rope: Rope, *, dense: bool) -> Value:
    x = t.add(x, _attention(t, p, t.rms_norm(x, p.norm("attn_norm")), rope))
    return glm4_moe.feed_forward(t, p, x, p.norm("ffn_norm"), dense=dense, scale=1.8)


def _attention(t: Tracer, p: Parts, x: Value, rope: Rope) -> Value:
    heads, turned = p.integer("attention.head_count", "num_attention_heads"), rope.head_dim
    latent = p.integer("attention.kv_lora_rank", "kv_lora_rank")
    dim = p.integer("attention.value_length_mla", "v_head_dim")
    plain = p.integer("attention.key_length_mla", "qk_nope_head_dim") - turned * p.gguf
    sizes = plain, turned, latent, dim
    fits = heads <= 32 and latent <= 512 and turned <= 64 and 2 * rope.frequencies.size == turned
    if not fits or any(size <= 0 or size % 32 for size in sizes):
        shape = f"{heads} heads of {plain}+{turned}, values of {dim} and a latent of {latent}"
        raise p.error(f"has latent attention with {shape}, which is not supported")

    def normed(y: Value, name: str) -> Value:
        return t.rms_norm(y, replace(p.norm(name, y.width), eps=_INNER_EPS))

    # The op rotates a head's first numbers, in pairs (i, i + n).
    interleaved = p.config.get("rope_interleave") is not False
    pairs = np.r_[0:turned:2, 1:turned:2] if interleaved else np.arange(turned)
    both = p.tensor("attn_kv_a_mqa", latent + turned, p.width)
    rotated = t.linear(x, p.weight(both.take(latent + pairs)))
    k = t.concat(rotated, normed(t.linear(x, p.weight(both.rows(0, latent))), "attn_kv_a_norm"))
    if rank := p.integer("attention.q_lora_rank", "q_lora_rank", default=0, least=0):
        x = normed(t.linear(x, p.matrix("attn_q_a", rank, p.width)), "attn_q_a_norm")
    queries = p.tensor("attn_q_b" if rank else "attn_q", heads * (plain + turned), x.width)
    order = np.arange(queries.shape[0]).reshape(heads, -1)[:, np.r_[plain + pairs, :plain]]
    if p.gguf and not p.has("attn_kv_b"):
        to_latent = p.matrix("attn_k_b", heads, latent, plain)
        from_latent = p.matrix("attn_v_b", heads, dim, latent)
    else:
        to_latent, from_latent = _halves(
            p, p.tensor("attn_kv_b", heads * (plain + dim), latent), plain, dim
        )
    q = t.record(HeadLinear.of(t.linear(x, p.weight(queries.take(order.ravel()))), to_latent))
    mixed = t.record(LatentAttention.over(q, k, (plain + turned) ** -0.5, rope.frequencies))
    mixed = t.record(HeadLinear.of(mixed, from_latent))
    return t.linear(mixed, p.matrix("attn_output", p.width, heads * dim))


def _halves(p: Parts, both: Tensor, keys: int, values: int) -> tuple[Weight, Weight]:
    """Of a matrix with each head's rows for keys and then for values. The former are transposed."""
    each, stored, usual = keys + values, both.weight(), p.weight(both).layout
    layout, heads = Q8 if usual.quantised else usual, both.shape[0] // each

    def half(*shape: int, of_keys: bool) -> Weight:
        def read(start: int, stop: int, device: torch.device) -> QuantizedTensor:
            from mag.kernels.ir.quantise import quantise

            rows = stored.read(start * each, stop * each, device).dequantise()
            rows = rows.unflatten(0, (-1, each))
            return quantise((rows[:, :keys].mT if of_keys else rows[:, keys:]).contiguous(), layout)

        return Weight(f"{both.name}[{'keys' if of_keys else 'values'}]", shape, layout, read)

    latent = both.shape[1]
    return half(heads, latent, keys, of_keys=True), half(heads, values, latent, of_keys=False)
