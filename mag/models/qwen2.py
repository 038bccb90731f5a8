"""Qwen2, Qwen2.5 and Qwen2.5-Coder: the Llama decoder with biases on Q, K and V."""

from __future__ import annotations

from mag.formats import Checkpoint
from mag.kernels.ir.graph import Graph
from mag.models.layers import QKV
from mag.models.llama import Scales, decoder
from mag.models.parts import Parts

ARCHITECTURES = {"qwen2": "qwen2"}


def trace(checkpoint: Checkpoint) -> Graph:
    checkpoint.config.expect("use_sliding_window", False)
    return decoder(Parts(checkpoint), Scales(), interleaved=False, biased=QKV)
