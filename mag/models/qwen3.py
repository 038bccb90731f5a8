"""Qwen3, dense and MoE: the Llama decoder with a norm on each query and key head."""

from __future__ import annotations

from mag.formats import Checkpoint
from mag.kernels.ir.graph import Graph
from mag.models.layers import expert_count
from mag.models.llama import Scales, decoder
from mag.models.parts import Parts

ARCHITECTURES = {"qwen3": "qwen3", "qwen3moe": "qwen3moe", "qwen3_moe": "qwen3moe"}


def trace(checkpoint: Checkpoint) -> Graph:
    model, c = Parts(checkpoint), checkpoint.config
    c.expect("use_sliding_window", False)
    c.expect("decoder_sparse_step", 1)
    c.expect("mlp_only_layers", [])
    if expert_count(model) and not model.gguf and c.get("norm_topk_prob") is None:
        raise model.error("does not set norm_topk_prob: only renormalised routing is supported")
    return decoder(model, Scales(), head_norms=True, interleaved=False)
