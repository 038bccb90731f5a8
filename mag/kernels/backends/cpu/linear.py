"""The launches that multiply by weights, and those that ready their inputs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from mag.kernels.backends.cpu import word_linear
from mag.kernels.backends.cpu.builder import Builder
from mag.kernels.backends.cpu.records import Record, array, integers, pointer
from mag.kernels.backends.cpu.registry import CANDIDATES, LOWERINGS, around
from mag.kernels.ir import ops
from mag.kernels.ir.graph import Shape
from mag.kernels.ir.ops.head_linear import HeadLinear
from mag.kernels.ir.weights import Weight
from mag.kernels.runtime.step import Config


@CANDIDATES.register(ops.Linear, ops.Experts)
def _candidates(op: ops.Op, shape: Shape) -> list[Config]:
    if shape.tokens == 1 or op.outputs[0].per_session:
        return around(block=[64], ahead=[6144, 3072, 12288, 1024], pieces=[4, 2, 8, 1])
    return around(block=[64, 32, 16], ahead=[6144], pieces=[8, 4, 16])


@LOWERINGS.register(ops.Linear)
def _linear(b: Builder, op: ops.Linear) -> list[Record]:
    weights = [w for gemm in op.gemms for w in (gemm.weight, gemm.up) if w]
    before, inputs = _prepare(b, op.x, weights, op.prologue, op.outs)
    gemms: list[Record] = []
    in_words: list[Record] = []
    for gemm in op.gemms:
        record = b.record(
            "GEMM",
            out=gemm.out,
            weight=b.matrix(gemm.weight),
            up=b.matrix(gemm.up),
            epilogue=b.formula(gemm.epilogue),
        )
        (in_words if word_linear.suits(b, gemm) else gemms).append(record)
    products = [word_linear.launch(b, inputs["x"], op.x.width, in_words)] if in_words else []
    if gemms:
        listed = {"gemms": pointer(array(gemms)), "count": len(gemms)}
        products.append(b.launch("Linear", tiling=b.tiling, **inputs, **listed))
    after = _route(replace(b, op=op.route), op.route) if op.route else []
    return [*before, *products, *after]


@LOWERINGS.register(HeadLinear)
def _head_linear(b: Builder, op: HeadLinear) -> list[Record]:
    before, inputs = _prepare(b, op.x, [op.weight])
    own = {"weight": b.matrix(op.weight), "heads": op.weight.shape[0]}
    return [*before, b.launch("HeadLinear", **b.own("out passed"), **inputs, **own)]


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
        **b.own("out ids weights bias"),
        activation=b.formula(op.hidden),
        epilogue=b.formula(op.epilogue),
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
    prologue: ops.Formula | None = None,
    kept: Sequence[ops.Value | None] = (),
) -> tuple[list[Record], dict[str, Any]]:
    """What readies the input of products with `weights`, and where they then find it."""
    outs = [b.frame.values[out] if out else b.floats(x.width) for out in kept]
    blocks = b.blocks([weight.layout for weight in weights], x.width)
    inputs = {"x": outs[0] if outs else x, "blocks": blocks}
    formula = prologue and b.formula(prologue)
    launch = b.launch("RowWise", formula=formula, outs=integers(outs), width=x.width, **inputs)
    return [launch] if prologue or blocks else [], inputs
