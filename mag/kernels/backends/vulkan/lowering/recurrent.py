"""Convolutions, the delta rule and the selective scan."""

from __future__ import annotations

from typing import Any

from mag.errors import MagError
from mag.kernels.backends.vulkan.lowering.rows import rowwise
from mag.kernels.backends.vulkan.site import (
    CANDIDATES,
    LOWERINGS,
    MOST_THREADS,
    Abilities,
    Address,
    Piece,
    ShaderSite,
    cdiv,
)
from mag.kernels.ir import ops
from mag.kernels.ir.control import VERIFY_TOKENS
from mag.kernels.ir.graph import Shape
from mag.kernels.ir.ops.expression import ACTIVATIONS, read, sigmoid
from mag.kernels.ir.weights import KvType
from mag.kernels.runtime.step import Config

_LANES = 8  # as in `state.slang`
_MOST_STATE = 64 * MOST_THREADS  # numbers that a workgroup holds in registers
Recurrence = ops.GatedDeltaRule | ops.SelectiveScan


@CANDIDATES.register(ops.GatedDeltaRule, ops.SelectiveScan)
def _candidates(op: Recurrence, shape: Shape, kv: KvType, abilities: Abilities) -> list[Config]:
    """`ahead` is the tokens whose inputs are on their way."""
    by_column: list[Config] = [{}, {"threads": 64}, *abilities.subgroups]
    if shape.tokens > VERIFY_TOKENS:
        return [*by_column, {"ahead": 2}, {"ahead": 4}]
    if isinstance(op, ops.GatedDeltaRule) and shape.tokens == 1:
        small = op.value_dim <= MOST_THREADS and op.key_dim * op.value_dim <= _MOST_STATE
        if small and op.norm.run == op.norm.weight.size == op.value_dim:
            return [{"by_head": 1}, *by_column]
    return by_column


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
    rule = {"alpha": op.alpha, "beta": op.beta, "KEY_HEADS": op.key_heads, "TILED": op.tiled}
    if site.config.get("by_head"):
        return _delta_token(op, site, Piece(given=rule))
    plain = site.value(op.out, wide=True)
    _recur("delta", op, site, op.qkv, y=plain, **rule)
    gate = sigmoid(op.z) if op.sigmoid_gate else ACTIVATIONS["silu"](read(op.z))
    closing = ops.Formula.of(op.out.width, op.norm.of(read(plain)) * gate)
    rowwise(ops.RowWise((op.out,), closing), site)


def _delta_token(op: ops.GatedDeltaRule, site: ShaderSite, rule: Piece) -> None:
    conv: dict[str, Any] = {"taps": None}
    if op.conv:
        conv = {"taps": op.conv.weight, "rings": Address(site.frame.states[op.conv])}
        conv |= {"TAPS": op.conv.weight.shape[1], "RING": ops.CONV_RING}
    site.launch(
        "delta_token",
        (op.heads, site.shape.sessions),
        MOST_THREADS,
        *_recurrence(op, site),
        rule,
        **conv,
        y=op.out,
        x=op.qkv,
        z=op.z,
        norm=op.norm.weight,
        eps=float(op.norm.eps),
        SIGMOID=op.sigmoid_gate,
    )


@LOWERINGS.register(ops.SelectiveScan)
def _scan(op: ops.SelectiveScan, site: ShaderSite) -> None:
    _recur(
        "scan", op, site, op.xbc, y=op.out, z=op.z, times=op.step, skip=op.skip, GROUPS=op.groups
    )


def _recur(name: str, op: Recurrence, site: ShaderSite, x: ops.Value, **given: Any) -> None:
    heads, columns, _ = op.states[op.decay]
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
        *_recurrence(op, site),
        mixed=mixed,
        AHEAD=site.config.get("ahead", min(site.shape.tokens, 3)),
        **given,
    )


def _recurrence(op: Recurrence, site: ShaderSite) -> tuple[Piece, Piece]:
    heads, columns, depth = op.states[op.decay]
    if depth % 4:
        raise MagError(f"Vulkan's kernels take no recurrent state of depth {depth}")
    given = {"decay": op.decay, "bias": op.bias, "commits": not site.shape.verify}
    sizes = {"HEADS": heads, "COLUMNS": columns, "DEPTH": depth}
    return site.rows(op.out), Piece(given={**given, **sizes, **_state(site, op.decay)})


def _state(site: ShaderSite, key: Any) -> dict[str, Any]:
    return {
        "states": Address(site.frame.states[key]),
        "slot_offsets": site.frame.slot_offsets,
    }
