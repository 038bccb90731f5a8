"""Random weights, and the awkward cases that every backend must get right."""

from dataclasses import dataclass, replace

import torch

from mag.kernels import ops
from mag.kernels import weights as layouts
from mag.kernels.executor import load_weights
from mag.kernels.graph import Graph, Shape, Tracer
from mag.kernels.ops import Value
from mag.kernels.planes import Planes, held, quantise
from mag.kernels.select import rig_type
from mag.kernels.weights import (
    BF16,
    F16,
    F32,
    IQ4_NL,
    IQ4_XS,
    MXFP4,
    NVFP4,
    Q3_K,
    Q4,
    Q4_K,
    Q4_MIN,
    Q5,
    Q5_K,
    Q5_MIN,
    Q6_K,
    Q8,
)

_random = torch.Generator().manual_seed(0)


def array(*shape, mean=0.0, spread=1.0):
    return held("array", Planes(F32, mean + spread * torch.randn(shape, generator=_random)))


def matrix(layout, *shape, gain=1.0):
    spread = gain * shape[-1] ** -0.5
    if not (layout.two_level or layout.table):
        return held("matrix", quantise(spread * torch.randn(shape, generator=_random), layout))

    def plane(per, low, high, dtype):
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


def scaling(width):
    return ops.Scaling(array(width, mean=1.0, spread=0.2), 1e-5)


def frequencies(count):
    return held("frequencies", Planes(F32, 10000.0 ** -(torch.arange(count) / count)))


def wide(width):
    return Value(width, "float")


def linear(layout, rows, columns):
    return ops.Linear(Value(columns), (ops.Product(Value(rows), matrix(layout, rows, columns)),))


def merged_linear():
    products = (
        ops.Product(wide(12), matrix(F32, 12, 256)),
        ops.Product(Value(96), matrix(Q8, 96, 256), up=matrix(Q4_K, 96, 256), activation="silu"),
        ops.Product(wide(1), matrix(F32, 1, 256)),
        ops.Product(Value(40), matrix(Q6_K, 40, 256), scale=0.5),
    )
    return ops.Linear(wide(256), products, scaling(256), Value(256))


def activated_linear():
    products = (
        ops.Product(Value(40), matrix(Q8, 40, 96), up=matrix(Q4, 40, 96), activation="gelu"),
        ops.Product(Value(24), matrix(Q5, 24, 96), activation="relu2"),
        ops.Product(Value(32), matrix(Q8, 32, 96), up=matrix(Q8, 32, 96)),
    )
    return ops.Linear(Value(96), products)


def residual_linear():
    product = ops.Product(wide(72), matrix(Q8, 72, 96), 0.22, None, wide(72), wide(1))
    return ops.Linear(Value(96), (product,))


def head():
    product = ops.Product(Value(203, "float", True), matrix(Q8, 203, 576), 0.125)
    return ops.Linear(Value(576, "float", True), (product,), scaling(576))


def experts(gate, up, down, count, active, width, inner, residual, activation="silu"):
    stacks = (
        gate and matrix(gate, count, inner, width),
        matrix(up, count, inner, width),
        matrix(down, count, width, inner),
    )
    routing = Value(active, "index"), wide(active)
    fused = (0.22, wide(width)) if residual else ()
    return ops.Experts(wide(width), Value(width), *routing, *stacks, *fused, activation=activation)


