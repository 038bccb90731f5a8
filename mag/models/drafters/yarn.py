"""YaRN, the RoPE scaling that some drafters have although their targets do not."""

from __future__ import annotations

import math

import numpy as np

from mag.formats.tensor import Floats, computed
from mag.kernels.ir.weights import Weight
from mag.models import rope
from mag.models.parts import Parts


def rotation(p: Parts, dim: int) -> tuple[Weight, float]:
    """The frequencies, and the scale of the attention scores."""
    c = p.config.overridden("rope_scaling").overridden("rope_parameters")
    if c.get("rope.scaling.type", "rope_type", "type") != "yarn":
        return rope.frequencies(p, dim), dim**-0.5
    c.expect("rope.dimension_count", dim)
    c.expect("partial_rotary_factor", 1)
    base, factor = (
        c.number("rope.freq_base", "rope_theta"),
        c.number("rope.scaling.factor", "factor"),
    )
    trained = c.integer("rope.scaling.original_context_length", "original_max_position_embeddings")
    many = c.number("rope.scaling.yarn_beta_fast", "beta_fast", default=32)
    few = c.number("rope.scaling.yarn_beta_slow", "beta_slow", default=1)
    usual = 1 + 0.1 * math.log(max(factor, 1))
    gain = c.number("rope.scaling.yarn_attn_factor", "attention_factor", default=usual)

    def compute() -> Floats:
        """Pairs that turn many times in the trained length stay; those that turn few are slowed."""
        pairs = np.arange(dim // 2)
        ends = dim / 2 * np.log(trained / (2 * np.pi * np.array([many, few]))) / np.log(base)
        ramp = max(np.floor(ends[0]), 0), min(np.ceil(ends[1]), dim - 1)
        speeds: Floats = base ** (-2 * pairs / dim) * np.interp(pairs, ramp, (1, 1 / factor))
        return speeds

    return computed("rope frequencies", (dim // 2,), compute), gain**2 * dim**-0.5
