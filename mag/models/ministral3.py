"""Ministral 3, Devstral 2 and Mistral Small 3: the Llama decoder, with queries scaled at depth."""

from __future__ import annotations

from mag.formats import Checkpoint
from mag.kernels.ir.graph import Graph
from mag.models.llama import Scales, decoder, window_of
from mag.models.parts import Parts

ARCHITECTURES = dict.fromkeys(("mistral3", "ministral3"), "ministral3")

_BETA = "attention.temperature_scale", "rope.scaling_beta", "llama_4_scaling_beta"
_PERIOD = "rope.scaling.original_context_length", "original_max_position_embeddings"


def trace(checkpoint: Checkpoint) -> Graph:
    c = checkpoint.config.overridden("rope_scaling").overridden("rope_parameters")
    c.number("rope.freq_base", "rope_theta")  # transformers' default would bring YaRN with it
    temperature = (c.number(*_BETA), c.integer(*_PERIOD)) if c.get(*_BETA) else None
    return decoder(Parts(checkpoint), Scales(temperature=temperature), window=window_of(c))
