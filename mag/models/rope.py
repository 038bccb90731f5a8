"""The frequencies of rotary position embeddings."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from mag.formats.config import Config
from mag.formats.files import quoted
from mag.formats.tensor import Floats, computed
from mag.kernels.ir.weights import Weight
from mag.models.parts import Parts
from mag.models.yarn import Yarn

_WIDEST_HEAD = 4096  # tables of this size are made before any tensor has confirmed it


@dataclass(frozen=True)
class Rope:
    """How heads of one width are rotated."""

    frequencies: Weight  # radians a position, for each pair
    head_dim: int
    gain: float = 1.0  # on the part of a score that the rotated dimensions make

    @classmethod
    def of(
        cls,
        p: Parts,
        head_dim: int,
        *,
        share: float = 1.0,
        base: float = 1e4,
        truncate: bool = True,
    ) -> Rope:
        """The file overrides `base`, the rotating `share`, and YaRN's `truncate`."""
        c = p.config
        c.expect("rope.scaling.attn_factor", 1)
        share = c.number(*_hf("partial_rotary_factor"), "partial_rotary_factor", default=share)
        rotated = c.integer("rope.dimension_count", default=int(head_dim * share))
        _check(p, rotated, head_dim)
        base = c.number("rope.freq_base", *_hf("rope_theta"), "rope_theta", default=base)
        if yarn := Yarn.of(c, truncate=truncate):
            if base <= 1:
                raise p.error(f"uses YaRN with a RoPE base of {base:g}: it must be over 1")
            stretch = yarn.stretch(rotated, base)
            return cls(_computed(rotated, base, lambda _: stretch), head_dim, yarn.gain**2)
        return cls(_computed(rotated, base, _stretch(p, rotated // 2)), head_dim)

    def query_gains(self, heads: int = 1) -> Floats:
        """The gain, as factors for the weights of a norm on so many query heads."""
        rotated = np.arange(self.head_dim) < 2 * self.frequencies.size
        return np.tile(np.where(rotated, self.gain, 1).astype(np.float32), heads)

    def score_gain(self, p: Parts) -> float:
        """The gain, as a factor for whole scores, where queries have no norm."""
        if self.gain != 1 and 2 * self.frequencies.size < self.head_dim:
            raise p.error("uses YaRN on part of a head that has no norm, which is not supported")
        return self.gain


def of_kind(p: Parts, head_dim: int, *, sliding: bool) -> Weight:
    """Gemma's, which differ between sliding and global layers.

    "Proportional" RoPE spreads its frequencies over the whole head, and stills the slow ones.
    """
    usual_base = 1e4 if sliding else 1e6
    if p.gguf:
        suffix = "_swa" if sliding else ""
        rotated = p.config.integer(f"rope.dimension_count{suffix}", default=head_dim)
        _check(p, rotated, head_dim)
        base = p.config.number(f"rope.freq_base{suffix}", default=usual_base)
        return _computed(rotated, base, (lambda _: 1.0) if sliding else _stretch(p, rotated // 2))
    group = f"rope_parameters.{'sliding' if sliding else 'full'}_attention"
    c = p.config.overridden(group)
    # Gemma's usual settings stand in for an absent group, but not for a key that a group lacks.
    usual = not sliding and p.config.get(group) is None
    if not (sliding or usual):
        c.text("rope_type")
    c.expect("rope_type", "default" if sliding else "proportional")
    c.expect("factor", 1)
    if sliding:
        c.expect("partial_rotary_factor", 1)
    turning = c.number("partial_rotary_factor", default=0.25 if usual else 1) * head_dim // 2
    base = c.number("rope_theta", default=usual_base)
    return _computed(head_dim, base, lambda f: np.where(np.arange(len(f)) < turning, 1, np.inf))


def _check(p: Parts, rotated: int, head_dim: int) -> None:
    if head_dim > _WIDEST_HEAD:
        raise p.error(f"has heads of width {head_dim}: at most {_WIDEST_HEAD} is supported")
    if rotated % 2 or rotated > head_dim:
        raise p.error(f"rotates {rotated} dimensions of heads that have {head_dim}")


def _computed(rotated: int, base: float, stretch: Callable[[Floats], Floats | float]) -> Weight:
    def compute() -> Floats:
        plain: Floats = base ** -(np.arange(0, rotated, 2) / rotated)
        return plain / stretch(plain)

    return computed("rope frequencies", (rotated // 2,), compute)


def _hf(key: str) -> tuple[str, str]:
    return f"rope_parameters.{key}", f"rope_scaling.{key}"


def _stretch(p: Parts, pairs: int) -> Callable[[Floats], Floats | float]:
    """From the plain frequencies to what each is divided by."""
    c = p.config
    linear = "rope.scaling.factor", "rope.scale_linear"  # GGUF need not name the type
    usual = "linear" if c.get(*linear) else "default"
    kind = c.text("rope.scaling.type", *_hf("rope_type"), *_hf("type"), default=usual)
    if kind == "llama3":
        return _llama3(c)
    if kind not in ("default", "none", "linear"):
        raise p.error(f"uses {quoted(kind)} RoPE scaling, which is not supported")
    factor = c.number(*linear, *_hf("factor")) if kind == "linear" else 1.0
    if p.has("rope_freqs"):  # GGUF's form of Llama 3 scaling
        divisors = p.floats("rope_freqs", pairs)
        return lambda _: factor * divisors.floats().ravel()
    return lambda _: factor


def _llama3(c: Config) -> Callable[[Floats], Floats]:
    """Slow pairs are slowed by `factor`, fast ones are left alone, and the rest are blended."""
    factor = c.number(*_hf("factor"))
    low, high = c.number(*_hf("low_freq_factor")), c.number(*_hf("high_freq_factor"))
    trained = c.integer(*_hf("original_max_position_embeddings"))

    def stretch(plain: Floats) -> Floats:
        turns = plain * trained / (2 * np.pi)
        speed: Floats = np.interp(turns, (low, high), (1 / factor, 1))
        return 1 / speed

    return stretch
