"""What ops share while a step is traced. A value is an array [sessions, tokens or 1, width]."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import mlx.core as mx

from mag.kernels.backends.mlx.metal import MetalKernels
from mag.kernels.ir import ops
from mag.kernels.ir.control import PAGE_TOKENS
from mag.kernels.ir.graph import Shape
from mag.kernels.ir.weights import KvType, Weight


@dataclass(frozen=True)
class MlxModel:
    """What all steps of a graph have in common."""

    kv: KvType
    half: mx.Dtype
    weights: Mapping[Weight, Any]  # a `Matrix`, or a float32 array
    metal: MetalKernels | None


@dataclass(frozen=True)
class Paged:
    """The keys and values from before the step."""

    pools: Mapping[ops.KVCache, mx.array]
    places: mx.array  # [sessions, pages]
    stored: mx.array  # [sessions, 1]: the pools hold the positions below this
    # In a decode step, the records of the step before it, which the pools may not hold yet.
    previous: Mapping[ops.KVCache, mx.array]
    common: mx.array  # [1, pages]: the first of the `places`, where all sessions have the same

    @property
    def skipped(self) -> int:
        """The positions in the `common` pages, which `positions` and `rows` leave out."""
        return self.common.shape[1] * PAGE_TOKENS

    @cached_property
    def positions(self) -> mx.array:
        return mx.arange(self.skipped, self.places.shape[1] * PAGE_TOKENS)[None]

    @cached_property
    def rows(self) -> mx.array:
        """Of a pool, by session and position. What is not stored gets the row of zeros."""
        rows = rows_in(self.places[:, self.common.shape[1] :])
        return mx.where(self.positions < self.stored, rows, -1)


def rows_in(places: mx.array) -> mx.array:
    return (places[:, :, None] * PAGE_TOKENS + mx.arange(PAGE_TOKENS)).flatten(1)


@dataclass
class MlxStep:
    """The arrays of a step that is being traced."""

    model: MlxModel
    shape: Shape
    start: mx.array  # [sessions, 1], as is `count`
    count: mx.array
    states: dict[object, mx.array]  # see `pools.state_parts`
    values: dict[ops.Value, mx.array]
    tokens: mx.array | None = None
    paged: Paged | None = None
    ahead: int = 0
    shift: mx.array | int = 0  # [sessions, 1]; see `SessionField.SHIFT`
    adapter: mx.array | int = 0  # likewise
    config: Mapping[str, int] = field(default_factory=dict)  # of this op; empty for MLX's own
    # Each cache's new records [sessions, tokens, heads, words] from `start` on, and their end.
    tails: dict[ops.KVCache, mx.array] = field(default_factory=dict)
    ends: dict[ops.KVCache, mx.array] = field(default_factory=dict)

    def __getitem__(self, value: ops.Value) -> mx.array:
        """In float32."""
        return self.values[value].astype(mx.float32)

    def __setitem__(self, value: ops.Value, array: mx.array) -> None:
        self.values[value] = array.astype(self.dtype(value))

    @property
    def positions(self) -> mx.array:
        return self.start + mx.arange(self.ahead, self.ahead + self.shape.tokens)

    def dtype(self, value: ops.Value) -> mx.Dtype:
        return {"half": self.model.half, "float": mx.float32, "index": mx.int32}[value.kind]

    def array(self, weight: Weight) -> mx.array:
        array: mx.array = self.model.weights[weight]
        return array

    def unpadded(self, x: mx.array) -> mx.array:
        """With zeros in the rows of padding, which may hold anything."""
        real = mx.arange(self.shape.tokens) < self.count
        return mx.where(real.reshape(*real.shape, *[1] * (x.ndim - 2)), x, 0)

    def normed(self, x: mx.array, norm: ops.RMSNorm | None) -> mx.array:
        if norm is None:
            return x
        weight, runs = self.array(norm.weight), mx.unflatten(x, -1, (-1, norm.run))
        if weight.size == norm.run:
            return mx.fast.rms_norm(runs, weight, norm.eps).flatten(-2)
        return mx.fast.rms_norm(runs, None, norm.eps).flatten(-2) * weight

    def slide(self, key: object, inputs: mx.array) -> None:
        """Move a state of last inputs on by each session's count. `inputs` begin with it."""
        sessions, kept = self.states[key].shape[:2]
        self.states[key] = inputs[mx.arange(sessions)[:, None], self.count + mx.arange(kept)]


def silu(x: mx.array) -> mx.array:
    return x * mx.sigmoid(x)
