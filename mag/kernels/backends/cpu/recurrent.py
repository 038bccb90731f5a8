"""The launches of convolutions, the delta rule and the selective scan."""

from __future__ import annotations

from mag.errors import MagError
from mag.kernels.backends.cpu.builder import Builder
from mag.kernels.backends.cpu.records import Record
from mag.kernels.backends.cpu.registry import LOWERINGS
from mag.kernels.ir import ops


@LOWERINGS.register(ops.ShortConv)
def _short_conv(b: Builder, op: ops.ShortConv) -> list[Record]:
    return [_conv(b, op.out, op.x, op.conv, op.gate)]


@LOWERINGS.register(ops.GatedDeltaRule)
def _delta(b: Builder, op: ops.GatedDeltaRule) -> list[Record]:
    before, qkv = _recurrence(b, op.qkv, op.conv, op.key_dim, op.value_dim)
    own = b.own("out z alpha beta decay bias norm")
    sizes = b.own("heads key_heads key_dim value_dim tiled sigmoid_gate")
    return [*before, b.launch("GatedDeltaRule", qkv=qkv, **own, **sizes, **b.state(op.decay))]


@LOWERINGS.register(ops.SelectiveScan)
def _scan(b: Builder, op: ops.SelectiveScan) -> list[Record]:
    before, xbc = _recurrence(b, op.xbc, op.conv, op.state_dim, op.head_dim)
    own = b.own("out z step decay bias skip heads groups state_dim head_dim")
    return [*before, b.launch("SelectiveScan", xbc=xbc, **own, **b.state(op.decay))]


def _conv(
    b: Builder, out: ops.Value | int, x: ops.Value, conv: ops.CausalConv1d, gate: ops.Value | None
) -> Record:
    width, taps = conv.weight.shape
    own = {"weight": conv.weight, "bias": conv.bias, "silu": conv.activation == "silu"}
    sizes = {"width": width, "taps": taps, "dilation": conv.dilation}
    return b.launch("ShortConv", out=out, x=x, gate=gate, **sizes, **own, **b.state(conv))


def _recurrence(
    b: Builder, x: ops.Value, conv: ops.CausalConv1d | None, depth: int, width: int
) -> tuple[list[Record], ops.Value | int]:
    """What readies `x` for heads whose state is `depth` x `width`, and where they find it."""
    if depth % 4 or width % b.isa.lanes:
        raise MagError(
            f"the CPU kernels cannot run recurrent heads of {depth} x {width}: "
            f"they take multiples of 4 x {b.isa.lanes}"
        )
    if conv is None:
        return [], x
    convolved = b.floats(x.width)
    return [_conv(b, convolved, x, conv, None)], convolved
