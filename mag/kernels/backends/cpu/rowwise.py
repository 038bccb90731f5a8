"""The launches of ops that work on one row at a time."""

from __future__ import annotations

from itertools import accumulate

from mag.kernels.backends.cpu.builder import Builder
from mag.kernels.backends.cpu.records import Record
from mag.kernels.backends.cpu.registry import LOWERINGS
from mag.kernels.ir import ops


@LOWERINGS.register(ops.ActAndMul)
def _act_and_mul(b: Builder, op: ops.ActAndMul) -> list[Record]:
    return [b.launch("ActAndMul", **b.own("out x up activation"), width=op.out.width)]


@LOWERINGS.register(ops.Softcap)
def _softcap(b: Builder, op: ops.Softcap) -> list[Record]:
    return [b.launch("Softcap", **b.own("out x limit"), width=op.out.width)]


@LOWERINGS.register(ops.ResidualAdd)
def _add(b: Builder, op: ops.ResidualAdd) -> list[Record]:
    own = b.own("out residual x gate gain norm scale")
    return [b.launch("ResidualAdd", **own, width=op.out.width)]


@LOWERINGS.register(ops.DynamicConv)
def _dynamic_conv(b: Builder, op: ops.DynamicConv) -> list[Record]:
    own = b.own("out x base change taps groups")
    return [b.launch("DynamicConv", **own, width=op.out.width)]


@LOWERINGS.register(ops.GatherRow)
def _gather_row(b: Builder, op: ops.GatherRow) -> list[Record]:
    row = -1 if op.row is None else op.row
    return [b.launch("GatherRow", **b.own("out x"), width=op.out.width, row=row)]


@LOWERINGS.register(ops.Concat)
def _concat(b: Builder, op: ops.Concat) -> list[Record]:
    places = accumulate((part.count for part in op.parts), initial=0)
    return [
        b.launch(
            "Copy",
            out=b.frame.values[op.out] + 4 * place,
            x=b.frame.values[part.x] + 4 * part.first,
            out_width=op.out.width,
            width=part.x.width,
            count=part.count,
        )
        for part, place in zip(op.parts, places, strict=False)
    ]
