"""The launches that multiply by weights, and those that ready their inputs."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from mag.kernels.backends.cpu.builder import Builder
from mag.kernels.backends.cpu.records import Record, array, pointer
from mag.kernels.backends.cpu.registry import CANDIDATES, LOWERINGS, around
from mag.kernels.ir import ops
from mag.kernels.ir.graph import Shape
from mag.kernels.ir.weights import Weight
from mag.kernels.runtime.step import Config


@CANDIDATES.register(ops.Linear, ops.Experts)
def _candidates(op: ops.Op, shape: Shape) -> list[Config]:
    if shape.tokens == 1 or op.outputs[0].per_session:
        return around(block=[64], ahead=[6144, 3072, 12288, 1024], pieces=[4, 2, 8, 1])
    return around(block=[64, 32, 16], ahead=[6144], pieces=[8, 4, 16])


@LOWERINGS.register(ops.Norm)
def _norm(b: Builder, op: ops.Norm) -> list[Record]:
    return _prepare(b, op.x, [], op.norm, op.out)[0]


@LOWERINGS.register(ops.Linear)
def _linear(b: Builder, op: ops.Linear) -> list[Record]:
    weights = [w for gemm in op.gemms for w in (gemm.weight, gemm.up) if w]
    before, inputs = _prepare(b, op.x, weights, op.norm, op.out_normed)
    gemms = [
        b.record(
            "GEMM",
            out=gemm.out,
            weight=_biased(b, gemm.weight, gemm.bias),
            up=_biased(b, gemm.up, gemm.up_bias),
            residual=gemm.residual,
            gate=gemm.gate,
            activation=gemm.activation,
            scale=gemm.scale,
        )
        for gemm in op.gemms
    ]
    listed = {"gemms": pointer(array(gemms)), "count": len(gemms)}
    after = _route(replace(b, op=op.route), op.route) if op.route else []
    return [*before, b.launch("Linear", tiling=b.tiling, **inputs, **listed), *after]


def _biased(b: Builder, weight: Weight | None, bias: Weight | None) -> Record | None:
    matrix = b.matrix(weight)
    if matrix and bias:
        matrix.bias = b.frame.weights[bias].data_ptr()
    return matrix


@LOWERINGS.register(ops.TopKRouter)
def _route(b: Builder, op: ops.TopKRouter) -> list[Record]:
    launch = b.launch(
        "TopKRouter",
        **b.own("logits bias gains scale eps"),
        ids=op.out_ids,
        weights=op.out_weights,
        experts=op.logits.width,
        active=op.out_ids.width,
        sigmoid=op.score == "sigmoid",
    )
    return [launch]


@LOWERINGS.register(ops.Experts)
def _experts(b: Builder, op: ops.Experts) -> list[Record]:
    active, inner = op.ids.width, op.up.shape[1]
    before, inputs = _prepare(b, op.x, [w for w in (op.gate, op.up) if w])
    launch = b.launch(
        "Experts",
        **b.own("out ids weights residual scale activation"),
        **inputs,
        tiling=b.tiling,
        weight=b.matrix(op.gate or op.up),
        up=b.matrix(op.gate and op.up),
        down=b.matrix(op.down),
        experts=op.count,
        active=active,
        order=b.floats(active),
        hidden=b.floats(active * inner),
        hidden_blocks=b.blocks([op.down.layout], active * inner),
    )
    return [*before, launch]


def _prepare(
    b: Builder,
    x: ops.Value,
    weights: list[Weight],
    norm: ops.RMSNorm | None = None,
    normed: ops.Value | None = None,
) -> tuple[list[Record], dict[str, Any]]:
    """What readies `x` for products with `weights`, and where they then find it."""
    out = (normed or b.floats(x.width)) if norm else None
    blocks = b.blocks([weight.layout for weight in weights], x.width)
    launch = b.launch("Prepare", out=out, blocks=blocks, x=x, norm=norm, width=x.width)
    return [launch] if out or blocks else [], {"x": out or x, "blocks": blocks}