def attention(heads, kv_heads, dim, rotated, extras, window=0, **changes):
    q, k, v = Value(heads * dim), Value(kv_heads * dim), Value(kv_heads * dim)
    more = (scaling(dim), scaling(dim), Value(heads * dim)) if extras else ()
    store, turns = ops.Store(kv_heads, dim, window), frequencies(rotated // 2) if rotated else None
    return replace(
        ops.Attention(Value(q.width), q, k, v, store, dim**-0.5, turns, *more), **changes
    )


def route(experts, active, **options):
    return ops.Route(Value(active, "index"), wide(active), wide(experts), **options)


def conv(width, taps, gate=None, **options):
    filter = ops.Filter(array(width, taps, spread=0.5), **options)
    return ops.Conv(Value(width), Value(width), filter, gate)


def scan(groups, heads, state_dim, head_dim, filtered):
    values, width = heads * head_dim, heads * head_dim + 2 * groups * state_dim
    weights = array(heads, mean=-0.5, spread=0.1), array(heads, mean=-2.0), array(heads)
    filter = ops.Filter(array(width, 4, spread=0.5), array(width)) if filtered else None
    inputs = Value(width), Value(values), wide(heads)
    return ops.Scan(wide(values), *inputs, *weights, groups, filter)


def last_row(width, kind="float"):
    return Value(width, kind, True)


def delta(key_heads, heads, key_dim, value_dim, tiled, filtered):
    width, values = 2 * key_heads * key_dim + heads * value_dim, heads * value_dim
    inputs = Value(width), Value(values), wide(heads), wide(heads)
    weights = array(heads, mean=-0.5, spread=0.1), array(heads, mean=-2.0), scaling(value_dim)
    filter = ops.Filter(array(width, 4, spread=0.5)) if filtered else None
    return ops.Delta(Value(values), *inputs, *weights, key_heads, tiled, filter)


@dataclass(frozen=True)
class Case:
    op: ops.Op
    kv: str = "f16"


CASES = {
    **{
        f"linear-{layout.name}": Case(linear(layout, 75, 768 if layout.two_level else 608))
        for layout in layouts.WEIGHT_LAYOUTS
    },
    **{
        f"embed-{layout.name}": Case(ops.Embed(wide(n), matrix(layout, 37, n), 12.0))
        for layout, n in ((BF16, 96), (Q8, 576), (Q5, 96), (Q4_K, 256), (Q6_K, 768), (IQ4_XS, 256))
    },
    "embed-ids": Case(ops.Embed(last_row(96), matrix(Q8, 37, 96), ids=last_row(1, "index"))),
    "linear-activated": Case(activated_linear()),
    "linear-merged": Case(merged_linear()),
    "linear-residual": Case(residual_linear()),
    "linear-head": Case(head()),
    "norm": Case(ops.Norm(Value(576), wide(576), scaling(576))),
    "norm-heads": Case(ops.Norm(Value(192), Value(192), scaling(64))),
    "norm-groups": Case(ops.Norm(Value(288), wide(288), replace(scaling(288), group=96))),
    "swiglu": Case(ops.Activate(Value(1056), Value(1056), "silu", Value(1056))),
    "geglu": Case(ops.Activate(Value(96), Value(96), "gelu", Value(96))),
    "relu2": Case(ops.Activate(Value(96), Value(96), "relu2")),
    "times": Case(ops.Activate(Value(96), Value(96), "linear", Value(96))),
    "softcap": Case(ops.Softcap(last_row(203), last_row(203), 1.5)),
    "add-scaled": Case(ops.Add(wide(96), wide(96), wide(96), 0.5, None, array(1), scaling(96))),
    "add-gain": Case(ops.Add(wide(96), wide(96), Value(96), gain=array(1))),
    "join": Case(
        ops.Join(Value(160), (ops.Columns(wide(96), 0, 96), ops.Columns(Value(256), 128, 64)))
    ),
    "blend": Case(ops.Blend(Value(96), Value(96), array(2 * 96), Value(2 * 6))),
    "first": Case(ops.Last(last_row(96), wide(96), 0)),
    "pick": Case(ops.Pick(Value(1, "index"), wide(3001))),
    "pick-among": Case(ops.Pick(last_row(1, "index"), last_row(3001), last_row(3001), 16)),
    "add": Case(ops.Add(wide(96), wide(96), Value(96), 0.22, wide(1))),
    "last": Case(ops.Last(Value(96, "float", True), wide(96))),
    "route": Case(route(20, 3)),
    "route-gains": Case(route(20, 3, gains=array(20))),
    "route-sigmoid": Case(route(40, 11, score="sigmoid", bias=array(40), scale=2.5, eps=0.1)),
    "experts-gelu": Case(experts(MXFP4, IQ4_NL, Q5_MIN, 5, 2, 96, 160, True, "gelu")),
    "experts-relu2": Case(experts(None, Q3_K, NVFP4, 6, 3, 256, 96, False, "relu2")),
    "experts-k": Case(experts(Q4_K, Q4_K, Q5_K, 5, 2, 256, 256, True)),
    "experts-mixed": Case(experts(Q4_MIN, F16, Q4, 6, 3, 160, 96, False)),
    "attention-f16": Case(attention(3, 1, 64, 64, False)),
    "attention-k8v8": Case(attention(2, 2, 96, 32, True), "k8v8"),
    "attention-k8v4": Case(attention(8, 2, 64, 16, True), "k8v4"),
    "attention-wide": Case(attention(8, 1, 256, 64, True), "k8v4"),
    "attention-128": Case(attention(6, 2, 128, 128, False), "k8v8"),
    "attention-512": Case(attention(4, 1, 512, 512, True), "k8v4"),
    "attention-unturned": Case(attention(16, 1, 128, 0, False), "k8v4"),
    "attention-shared": Case(attention(4, 2, 64, 64, True, k=None, v=None), "k8v8"),
    "window-f16": Case(attention(3, 1, 64, 64, False, window=3)),
    "window-wide": Case(attention(2, 1, 256, 256, True, window=30), "k8v4"),
    "window-shared": Case(attention(4, 2, 64, 64, True, window=70, k=None, v=None), "k8v4"),
    "sight-step": Case(attention(4, 2, 128, 128, True, sight="step"), "k8v4"),
    "sight-step-window": Case(attention(2, 2, 64, 64, False, window=20, sight="step")),
    "conv": Case(conv(160, 4)),
    "conv-bias": Case(conv(96, 4, bias=array(96))),
    "conv-gated": Case(conv(96, 3, Value(96), activation="linear")),
    "scan": Case(scan(2, 6, 32, 32, False)),
    "scan-wide": Case(scan(1, 2, 128, 64, True)),
    "delta-tiled": Case(delta(2, 6, 32, 32, True, True)),
    "delta-grouped": Case(delta(2, 4, 32, 64, False, False)),
    "delta-wide": Case(delta(1, 2, 128, 128, True, True)),
}


def rig_for(backend, case, shape, counts):
    weights = load_weights(backend, Graph((case.op,), wide(32)))
    context = max(map(sum, zip(*counts, strict=True))) + shape.tokens
    rig = rig_type(backend)(backend, [case.op], weights, shape, kv=case.kv, context=context)
    rig.expect(counts)
    return rig


def scripts(backend, case):
    """(shape, tokens per session in each step), with padding rows and idle sessions."""
    tokens = next(n for n in backend.token_buckets if n >= 128)
    stateful = isinstance(case.op, ops.Attention | ops.Recurrent)
    steps = 6 if stateful else 1
    tentative = Shape(2, backend.verify_buckets[-1], True, True), [[5, 2], [0, 16], [1, 3]]
    if isinstance(case.op, ops.Attention) and case.op.store.window:  # twice round the ring
        around = [
            (Shape(1, tokens), [[100], [128], [3], [90], [70]]),
            (Shape(1, 16, True, True), [[16], [15], [16]] * 5),
        ]
    else:
        around = []
    return [
        *around,
        *([tentative] if stateful else []),
        (Shape(1, 1), [[1]] * steps),
        (Shape(4, 1), [[1, 0, 1], [1, 1, 0], [1, 1, 1]][:steps]),
        (Shape(1, tokens), [[70], [1], [2], [77]][:steps]),
        (Shape(2, backend.token_buckets[0]), [[3, 5], [0, 2], [4, 1]][:steps]),
    ]


def hybrid_graph(vocabulary=300, width=256):
    """One delta-rule layer with routed and shared experts, and one dense attention layer."""
    t = Tracer()

    def project(x, rows, layout=Q8, **options):
        return t.linear(x, matrix(layout, rows, x.width), **options)

    def mlp(x, inner):
        return project(t.activate(project(x, inner), "silu", project(x, inner)), width)

    x = t.embed(matrix(Q8, vocabulary, width, gain=width**0.5))
    h = t.rms_norm(x, scaling(width))
    mixed = t.delta(
        t.conv(project(h, 256), ops.Filter(array(256, 4, spread=0.5))),
        project(h, 128),
        project(h, 4, F32, wide=True),
        project(h, 4, F32, wide=True),
        decay=array(4, mean=-0.5, spread=0.1),
        bias=array(4, mean=-2.0),
        scaling=scaling(32),
        key_heads=2,
        tiled=True,
    )
    x = t.add(x, project(mixed, width))
    h = t.rms_norm(x, scaling(width))
    x = t.add(x, mlp(h, 64), gate=project(h, 1, F32, wide=True))
    stacks = matrix(Q4_K, 4, 64, width), matrix(Q4_K, 4, 64, width), matrix(Q5, 4, width, 64)
    x = t.add(x, t.experts(h, t.route(project(h, 4, F32, wide=True), 2), *stacks))
    h = t.rms_norm(x, scaling(width))
    q, k, v = project(h, 256), project(h, 64), project(h, 64, Q6_K)
    mixed = t.attention(q, k, v, store=ops.Store(1, 64), scale=0.125, frequencies=frequencies(8))
    x = t.add(x, project(mixed, width), scale=0.5)
    x = t.add(x, mlp(t.rms_norm(x, scaling(width)), 96))
    return t.finish(x, scaling(width), matrix(Q8, vocabulary, width, gain=3.0))
