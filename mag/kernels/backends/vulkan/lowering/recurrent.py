"""Convolutions, the delta rule and the selective scan."""

from __future__ import annotations

from typing import Any

from mag.errors import MagError
from mag.kernels.backends.vulkan.lowering.rows import rowwise
from mag.kernels.backends.vulkan.site import (
    CANDIDATES,
    LOWERINGS,
    Abilities,
    Address,
    ShaderSite,
    cdiv,
)
from mag.kernels.ir import ops
from mag.kernels.ir.graph import Shape
from mag.kernels.ir.ops.expression import ACTIVATIONS, read, sigmoid
from mag.kernels.ir.weights import KvType
from mag.kernels.runtime.step import Config

_LANES = 8  # as in `recurrence.slang`
Recurrence = ops.GatedDeltaRule | ops.SelectiveScan


@CANDIDATES.register(ops.GatedDeltaRule, ops.SelectiveScan)
def _candidates(op: Recurrence, shape: Shape, kv: KvType, abilities: Abilities) -> list[Config]:
    return [{}, {"threads": 64}, {"threads": 256}, *abilities.subgroups]


@LOWERINGS.register(ops.ShortConv)
def _conv(op: ops.ShortConv, site: ShaderSite) -> None:
    conv, commits, alone = op.conv, not site.shape.verify, site.shape.tokens == 1
    shared = {"x": op.x, **_state(site, conv), "RING": ops.CONV_RING * conv.dilation}
    site.elementwise(
        "conv",
        op.out,
        **shared,
        y=op.out,
        taps=conv.weight,
        bias=conv.bias,
        gate=op.gate,
        CONVOLVE=True,
        SAVE=commits and alone,
        TAPS=conv.weight.shape[1],
        DILATION=conv.dilation,
        SILU=conv.activation == "silu",
    )
    if commits and not alone:
        site.elementwise("conv", op.out, **shared, SAVE=True)


@LOWERINGS.register(ops.GatedDeltaRule)
def _delta(op: ops.GatedDeltaRule, site: ShaderSite) -> None:
    plain = site.value(op.out, wide=True)
    sizes = {"KEY_HEADS": op.key_heads, "TILED": op.tiled}
    _recur("delta", op, site, op.qkv, y=plain, alpha=op.alpha, beta=op.beta, **sizes)
    gate = sigmoid(op.z) if op.sigmoid_gate else ACTIVATIONS["silu"](read(op.z))
    closing = ops.Formula.of(op.out.width, op.norm.of(read(plain)) * gate)
    rowwise(ops.RowWise((op.out,), closing), site)


@LOWERINGS.register(ops.SelectiveScan)
def _scan(op: ops.SelectiveScan, site: ShaderSite) -> None:
    _recur(
        "scan", op, site, op.xbc, y=op.out, z=op.z, times=op.step, skip=op.skip, GROUPS=op.groups
    )


def _recur(name: str, op: Recurrence, site: ShaderSite, x: ops.Value, **given: Any) -> None:
    heads, columns, depth = op.states[op.decay]
    if depth % 4:
        raise MagError(f"Vulkan's kernels take no recurrent state of depth {depth}")
    mixed = site.value(x, wide=True)
    if op.conv:
        _conv(ops.ShortConv(mixed, x, op.conv), site)
    else:
        rowwise(ops.RowWise((mixed,), ops.Formula.of(x.width, read(x))), site)
    threads = site.config.get("threads", 128)
    site.launch(
        name,
        (cdiv(heads * columns * _LANES, threads), site.shape.sessions),
        threads,
        site.rows(op.out),
        mixed=mixed,
        decay=op.decay,
        bias=op.bias,
        commits=not site.shape.verify,
        **_state(site, op.decay),
        HEADS=heads,
        COLUMNS=columns,
        DEPTH=depth,
        **given,
    )


def _state(site: ShaderSite, key: Any) -> dict[str, Any]:
    return {
        "states": Address(site.frame.states[key]),
        "slot_offsets": site.frame.slot_offsets,
    }
