"""Qwen3-Next and Qwen3-Coder-Next: Qwen3.5's layers, with DeltaNet's inputs stored otherwise."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import numpy.typing as npt

from mag.formats import Checkpoint
from mag.kernels.ir.graph import Graph
from mag.models import qwen35
from mag.models.parts import Parts
from mag.models.qwen35 import DeltaNetHeads, DeltaNetInputs

ARCHITECTURES = dict.fromkeys(("qwen3next", "qwen3_next"), "qwen3next")

_NAMES = qwen35.NAMES | {"ssm_in": "linear_attn.in_proj_qkvz", "ssm_ba": "linear_attn.in_proj_ba"}


def trace(checkpoint: Checkpoint) -> Graph:
    checkpoint.config.expect("decoder_sparse_step", 1)
    checkpoint.config.expect("mlp_only_layers", [])
    return qwen35.decoder(Parts(checkpoint, _NAMES), _delta_inputs)


def _delta_inputs(p: Parts, heads: DeltaNetHeads) -> DeltaNetInputs:
    """A fused matrix has all the rows of one key head, and then those of the next."""
    each, count = heads.values // heads.keys, heads.channels + heads.width
    if p.gguf and not p.has("ssm_in"):
        qkv, z = p.split("attn_qkv_gate", {"attn_qkv": heads.channels, "attn_gate": heads.width})
        rows, gates = _fused_rows(heads)
        qkv, z = p.elsewhere(qkv, "ssm_in", count, rows), p.elsewhere(z, "ssm_in", count, gates)
    else:
        qkv, z = map(p.tensor("ssm_in", count, p.width).take, _fused_rows(heads))
        if not p.gguf:
            qkv = p.elsewhere(qkv, "attn_qkv", heads.channels)
            z = p.elsewhere(z, "attn_gate", heads.width)
    both = p.tensor("ssm_ba", 2 * heads.values, p.width)
    beta, alpha = map(both.take, _by_key_head(heads, [each, each]))
    return DeltaNetInputs(qkv, z, beta, alpha, retiled=False)


def _fused_rows(heads: DeltaNetHeads) -> tuple[npt.NDArray[np.intp], npt.NDArray[np.intp]]:
    """Those of q, k and v, and those of the gate. Call it once a tensor has confirmed `heads`."""
    *parts, gates = _by_key_head(heads, [heads.key_dim] * 2 + [heads.width // heads.keys] * 2)
    return np.concatenate(parts), gates


def _by_key_head(heads: DeltaNetHeads, sizes: Sequence[int]) -> list[npt.NDArray[np.intp]]:
    """The rows of each part, of which every key head has so many."""
    rows = np.arange(heads.keys * sum(sizes)).reshape(heads.keys, -1)
    return [part.ravel() for part in np.split(rows, np.cumsum(sizes[:-1]), axis=1)]
