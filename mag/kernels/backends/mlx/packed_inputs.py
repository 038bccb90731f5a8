"""The ops over packed inputs."""

from __future__ import annotations

import mlx.core as mx

from mag.kernels.backends.mlx.registry import LOWERINGS
from mag.kernels.backends.mlx.step import MlxStep
from mag.kernels.ir import ops
from mag.kernels.ir.ops.mean_pooling import MeanPooling
from mag.kernels.ir.ops.packed_attention import PackedAttention
from mag.kernels.ir.ops.packed_inputs import UnpackInputs
from mag.kernels.ir.ops.packed_rotation import PackedRotation

_QUERIES = 1024  # at a time, which bounds a mask and its scores


@LOWERINGS.register(UnpackInputs)
def _unpack(s: MlxStep, op: UnpackInputs) -> None:
    assert s.tokens is not None
    words, rows = s.tokens[..., None], mx.arange(s.shape.tokens)[:, None]
    s[op.out_ids], s[op.out_types] = words // 4, words // 2 % 2
    s[op.out_positions] = rows - mx.cummax(rows * (words % 2), 1)


@LOWERINGS.register(PackedRotation)
def _rotate(s: MlxStep, op: PackedRotation) -> None:
    angles = (s[op.positions] * s.array(op.frequencies))[:, :, None]
    a, b = mx.split(mx.unflatten(s[op.x], -1, (-1, 2 * op.frequencies.size)), 2, -1)
    cos, sin = mx.cos(angles), mx.sin(angles)
    s[op.out] = mx.concatenate([a * cos - b * sin, b * cos + a * sin], -1).flatten(-2)


@LOWERINGS.register(PackedAttention)
def _attend(s: MlxStep, op: PackedAttention) -> None:
    q, k, v = (
        mx.unflatten(s.unpadded(s.values[x]), -1, (-1, op.head_dim)).swapaxes(1, 2)
        for x in (op.q, op.k, op.v)
    )
    starts, rows, parts = _starts(s, op.positions), mx.arange(s.shape.tokens), []
    for first in range(0, s.shape.tokens, _QUERIES):
        own = slice(first, first + _QUERIES)
        seen = slice(own.stop if op.causal else None)
        mask = mx.equal(starts[:, None, own, None], starts[:, None, None, seen])
        if op.causal:
            mask &= rows[seen] <= rows[own, None]
        parts.append(
            mx.fast.scaled_dot_product_attention(
                q[:, :, own], k[:, :, seen], v[:, :, seen], scale=op.scale, mask=mask
            )
        )
    s[op.out] = mx.concatenate(parts, 2).swapaxes(1, 2).flatten(-2)


@LOWERINGS.register(MeanPooling)
def _pool(s: MlxStep, op: MeanPooling) -> None:
    starts, x = _starts(s, op.positions), s.unpadded(s[op.x])
    sessions, rows = mx.arange(len(x))[:, None], mx.arange(s.shape.tokens)
    sums = mx.zeros_like(x).at[sessions, starts].add(x)
    last = mx.not_equal(starts, mx.pad(starts[:, 1:], [(0, 0), (0, 1)], constant_values=-1))
    means = sums[sessions, starts] / (rows + 1 - starts)[..., None]
    s[op.out] = mx.where(last[..., None], means, x)


def _starts(s: MlxStep, positions: ops.Value) -> mx.array:
    """The first row of each row's input. A row of padding is an input by itself."""
    return mx.maximum(mx.arange(s.shape.tokens) - s.unpadded(s.values[positions])[..., 0], 0)
