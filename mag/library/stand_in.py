"""A catalog model's op graph before its download: its family's own trace, over empty tensors."""

from __future__ import annotations

import math
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from mag.formats import Checkpoint, Quantize
from mag.formats.config import Config
from mag.formats.tensor import ENCODINGS, Encoding, Tensor
from mag.kernels.weights import Layout
from mag.library.catalog import Dimensions, Entry
from mag.models import Model, trace

Shapes = dict[str, tuple[int, ...]]

_DELTA_PERIOD, _TAPS = 4, 4
_FLOAT32 = ("ffn_gate_inp", "ssm_conv1d", "ssm_beta_alpha")


@dataclass(frozen=True)
class _Mixture(Layout):
    """A file mixes types, and its size tells only their mean."""

    mean_bits: float = 0.0

    @property
    def bits_per_weight(self) -> float:
        return self.mean_bits


def stand_in(entry: Entry, quant: str | None, quantize: Quantize) -> tuple[Model, int]:
    """The model cut to one run of its pattern of layers, and how many such runs it has."""
    d = entry.shape
    period = _DELTA_PERIOD if d.delta else 1
    shapes = _shapes(d, period)
    rest = _mixture(d, entry.files[quant]) if quant else ENCODINGS["BF16"]
    tensors = {
        name: Tensor(name, shape, _known(d, name, shape, bool(quant)) or rest, _absent)
        for name, shape in shapes.items()
    }
    path, kept = Path(entry.id), "none" if quant else quantize
    config = Config(path, _settings(d, period))
    checkpoint = Checkpoint(
        path, "gguf", d.family, config, tensors, kept, quant or kept, "", {}, _absent
    )
    return trace(checkpoint), d.layers // period


def _absent(*_: int) -> NoReturn:
    raise LookupError("a stand-in has shapes only")


def _known(d: Dimensions, name: str, shape: tuple[int, ...], gguf: bool) -> Encoding | None:
    """The catalog's MoE files keep everything but their routed experts at 8 bits or more."""
    if len(shape) == 1 or name.endswith(_FLOAT32):
        return ENCODINGS["F32"]
    return ENCODINGS["Q8_0"] if gguf and d.experts and len(shape) == 2 else None


def _mixture(d: Dimensions, file_bytes: int) -> Encoding:
    shapes = _shapes(d, d.layers)
    if d.mtp:
        drafter = _layer(d, recurrent=False) | {"eh_proj": (d.width, 2 * d.width)}
        shapes |= {f"mtp.{name}": shape for name, shape in drafter.items()}
    bits, weights = 8.0 * file_bytes, 0
    for name, shape in shapes.items():
        if known := _known(d, name, shape, gguf=True):
            bits -= math.prod(shape) * known.layout.bits_per_weight
        else:
            weights += math.prod(shape)
    layout = _Mixture("mixed", 8, group=32, mean_bits=bits / weights)
    return Encoding("mixed", layout, 32, round(4 * layout.mean_bits))


def _shapes(d: Dimensions, layers: int) -> Shapes:
    shapes: Shapes = {"token_embd": (d.vocabulary, d.width), "output_norm": (d.width,)}
    if not d.tied:
        shapes["output.weight"] = d.vocabulary, d.width
    for index in range(layers):
        layer = _layer(d, recurrent=bool(d.delta and (index + 1) % _DELTA_PERIOD))
        shapes |= {f"blk.{index}.{name}": shape for name, shape in layer.items()}
    return shapes


def _layer(d: Dimensions, *, recurrent: bool) -> Shapes:
    w, suffix = d.width, "_shexp" if d.experts else ""
    shapes: Shapes = {"attn_norm": (w,), "post_attention_norm" if d.delta else "ffn_norm": (w,)}
    shapes |= _delta(d) if recurrent else _attention(d)
    if d.mlp:
        shapes |= {f"ffn_gate{suffix}": (d.mlp, w), f"ffn_up{suffix}": (d.mlp, w)}
        shapes[f"ffn_down{suffix}"] = w, d.mlp
    if d.experts:
        count, _, inner = d.experts
        shapes |= {"ffn_gate_inp": (count, w), "ffn_gate_up_exps": (count, 2 * inner, w)}
        shapes["ffn_down_exps"] = count, w, inner
        if d.mlp:
            shapes["ffn_gate_inp_shexp"] = (w,)
    return shapes


def _attention(d: Dimensions) -> Shapes:
    heads, kv_heads, dim = d.attention
    rows = (heads * (2 if d.delta else 1) + 2 * kv_heads) * dim  # beside DeltaNet, with a gate
    shapes: Shapes = {"attn_qkv": (rows, d.width), "attn_output": (d.width, heads * dim)}
    if d.family.startswith("qwen"):
        shapes |= {"attn_q_norm": (dim,), "attn_k_norm": (dim,)}
    return shapes


def _delta(d: Dimensions) -> Shapes:
    key_heads, heads, dim = d.delta
    channels = (2 * key_heads + heads) * dim
    return {
        "attn_qkv_gate": (channels + heads * dim, d.width),
        "ssm_beta_alpha": (2 * heads, d.width),
        "ssm_conv1d": (channels, _TAPS),
        "ssm_a": (heads,),
        "ssm_dt.bias": (heads,),
        "ssm_norm": (dim,),
        "ssm_out": (d.width, heads * dim),
    }


def _settings(d: Dimensions, layers: int) -> dict[str, float]:
    settings: dict[str, float] = {
        "block_count": layers,
        "context_length": d.context,
        "vocab_size": d.vocabulary,
        "embedding_length": d.width,
        "feed_forward_length": d.mlp,
        "expert_shared_feed_forward_length": d.mlp,
        "ssm.conv_kernel": _TAPS,
        "attention.layer_norm_rms_epsilon": 1.0,  # these two change no cost
        "attention.scale": 1.0,
    }
    for keys, values in {
        ("attention.head_count", "attention.head_count_kv", "attention.key_length"): d.attention,
        ("expert_count", "expert_used_count", "expert_feed_forward_length"): d.experts,
        ("ssm.group_count", "ssm.time_step_rank", "ssm.state_size"): d.delta,
    }.items():
        settings |= zip(keys, values, strict=False)
    return settings | {"ssm.inner_size": math.prod(d.delta[1:])}
