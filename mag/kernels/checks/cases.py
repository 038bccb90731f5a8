"""The awkward cases that every backend must get right."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from mag.kernels import ops
from mag.kernels import weights as layouts
from mag.kernels.backend import Backend
from mag.kernels.checks.samples import (
    activated_linear,
    array,
    attention,
    conv,
    delta,
    experts,
    head,
    last_row,
    linear,
    matrix,
    merged_linear,
    residual_linear,
    route,
    routing_linear,
    scaling,
    scan,
    wide,
)
from mag.kernels.executor import load_weights
from mag.kernels.graph import Graph, Shape
from mag.kernels.ops import Value
from mag.kernels.rig import Rig
from mag.kernels.select import rig_type
from mag.kernels.weights import (
    BF16,
    F16,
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
    KvType,
)

Counts = Sequence[Sequence[int]]  # tokens for each session, in each step


@dataclass(frozen=True)
class Case:
    op: ops.Op
    kv: KvType = "f16"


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
    "linear-router": Case(routing_linear(router=True)),
    "linear-beside-top-k": Case(routing_linear(router=False)),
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


def rig_for(backend: Backend[Any], case: Case, shape: Shape, counts: Counts) -> Rig:
    weights = load_weights(backend, Graph((case.op,), wide(32)))
    context = max(map(sum, zip(*counts, strict=True))) + shape.tokens
    rig = rig_type(backend)(backend, [case.op], weights, shape, kv=case.kv, context=context)
    rig.expect(counts)
    return rig


def scripts(backend: Backend[Any], case: Case) -> list[tuple[Shape, Counts]]:
    """(shape, tokens per session in each step), with padding rows and idle sessions."""
    tokens = next(n for n in backend.token_buckets if n >= 128)
    stateful = isinstance(case.op, ops.Attention | ops.Recurrent)
    steps = 6 if stateful else 1
    tentative = Shape(2, backend.verify_buckets[-1], True, True), [[5, 2], [0, 16], [1, 3]]
    if isinstance(case.op, ops.Attention) and case.op.store.window:  # twice round the ring
        around: list[tuple[Shape, Counts]] = [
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
