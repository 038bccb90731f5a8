"""Ops with seeded random weights."""

from dataclasses import replace
from typing import Any, Literal

import torch

from mag.kernels import ops
from mag.kernels.ops import Value
from mag.kernels.planes import Planes, held, quantise
from mag.kernels.weights import (
    F32,
    Q4,
    Q4_K,
    Q5,
    Q6_K,
    Q8,
    Layout,
    Weight,
)

_random = torch.Generator().manual_seed(0)


def array(*shape: int, mean: float = 0.0, spread: float = 1.0) -> Weight:
    return held("array", Planes(F32, mean + spread * torch.randn(shape, generator=_random)))


def matrix(layout: Layout, *shape: int, gain: float = 1.0) -> Weight:
    spread = gain * shape[-1] ** -0.5
    if not (layout.two_level or layout.table):
        return held("matrix", quantise(spread * torch.randn(shape, generator=_random), layout))

    def plane(per: int, low: int, high: int, dtype: torch.dtype) -> torch.Tensor:
        size = (*shape[:-1], shape[-1] // per)
        return torch.randint(low, high, size, generator=_random).to(dtype)

    levels = 2**layout.bits
    codes = plane(1, 0, levels, torch.uint8)
    if layout.table:
        levels = 2 * max(map(abs, layout.table))
    if not layout.two_level:
        scales = plane(layout.group, -100, 100, torch.float32) * spread / (15 * levels)
        return held("matrix", Planes(layout, codes, scales.half()))
    upper = plane(256, 80, 120, torch.float32) * spread / (1300 * levels)
    if not layout.has_minimum:
        scales = plane(layout.group, -128, 128, torch.int8)
        return held("matrix", Planes(layout, codes, scales, None, (upper / 2).half()))
    scales = plane(layout.group, 4, 60, torch.int8)
    minimums = scales + plane(layout.group, -4, 5, torch.int8)
    middle = upper * (levels - 1) / 2
    return held("matrix", Planes(layout, codes, scales, minimums, upper.half(), middle.half()))


def scaling(width: int) -> ops.Scaling:
    return ops.Scaling(array(width, mean=1.0, spread=0.2), 1e-5)


def frequencies(count: int) -> Weight:
    return held("frequencies", Planes(F32, 10000.0 ** -(torch.arange(count) / count)))


def wide(width: int) -> Value:
    return Value(width, "float")


def linear(layout: Layout, rows: int, columns: int) -> ops.Linear:
    return ops.Linear(Value(columns), (ops.Product(Value(rows), matrix(layout, rows, columns)),))


def merged_linear() -> ops.Linear:
    products = (
        ops.Product(wide(12), matrix(F32, 12, 256)),
        ops.Product(Value(96), matrix(Q8, 96, 256), up=matrix(Q4_K, 96, 256), activation="silu"),
        ops.Product(wide(1), matrix(F32, 1, 256)),
        ops.Product(Value(40), matrix(Q6_K, 40, 256), scale=0.5),
    )
    return ops.Linear(wide(256), products, scaling(256), Value(256))


def activated_linear() -> ops.Linear:
    products = (
        ops.Product(Value(40), matrix(Q8, 40, 96), up=matrix(Q4, 40, 96), activation="gelu"),
        ops.Product(Value(24), matrix(Q5, 24, 96), activation="relu2"),
        ops.Product(Value(32), matrix(Q8, 32, 96), up=matrix(Q8, 32, 96)),
    )
    return ops.Linear(Value(96), products)


def residual_linear() -> ops.Linear:
    product = ops.Product(wide(72), matrix(Q8, 72, 96), 0.22, None, wide(72), wide(1))
    return ops.Linear(Value(96), (product,))


def head() -> ops.Linear:
    product = ops.Product(Value(203, "float", True), matrix(Q8, 203, 576), 0.125)
    return ops.Linear(Value(576, "float", True), (product,), scaling(576))


def experts(
    gate: Layout | None,
    up: Layout,
    down: Layout,
    count: int,
    active: int,
    width: int,
    inner: int,
    residual: bool,
    activation: ops.Activation = "silu",
) -> ops.Experts:
    stacks = (
        matrix(gate, count, inner, width) if gate else None,
        matrix(up, count, inner, width),
        matrix(down, count, width, inner),
    )
    ids, weights = Value(active, "index"), wide(active)
    scale, base = (0.22, wide(width)) if residual else (1.0, None)
    return ops.Experts(wide(width), Value(width), ids, weights, *stacks, scale, base, activation)


def attention(
    heads: int, kv_heads: int, dim: int, rotated: int, extras: bool, window: int = 0, **changes: Any
) -> ops.Attention:
    q, k, v = Value(heads * dim), Value(kv_heads * dim), Value(kv_heads * dim)
    more = (scaling(dim), scaling(dim), Value(heads * dim)) if extras else (None, None, None)
    store, turns = ops.Store(kv_heads, dim, window), frequencies(rotated // 2) if rotated else None
    return replace(
        ops.Attention(Value(q.width), q, k, v, store, dim**-0.5, turns, *more), **changes
    )


def route(experts: int, active: int, **options: Any) -> ops.Route:
    return ops.Route(Value(active, "index"), wide(active), wide(experts), **options)


def routing_linear(*, router: bool) -> ops.Linear:
    """The router's own launch, or that of a product beside it."""
    if not router:
        return replace(residual_linear(), route=route(70, 4))
    linear = merged_linear()
    choice = route(12, 3, score="sigmoid", bias=array(12))
    return replace(linear, route=replace(choice, logits=linear.products[0].out))


def conv(width: int, taps: int, gate: Value | None = None, **options: Any) -> ops.Conv:
    filter = ops.Filter(array(width, taps, spread=0.5), **options)
    return ops.Conv(Value(width), Value(width), filter, gate)


def scan(groups: int, heads: int, state_dim: int, head_dim: int, filtered: bool) -> ops.Scan:
    values, width = heads * head_dim, heads * head_dim + 2 * groups * state_dim
    weights = array(heads, mean=-0.5, spread=0.1), array(heads, mean=-2.0), array(heads)
    filter = ops.Filter(array(width, 4, spread=0.5), array(width)) if filtered else None
    inputs = Value(width), Value(values), wide(heads)
    return ops.Scan(wide(values), *inputs, *weights, groups, filter)


def last_row(width: int, kind: Literal["float", "index"] = "float") -> Value:
    return Value(width, kind, True)


def delta(
    key_heads: int, heads: int, key_dim: int, value_dim: int, tiled: bool, filtered: bool
) -> ops.Delta:
    width, values = 2 * key_heads * key_dim + heads * value_dim, heads * value_dim
    inputs = Value(width), Value(values), wide(heads), wide(heads)
    weights = array(heads, mean=-0.5, spread=0.1), array(heads, mean=-2.0), scaling(value_dim)
    filter = ops.Filter(array(width, 4, spread=0.5)) if filtered else None
    return ops.Delta(Value(values), *inputs, *weights, key_heads, tiled, filter)
