"""YaRN: RoPE for a context that is longer than the one a model first learned on."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from mag.formats.config import Config
from mag.formats.tensor import Floats

_ORIGINAL = "original_max_position_embeddings"


@dataclass(frozen=True)
class Yarn:
    """Pairs that turn many times in the original context stay. Those that turn few slow down."""

    factor: float
    original: int  # tokens
    turns: tuple[float, float]  # many and few
    truncate: bool  # whether the ramp between the two begins and ends at whole pairs
    gain: float  # on the rotated dimensions of queries and keys

    @classmethod
    def of(cls, config: Config, *, truncate: bool = True) -> Yarn | None:
        """`None` if the settings ask for another kind of scaling, or for none."""
        c = config.overridden("rope_scaling").overridden("rope_parameters")
        if c.get("rope.scaling.type", "rope_type", "type") != "yarn":
            return None
        for key in ("rope.scaling.yarn_ext_factor", "rope.scaling.extrapolation_factor"):
            c.expect(key, 1, -1)
        for key in ("truncate", "rope.scaling.yarn_truncate"):
            c.expect(key, True, False)
        longest = "context_length", "max_position_embeddings"
        stated = c.integer("rope.scaling.original_context_length", _ORIGINAL, *longest)
        original = config.integer(_ORIGINAL, default=stated)
        ratio = c.integer(*longest, default=original) / original
        factor = c.number("rope.scaling.factor", "factor", default=ratio)
        many = c.number(*_spellings("beta_fast"), default=32)
        few = c.number(*_spellings("beta_slow"), default=1)
        if (stated_truncate := c.get("rope.scaling.yarn_truncate", "truncate")) is not None:
            truncate = bool(stated_truncate)
        return cls(factor, original, (many, few), truncate, _gain(c, factor))

    @property
    def context(self) -> int:
        return min(int(self.original * self.factor), 2**31 - 1)

    def stretch(self, rotated: int, base: float) -> Floats:
        """What each pair's frequency is divided by."""
        ends = np.log(self.original / (2 * np.pi * np.array(self.turns))) / np.log(base)
        first, last = ends * rotated / 2
        if self.truncate:
            first, last = np.floor(first), np.ceil(last)
        first, last = max(first, 0), min(last, rotated - 1)
        ramp = ((np.arange(rotated // 2) - first) / ((last - first) or 1e-3)).clip(0, 1)
        stretch: Floats = 1 / (1 - ramp + ramp / self.factor)
        return stretch


def _spellings(key: str) -> tuple[str, str, str]:
    """Those of llama.cpp, Ollama and transformers."""
    return f"rope.scaling.yarn_{key}", f"rope.scaling.{key}", key


def _gain(c: Config, factor: float) -> float:
    def grown(slope: float) -> float:
        return 1 + 0.1 * slope * math.log(max(factor, 1))

    usual = grown(1)
    above, below = _spellings("mscale"), _spellings("mscale_all_dim")
    if c.get(*above) and c.get(*below):
        usual = grown(c.number(*above)) / grown(c.number(*below))
    elif c.get("rope.scaling.yarn_log_multiplier"):  # llama.cpp keeps only the second
        usual /= grown(c.number("rope.scaling.yarn_log_multiplier"))
    return c.number("rope.scaling.yarn_attn_factor", "attention_factor", default=usual)
