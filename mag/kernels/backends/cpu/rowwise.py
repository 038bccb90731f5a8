"""The launches of ops that work on one row at a time."""

from __future__ import annotations

from itertools import accumulate

from mag.kernels.backends.cpu.builder import Builder
from mag.kernels.backends.cpu.records import Record, integers
from mag.kernels.backends.cpu.registry import LOWERINGS
from mag.kernels.ir import ops
from mag.kernels.ir.ops.streams import AddToStreams, MixStreams


@LOWERINGS.register(ops.RowWise)
def _row_wise(b: Builder, op: ops.RowWise) -> list[Record]:
    outs = integers([b.frame.values[out] for out in op.outs])
    return [b.launch("RowWise", formula=b.formula(op.formula), outs=outs, width=op.result.width)]


@LOWERINGS.register(MixStreams)
def _mix_streams(b: Builder, op: MixStreams) -> list[Record]:
    return [b.launch("MixStreams", **b.own("out streams count"), width=op.out.width)]


@LOWERINGS.register(AddToStreams)
def _add_to_streams(b: Builder, op: AddToStreams) -> list[Record]:
    own = b.own("out out_normed streams x shares norm")
    return [b.launch("AddToStreams", **own, width=op.x.width, count=op.shares.width)]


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
