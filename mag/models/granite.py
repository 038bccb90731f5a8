"""Granite 3: the Llama decoder with four multipliers, and routed experts in its MoE models."""

from __future__ import annotations

from mag.formats import Checkpoint
from mag.kernels.ir.graph import Graph
from mag.models.llama import Scales, decoder
from mag.models.parts import HF_NAMES, Parts

ARCHITECTURES = {"granite": "granite", "granitemoe": "granitemoe"}

_HF_NAMES = HF_NAMES | {
    "ffn_gate_inp": "block_sparse_moe.router.layer",
    "ffn_gate_up_exps": "block_sparse_moe.input_linear",
    "ffn_gate_exps": "block_sparse_moe.experts.gate_proj",
    "ffn_up_exps": "block_sparse_moe.experts.up_proj",
    "ffn_down_exps": "block_sparse_moe.output_linear",
}


def trace(checkpoint: Checkpoint) -> Graph:
    c = checkpoint.config
    c.expect("rope.scaling.finetuned", True)  # how GGUF says that a Granite model has no RoPE
    scales = Scales(
        embedding=c.number("embedding_scale", "embedding_multiplier", default=1.0),
        residual=c.number("residual_scale", "residual_multiplier", default=1.0),
        attention=c.number("attention.scale", "attention_multiplier"),
        logits=1 / c.number("logit_scale", "logits_scaling", default=1.0),
    )
    return decoder(Parts(checkpoint, _HF_NAMES), scales)
