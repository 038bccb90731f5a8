"""Ops that treat each row alone and are bound by bandwidth."""

import triton
import triton.language as tl

from mag.kernels import control, ops
from mag.kernels.triton.common import (
    SESSION_FIELDS,
    await_inputs,
    is_real,
    load_float,
    session_of,
    silu,
    store_float,
    store_sum,
)
from mag.kernels.triton.launch import Pointer, Site, cdiv, covering, packing_of
from mag.kernels.triton.tiles import read_block

TOKEN = tl.constexpr(int(control.SessionField.TOKEN))
_BLOCK = 1024


@triton.jit
def embed(
    out: tl.tensor,
    table: tl.tensor,
    tokens: tl.tensor,
    sessions: tl.tensor,
    batch: tl.tensor,
    step_tokens: tl.tensor,
    scale: tl.tensor,
    ROWS: tl.constexpr,
    P: tl.constexpr,
    BLOCK: tl.constexpr,
    PTX: tl.constexpr,
) -> None:
    row, first = tl.program_id(0), tl.program_id(1) * BLOCK
    slot, count, _ = session_of(batch, row // step_tokens)
    if row % step_tokens < count:
        token = tl.load(tokens + row)
        token = tl.where(token < 0, tl.load(sessions + slot * SESSION_FIELDS + TOKEN), token)
        column = first + tl.arange(0, BLOCK)
        if P.quantised:
            band = read_block(table, token, first, ROWS, 16, BLOCK, P, PTX).to(tl.float32)
            x = tl.sum(tl.where(tl.arange(0, 16)[:, None] == token % 16, band, 0.0), 0)
        else:
            x = load_float(table + token.to(tl.int64) * P.columns + column, column < P.columns)
        tl.store(out + row * P.columns + column, x * scale, column < P.columns)


@triton.jit
def norm_rows(
    out: tl.tensor,
    x: tl.tensor,
    gain: tl.tensor,
    gate: tl.tensor,
    row: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    RUN: tl.constexpr,
    RUNS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One row, as up to RUNS runs of RUN. With a `gate`, the result is times silu(gate)."""
    run, i = tl.arange(0, RUNS)[:, None], tl.arange(0, BLOCK)[None, :]
    at, mask = row * WIDTH + run * RUN + i, (i < RUN) & (run < WIDTH // RUN)
    values = load_float(x + at, mask)
    values *= tl.rsqrt(tl.sum(values * values, 1) / RUN + eps)[:, None]
    values *= load_float(gain + i, i < RUN)
    if gate is not None:
        values *= silu(load_float(gate + at, mask))
    store_float(out + at, values, mask)


@triton.jit
def norm(
    out: tl.tensor,
    x: tl.tensor,
    gain: tl.tensor,
    gate: tl.tensor,
    batch: tl.tensor,
    step_tokens: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    RUN: tl.constexpr,
    RUNS: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    real = is_real(batch, tl.program_id(0), step_tokens)
    await_inputs(EARLY)
    if real:
        norm_rows(out, x, gain, gate, tl.program_id(0), eps, WIDTH, RUN, RUNS, BLOCK)


@triton.jit
def elementwise(
    out: tl.tensor,
    x: tl.tensor,
    silu_of: tl.tensor,
    residual: tl.tensor,
    gate: tl.tensor,
    scale: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    await_inputs(EARLY)
    row, column = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    y = load_float(x + row * WIDTH + column, column < WIDTH) * scale
    if silu_of is not None:
        y *= silu(load_float(silu_of + row * WIDTH + column, column < WIDTH))
    store_sum(out, y, residual, gate, row, column, column < WIDTH, WIDTH)


@triton.jit
def last(
    out: tl.tensor,
    x: tl.tensor,
    batch: tl.tensor,
    step_tokens: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    session, column = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    _, count, _ = session_of(batch, session)
    row = session * step_tokens + tl.maximum(count - 1, 0)
    values = tl.load(x + row * WIDTH + column, column < WIDTH)
    tl.store(out + session * WIDTH + column, values, column < WIDTH)


def lower_embed(op: ops.Embed, site: Site) -> None:
    tables = site.frame.tables
    site.launch(
        embed,
        (site.shape.rows, cdiv(op.out.width, 512)),
        out=op.out,
        table=op.table,
        tokens=tables.tokens,
        sessions=tables.sessions,
        scale=float(op.scale),
        ROWS=op.table.shape[0],
        P=packing_of(op.table),
        BLOCK=512,
    )


def launch_norm(
    site: Site,
    out: ops.Value | Pointer,
    x: ops.Value | Pointer,
    width: int,
    scaling: ops.Scaling,
    *,
    rows: int,
    gate: ops.Value | None = None,
) -> None:
    run = scaling.weight.size
    site.launch(
        norm,
        (rows,),
        warps=4 if width <= 2048 else 8,
        out=out,
        x=x,
        gain=scaling.weight,
        gate=gate,
        step_tokens=rows // site.shape.sessions,
        eps=float(scaling.eps),
        WIDTH=width,
        RUN=run,
        RUNS=covering(width // run),
        BLOCK=covering(run),
    )


def lower_norm(op: ops.Norm, site: Site) -> None:
    launch_norm(site, op.out, op.x, op.x.width, op.scaling, rows=site.shape.rows_of(op.x))


def lower_elementwise(op: ops.Activate | ops.Add, site: Site) -> None:
    if isinstance(op, ops.Add):
        x, silu_of, residual, gate, scale = op.x, None, op.residual, op.gate, op.scale
    else:
        x, silu_of, residual, gate, scale = op.up, op.x, None, None, 1.0
    site.launch(
        elementwise,
        (site.shape.rows_of(op.out), cdiv(op.out.width, _BLOCK)),
        out=op.out,
        x=x,
        silu_of=silu_of,
        residual=residual,
        gate=gate,
        scale=float(scale),
        WIDTH=op.out.width,
        BLOCK=_BLOCK,
    )


def lower_last(op: ops.Last, site: Site) -> None:
    grid = site.shape.sessions, cdiv(op.x.width, _BLOCK)
    site.launch(last, grid, out=op.out, x=op.x, WIDTH=op.x.width, BLOCK=_BLOCK)
