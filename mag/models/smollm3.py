"""SmolLM3: the Llama decoder, with no RoPE in every fourth layer."""

from __future__ import annotations

from mag.formats import Checkpoint
from mag.kernels.ir.graph import Graph
from mag.models.llama import Scales, decoder
from mag.models.parts import Parts

ARCHITECTURES = {"smollm3": "smollm3"}


def trace(checkpoint: Checkpoint) -> Graph:
    checkpoint.config.expect("use_sliding_window", False)
    return decoder(Parts(checkpoint), Scales(), base=2e6, rotates=_rotates)


def _rotates(p: Parts) -> bool:
    """Despite its name, `no_rope_layers` has a 1 for each layer with RoPE."""
    usual = (p.index + 1) % p.integer("no_rope_layer_interval", default=4) != 0
    return p.kind({1: True, 0: False}, "no_rope_layers", default=usual)
