"""Multi-token prediction heads: one more layer of the model's own kind, with KV of its own."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from types import ModuleType
from typing import NamedTuple

from mag.errors import MagError
from mag.formats import Checkpoint
from mag.kernels.ir.graph import Graph, Tracer
from mag.kernels.ir.ops import RMSNorm, Value
from mag.models import (
    glm4_moe,
    glm4_moe_lite,
    hyper_connections,
    nemotron,
    qwen3_next,
    qwen4,
    qwen35,
)
from mag.models.drafters.chain import chained
from mag.models.drafters.target import TargetModel, joined_product
from mag.models.hyper_connections import Streams, stream_norm
from mag.models.layers import attention
from mag.models.parts import Parts


class MtpHead(NamedTuple):
    """A family's head."""

    names: Mapping[str, str]  # in safetensors
    # From a token's embedding and a hidden state, to the logits' input and the next hidden state.
    guess: Callable[[Tracer, Parts, Value, Value], tuple[Value, Value]]
    numbered: bool = False  # in safetensors too, it is the layer after the model's last


def trace(target: TargetModel, checkpoint: Checkpoint) -> Graph:
    """`checkpoint` is the target's own, or a GGUF file with the head alone."""
    kind = next((h for f, h in _HEADS.items() if checkpoint.architecture in f.ARCHITECTURES), None)
    if not kind:
        raise MagError(f"{checkpoint.label} has an MTP head of a kind that is not supported")
    p = _parts(target, checkpoint, kind)
    streams = hyper_connections.stream_count(p) if kind is _HEADS[qwen4] else 1
    target.check(p, "{} residual streams", streams, target.stream_count)
    table, head = (
        p.table(name, p.width) if p.has(name) else None
        for name in ("nextn.embed_tokens", "nextn.shared_head_head")
    )

    def guess(t: Tracer, token: Value, hidden: Value) -> tuple[Value, Value]:
        h, hidden = kind.guess(t, p, token, hidden)
        return t.linear(h, head or target.landmarks.head, wide=True), hidden

    graph = chained(target, guess, table)
    p.check_all_used()
    return graph


def _parts(target: TargetModel, checkpoint: Checkpoint, kind: MtpHead) -> Parts:
    """Its tensors alone. In GGUF it is the block after the model's last."""
    c, gguf = checkpoint.config, checkpoint.format == "gguf"
    layers = c.integer("block_count") - c.integer("nextn_predict_layers") if gguf else target.layers
    numbered = gguf or kind.numbered
    starts = (f"blk.{layers}.", f"model.layers.{layers}.") if numbered else ("mtp.", "model.mtp.")
    own = {name: tensor for name, tensor in checkpoint.tensors.items() if name.startswith(starts)}
    p = target.parts(replace(checkpoint, tensors=own), kind.names)
    target.check(p, "{} layers", layers, target.layers)
    return p.layer(layers) if numbered else p


def _usual(
    layer: Callable[[Tracer, Parts, Value], Value],
    norm: Callable[[Parts, str], RMSNorm],
    t: Tracer,
    p: Parts,
    token: Value,
    hidden: Value,
) -> tuple[Value, Value]:
    both = t.rms_norm(token, norm(p, "nextn.enorm")), t.rms_norm(hidden, norm(p, "nextn.hnorm"))
    x = layer(t, p, joined_product(t, p, p.tensor("nextn.eh_proj", p.width, 2 * p.width), both))
    h = t.rms_norm(x, norm(p, "nextn.shared_head_norm"))
    return h, h


def _qwen(t: Tracer, p: Parts, x: Value) -> Value:
    h = t.rms_norm(x, qwen35.norm(p, "attn_norm"))
    return qwen35.feed_forward(t, p, t.add(x, qwen35.gated_attention(t, p, h, qwen35.rope_of(p))))


def _nemotron(t: Tracer, p: Parts, x: Value) -> Value:
    x = t.add(x, attention(t, p, t.rms_norm(x, p.norm("attn_norm")), None))
    return nemotron.add_experts(t, p, x, t.rms_norm(x, p.norm("post_attention_norm")))


