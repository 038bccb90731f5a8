"""Ops in which a program takes a block of one row's columns. Bound by bandwidth."""

from typing import Any

import triton
import triton.language as tl

from mag.kernels.backends.triton.core.common import (
    SESSION_FIELDS,
    await_inputs,
    load_float,
    session_of,
    store_float,
    tile_of,
)
from mag.kernels.backends.triton.core.launch import Site, cdiv
from mag.kernels.backends.triton.core.registry import LOWERINGS
from mag.kernels.ir import ops
from mag.kernels.ir.control import SessionField
from mag.kernels.ir.ops.adapter_number import AdapterNumber
from mag.kernels.ir.ops.attention_temperature import AttentionTemperature

_BLOCK = 1024
BLOCK = tl.constexpr(_BLOCK)
_ADAPTER = tl.constexpr(int(SessionField.ADAPTER))


@triton.jit
def _place() -> tl.tuple:
    return tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)


@triton.jit
def temperature(
    out: tl.tensor,
    x: tl.tensor,
    batch: tl.tensor,
    step_tokens: tl.tensor,
    beta: tl.tensor,
    PERIOD: tl.constexpr,
    WIDTH: tl.constexpr,
    PACKED: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    row, column = _place()
    session, token = tile_of(batch, row, step_tokens, 1, PACKED)
    _, count, start = session_of(batch, session)
    periods = (start + token) // PERIOD
    y = load_float(x + row * WIDTH + column, column < WIDTH)
    y *= 1.0 + beta * tl.log(1.0 + periods.to(tl.float32))
    store_float(out + row * WIDTH + column, y, (column < WIDTH) & (token < count))


@triton.jit
def adapter_number(
    out: tl.tensor,
    sessions: tl.tensor,
    batch: tl.tensor,
    step_tokens: tl.tensor,
    PACKED: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    row = tl.program_id(0)
    session, token = tile_of(batch, row, step_tokens, 1, PACKED)
    slot, count, _ = session_of(batch, session)
    number = tl.load(sessions + slot * SESSION_FIELDS + _ADAPTER, token < count, 0)
    tl.store(out + row, number.to(tl.float32), token < count)


@triton.jit
def join_columns(
    out: tl.tensor,
    parts: tl.tuple,  # each: x, its width, its first column, how many, and where they go
    WIDTH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    row, column = _place()
    y = tl.zeros((BLOCK,), tl.float32)
    for i in tl.static_range(len(parts)):
        x, width, first, count, target = parts[i]
        own = column - target
        y += load_float(x + row * width + first + own, (own >= 0) & (own < count))
    store_float(out + row * WIDTH + column, y, column < WIDTH)


@triton.jit
def blend(
    out: tl.tensor,
    x: tl.tensor,
    base: tl.tensor,
    change: tl.tensor,
    step_tokens: tl.tensor,
    TAPS: tl.constexpr,
    GROUPS: tl.constexpr,
    WIDTH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    row, column = _place()
    y = tl.zeros((BLOCK,), tl.float32)
    for back in tl.static_range(TAPS):
        mask = (column < WIDTH) & (back <= row % step_tokens)
        tap = load_float(base + back * WIDTH + column, mask)
        tap += load_float(change + (row * TAPS + back) * GROUPS + column // (WIDTH // GROUPS), mask)
        y += tap * load_float(x + (row - back) * WIDTH + column, mask)
    store_float(out + row * WIDTH + column, y, column < WIDTH)


def _grid(site: Site, out: ops.Value) -> tuple[int, int]:
    return site.shape.rows_of(out), cdiv(out.width, _BLOCK)


@LOWERINGS.register(AttentionTemperature)
def lower_temperature(op: AttentionTemperature, site: Site) -> None:
    grid, beta, width = _grid(site, op.out), float(op.beta), op.out.width
    site.launch(temperature, grid, out=op.out, x=op.x, beta=beta, PERIOD=op.period, WIDTH=width)


@LOWERINGS.register(AdapterNumber)
def lower_adapter_number(op: AdapterNumber, site: Site) -> None:
    site.launch(
        adapter_number, _grid(site, op.out), out=op.out, sessions=site.frame.tables.sessions
    )


@LOWERINGS.register(ops.Concat)
def lower_concat(op: ops.Concat, site: Site) -> None:
    parts = tuple(
        (part.x, part.x.width, part.first, part.count, sum(p.count for p in op.parts[:i]))
        for i, part in enumerate(op.parts)
    )
    site.launch(join_columns, _grid(site, op.out), out=op.out, parts=parts, WIDTH=op.out.width)


@LOWERINGS.register(ops.DynamicConv)
def lower_dynamic_conv(op: ops.DynamicConv, site: Site) -> None:
    own: dict[str, Any] = {"out": op.out, "x": op.x, "base": op.base, "change": op.change}
    grid = _grid(site, op.out)
    site.launch(blend, grid, TAPS=op.taps, GROUPS=op.groups, WIDTH=op.out.width, **own)
