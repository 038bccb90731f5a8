"""The multi-token prediction head of Qwen3.5 and Nemotron: one more layer, with KV of its own."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from mag.errors import MagError
from mag.formats import Checkpoint
from mag.kernels.ir.graph import Graph, Tracer
from mag.kernels.ir.ops import Value
from mag.models import nemotron, qwen35
from mag.models.drafters.chain import chained
from mag.models.drafters.target import TargetModel, joined_product
from mag.models.layers import attention
from mag.models.parts import Parts


def _within(layer: int, names: Mapping[str, str], *starts: str) -> dict[str, str]:
    """Those of a family's names that start so, as the head's layer spells them."""
    return {
        name: " ".join(f"mtp.layers.{layer}.{spelling}" for spelling in spellings.split())
        for name, spellings in names.items()
        if name.startswith(starts)
    }


_QWEN_NAMES = _within(0, qwen35.NAMES, "attn_", "post_", "ffn_") | {
    "nextn.enorm": "mtp.pre_fc_norm_embedding",
    "nextn.hnorm": "mtp.pre_fc_norm_hidden",
    "nextn.eh_proj": "mtp.fc",
    "nextn.shared_head_norm": "mtp.norm",
}
_NEMOTRON_NAMES = {
    **_within(0, nemotron.NAMES, "attn_"),
    **_within(1, nemotron.NAMES, "ffn_", "exp_"),
    **{f"nextn.{name}": f"mtp.layers.0.{name}" for name in ("enorm", "hnorm", "eh_proj")},
    "post_attention_norm": "mtp.layers.1.norm",
    "nextn.shared_head_norm": "mtp.layers.1.final_layernorm",
}


def trace(target: TargetModel, checkpoint: Checkpoint) -> Graph:
    """`checkpoint` is the target's own, or a GGUF file with the head alone."""
    qwen = checkpoint.architecture in qwen35.ARCHITECTURES
    if not qwen and checkpoint.architecture not in nemotron.ARCHITECTURES:
        raise MagError(f"{checkpoint.path} has an MTP head of a kind that is not supported")
    p = _head(target, checkpoint, _QWEN_NAMES if qwen else _NEMOTRON_NAMES)
    norm = qwen35.norm if qwen else Parts.norm
    table, head = (
        p.table(name, p.width) if p.has(name) else None
        for name in ("nextn.embed_tokens", "nextn.shared_head_head")
    )

    def guess(t: Tracer, token: Value, hidden: Value) -> tuple[Value, Value]:
        both = t.rms_norm(token, norm(p, "nextn.enorm")), t.rms_norm(hidden, norm(p, "nextn.hnorm"))
        x = joined_product(t, p, p.tensor("nextn.eh_proj", p.width, 2 * p.width), both)
        h = t.rms_norm(x, norm(p, "attn_norm"))
        if qwen:
            x = t.add(x, qwen35.gated_attention(t, p, h, qwen35.rope_of(p)))
            x = qwen35.feed_forward(t, p, x)
        else:
            x = t.add(x, attention(t, p, h, None))
            x = nemotron.add_experts(t, p, x, t.rms_norm(x, norm(p, "post_attention_norm")))
        h = t.rms_norm(x, norm(p, "nextn.shared_head_norm"))
        return t.linear(h, head or target.landmarks.head, wide=True), h

    graph = chained(target, guess, table)
    p.check_all_used()
    return graph


def _head(target: TargetModel, checkpoint: Checkpoint, hf_names: Mapping[str, str]) -> Parts:
    """Its tensors alone. In GGUF it is the block after the model's last."""
    c, gguf = checkpoint.config, checkpoint.format == "gguf"
    layers = c.integer("block_count") - c.integer("nextn_predict_layers") if gguf else target.layers
    starts = f"blk.{layers}." if gguf else ("mtp.", "model.mtp.")
    own = {name: tensor for name, tensor in checkpoint.tensors.items() if name.startswith(starts)}
    p = target.parts(replace(checkpoint, tensors=own), hf_names)
    target.check(p, "{} layers", layers, target.layers)
    return p.layer(layers) if gguf else p