def _glm(family: ModuleType, t: Tracer, p: Parts, x: Value) -> Value:
    out: Value = family.layer(t, p, x, family.rope_of(p), dense=False)
    return out


def _qwen4(t: Tracer, p: Parts, token: Value, hidden: Value) -> tuple[Value, Value]:
    """Each residual stream is joined with the token by itself. The head hands on its streams.

    Passes write no state. So the indexer's key for a block that holds two guesses or more averages
    in some older keys, until the target's step writes it anew.
    """
    if p.gguf:
        both = p.tensor("nextn.eh_proj", p.width, 2 * p.width)
        of_token, of_hidden = (p.weight(both.columns(at, p.width)) for at in (0, p.width))
    else:
        of_token, of_hidden = (p.matrix(f"nextn.{x}_proj", p.width, p.width) for x in "eh")
    own = t.linear(t.rms_norm(token, qwen35.norm(p, "nextn.enorm")), of_token, wide=True)
    normed = t.rms_norm(hidden, stream_norm(p, "nextn.hnorm"))
    each = (t.columns(normed, at, p.width) for at in range(0, hidden.width, p.width))
    streams = Streams(t, t.concat(*(t.add(own, t.linear(x, of_hidden)) for x in each), wide=True))
    streams.add(qwen4.indexed_attention(t, p, streams.read(p, "hc_attn"), qwen35.rope_of(p)))
    streams.add(qwen4.feed_forward(t, p, streams.read(p, "hc_ffn")))
    return streams.read(p, "nextn.hc_head", last=True), streams.raw()


def _within(layer: int, names: Mapping[str, str], *starts: str) -> dict[str, str]:
    """Those of a family's names that start so, as the head's layer spells them."""
    return {
        name: " ".join(f"mtp.layers.{layer}.{spelling}" for spelling in spellings.split())
        for name, spellings in names.items()
        if name.startswith(starts)
    }


_QWEN_NORMS = {"nextn.enorm": "mtp.pre_fc_norm_embedding", "nextn.hnorm": "mtp.pre_fc_norm_hidden"}
_QWEN_NAMES = {
    **_within(0, qwen35.NAMES, "attn_", "post_", "ffn_"),
    **_QWEN_NORMS,
    "nextn.eh_proj": "mtp.fc",
    "nextn.shared_head_norm": "mtp.norm",
}
_QWEN4_NAMES = {
    **_within(0, qwen4.NAMES, "attn_", "ffn_", "hc_", "indexer."),
    **_QWEN_NORMS,
    **hyper_connections.names("nextn.hc_head", "mtp.hyper_connection_mixer"),
    "nextn.e_proj": "mtp.fc_embedding",
    "nextn.h_proj": "mtp.fc_hidden",
}
_NEMOTRON_NAMES = {
    **_within(0, nemotron.NAMES, "attn_"),
    **_within(1, nemotron.NAMES, "ffn_", "exp_"),
    **{f"nextn.{name}": f"mtp.layers.0.{name}" for name in ("enorm", "hnorm", "eh_proj")},
    "post_attention_norm": "mtp.layers.1.norm",
    "nextn.shared_head_norm": "mtp.layers.1.final_layernorm",
}
_GLM_NAMES = {
    **glm4_moe_lite.NAMES,
    **{f"nextn.{name}": name for name in ("enorm", "hnorm", "eh_proj", "embed_tokens")},
    **{f"nextn.shared_head_{name}": f"shared_head.{name}" for name in ("norm", "head")},
}
_HEADS = {
    **dict.fromkeys(
        (qwen35, qwen3_next), MtpHead(_QWEN_NAMES, partial(_usual, _qwen, qwen35.norm))
    ),
    qwen4: MtpHead(_QWEN4_NAMES, _qwen4),
    nemotron: MtpHead(_NEMOTRON_NAMES, partial(_usual, _nemotron, Parts.norm)),
    **{
        glm: MtpHead(_GLM_NAMES, partial(_usual, partial(_glm, glm), Parts.norm), numbered=True)
        for glm in (glm4_moe, glm4_moe_lite)
    },
}
