"""Ops that work on one row at a time."""

from __future__ import annotations

from mag.kernels.backends.vulkan.formulas import formula
from mag.kernels.backends.vulkan.site import LOWERINGS, MOST_THREADS, ShaderSite, cdiv, power_of_two
from mag.kernels.ir import ops
from mag.kernels.ir.ops.attention_temperature import AttentionTemperature
from mag.kernels.ir.ops.mean_pooling import MeanPooling
from mag.kernels.ir.ops.packed_rotation import PackedRotation
from mag.kernels.ir.ops.streams import AddToStreams, MixStreams

_SPAN = 1024  # columns of a workgroup, where no mean decides that


@LOWERINGS.register(ops.RowWise)
def rowwise(op: ops.RowWise, site: ShaderSite) -> None:
    width = op.result.width
    span = op.formula.code.run or _SPAN
    site.launch(
        "rowwise",
        (cdiv(width, span), site.shape.rows_of(op.result)),
        power_of_two(min(span, width) / 4, 32, MOST_THREADS),
        site.rows(op.result),
        formula("formula", op.formula, width, op.outs),
        SPAN=span,
    )


def copy_columns(
    site: ShaderSite,
    y: ops.Value,
    x: ops.Value,
    count: int,
    *,
    y_first: int = 0,
    x_first: int = 0,
    heads: int = 1,
    beside: bool = False,
) -> None:
    """Of each head, `count` columns from its first ones."""
    site.elementwise(
        "copy_columns",
        y,
        width=heads * count,
        beside=beside,
        count=count,
        **{"y": y, "y_width": y.width, "y_first": y_first, "y_head": y.width // heads},
        **{"x": x, "x_width": x.width, "x_first": x_first, "x_head": x.width // heads},
    )


@LOWERINGS.register(ops.Concat)
def _concat(op: ops.Concat, site: ShaderSite) -> None:
    at = 0
    for part in op.parts:
        copy_columns(
            site, op.out, part.x, part.count, y_first=at, x_first=part.first, beside=at > 0
        )
        at += part.count


@LOWERINGS.register(ops.GatherRow)
def _gather_row(op: ops.GatherRow, site: ShaderSite) -> None:
    chosen = -1 if op.row is None else op.row
    site.elementwise("gather_row", op.out, y=op.out, x=op.x, chosen=chosen)


@LOWERINGS.register(AttentionTemperature)
def _temperature(op: AttentionTemperature, site: ShaderSite) -> None:
    site.elementwise("temperature", op.out, y=op.out, x=op.x, beta=float(op.beta), period=op.period)


@LOWERINGS.register(ops.DynamicConv)
def _dynamic_conv(op: ops.DynamicConv, site: ShaderSite) -> None:
    sizes = {"taps": op.taps, "groups": op.groups}
    site.elementwise(
        "dynamic_conv", op.out, y=op.out, x=op.x, base=op.base, change=op.change, **sizes
    )


@LOWERINGS.register(MixStreams)
def _mix_streams(op: MixStreams, site: ShaderSite) -> None:
    site.elementwise("mix_streams", op.out, y=op.out, x=op.streams, count=op.count)


@LOWERINGS.register(AddToStreams)
def _add_to_streams(op: AddToStreams, site: ShaderSite) -> None:
    inputs = {"streams": op.streams, "x": op.x, "shares": op.shares}
    site.elementwise("add_to_streams", op.out, y=op.out, **inputs, count=op.shares.width)
    if op.norm and op.out_normed:
        rowwise(ops.RowWise((op.out_normed,), ops.RowWise.rms_norm(op.out, op.norm).formula), site)


@LOWERINGS.register(MeanPooling)
def _mean_pooling(op: MeanPooling, site: ShaderSite) -> None:
    site.elementwise("mean_pooling", op.out, y=op.out, x=op.x, positions=op.positions)


@LOWERINGS.register(PackedRotation)
def _packed_rotation(op: PackedRotation, site: ShaderSite) -> None:
    turns = {"positions": op.positions, "frequencies": op.frequencies, "pairs": op.frequencies.size}
    site.elementwise("packed_rotation", op.out, y=op.out, x=op.x, **turns)
