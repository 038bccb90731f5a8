"""Ops that treat each row alone and are bound by bandwidth."""

import triton
import triton.language as tl

from mag.kernels.backends.triton.core.common import (
    SESSION_FIELDS,
    addends,
    await_inputs,
    first_tile,
    is_real,
    load_float,
    session_of,
    silu,
    store_float,
    tile_of,
)
from mag.kernels.backends.triton.core.launch import Pointer, Site, cdiv, covering, packing_of
from mag.kernels.backends.triton.core.registry import LOWERINGS
from mag.kernels.backends.triton.core.tiles import read_block
from mag.kernels.ir import control, ops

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
    PACKED: tl.constexpr,
    PTX: tl.constexpr,
) -> None:
    row, first = tl.program_id(0), tl.program_id(1) * BLOCK
    session, place = tile_of(batch, row, step_tokens, 1, PACKED)
    slot, count, _ = session_of(batch, session)
    if place < count:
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
    GROUPED: tl.constexpr = False,
) -> None:
    """One row, as up to RUNS runs of RUN. With a `gate`, the result is times silu(gate).

    `gain` spans a run, or if GROUPED, the row.
    """
    run, i = tl.arange(0, RUNS)[:, None], tl.arange(0, BLOCK)[None, :]
    at, mask = row * WIDTH + run * RUN + i, (i < RUN) & (run < WIDTH // RUN)
    values = load_float(x + at, mask)
    values *= tl.rsqrt(tl.sum(values * values, 1) / RUN + eps)[:, None]
    values *= load_float(gain + run * RUN + i, mask) if GROUPED else load_float(gain + i, i < RUN)
    if gate is not None:
        values *= silu(load_float(gate + at, mask))
    store_float(out + at, values, mask)


@triton.jit
def rms_norm(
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
    GROUPED: tl.constexpr,
    PACKED: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    real = is_real(batch, tl.program_id(0), step_tokens, PACKED)
    await_inputs(PDL)
    if real:
        norm_rows(out, x, gain, gate, tl.program_id(0), eps, WIDTH, RUN, RUNS, BLOCK, GROUPED)


@triton.jit
def last(
    out: tl.tensor,
    x: tl.tensor,
    batch: tl.tensor,
    step_tokens: tl.tensor,
    ROW: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PACKED: tl.constexpr,
) -> None:
    session, column = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    place = session_of(batch, session)[1] - 1 if ROW is None else ROW
    row = first_tile(batch, session, step_tokens, 1, PACKED) + place
    values = tl.load(x + row * WIDTH + column, (column < WIDTH) & (place >= 0), 0)
    tl.store(out + session * WIDTH + column, values, column < WIDTH)


@triton.jit
def add_scaled(
    out: tl.tensor,
    x: tl.tensor,
    residual: tl.tensor,
    gate: tl.tensor,
    norm_gain: tl.tensor,
    gain: tl.tensor,
    scale: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """An `ResidualAdd` with a norm before it, a gain after it, or both."""
    row, column = tl.program_id(0), tl.arange(0, BLOCK)
    mask = column < WIDTH
    before = scale if norm_gain is None else scale * load_float(norm_gain + column, mask)
    after = 1.0 if gain is None else tl.load(gain)
    await_inputs(PDL)
    y = load_float(x + row * WIDTH + column, mask)
    base, factor = addends(residual, gate, row, column, mask, WIDTH)
    if norm_gain is not None:
        y *= tl.rsqrt(tl.sum(y * y, 0) / WIDTH + eps)
    store_float(out + row * WIDTH + column, (base + y * before * factor) * after, mask)


@LOWERINGS.register(ops.Embedding)
def lower_embed(op: ops.Embedding, site: Site) -> None:
    tables, rows = site.frame.tables, site.shape.rows_of(op.out)
    site.launch(
        embed,
        (rows, cdiv(op.out.width, 512)),
        out=op.out,
        table=op.table,
        tokens=op.ids or tables.tokens,
        step_tokens=site.tokens_in(rows),
        sessions=tables.sessions,
        scale=float(op.scale),
        ROWS=op.table.shape[0],
        P=packing_of(op.table),
        BLOCK=512,
    )


def normed_input(op: ops.Linear, site: Site, rows: int) -> ops.Value | Pointer:
    """For a product that does not normalise its rows itself."""
    if not op.norm:
        return op.x
    x = op.out_normed or site.temporary("fp16", rows * op.x.width)
    launch_norm(site, x, op.x, op.x.width, op.norm, rows=rows)
    return x


def launch_norm(
    site: Site,
    out: ops.Value | Pointer,
    x: ops.Value | Pointer,
    width: int,
    norm: ops.RMSNorm,
    *,
    rows: int,
    gate: ops.Value | None = None,
) -> None:
    run = norm.run
    site.launch(
        rms_norm,
        (rows,),
        warps=4 if width <= 2048 else 8,
        out=out,
        x=x,
        gain=norm.weight,
        gate=gate,
        step_tokens=site.tokens_in(rows),
        eps=float(norm.eps),
        WIDTH=width,
        RUN=run,
        RUNS=covering(width // run),
        BLOCK=covering(run),
        GROUPED=norm.weight.size > run,
        eager=True,
    )


@LOWERINGS.register(ops.Norm)
def lower_norm(op: ops.Norm, site: Site) -> None:
    launch_norm(site, op.out, op.x, op.x.width, op.norm, rows=site.shape.rows_of(op.x))


def lower_add(op: ops.ResidualAdd, site: Site) -> None:
    width = op.out.width
    site.launch(
        add_scaled,
        (site.shape.rows_of(op.out),),
        warps=4 if width <= 2048 else 8,
        out=op.out,
        x=op.x,
        residual=op.residual,
        gate=op.gate,
        norm_gain=op.norm.weight if op.norm else None,
        gain=op.gain,
        scale=float(op.scale),
        eps=float(op.norm.eps) if op.norm else 0.0,
        WIDTH=width,
        BLOCK=covering(width),
    )


@LOWERINGS.register(ops.GatherRow)
def lower_last(op: ops.GatherRow, site: Site) -> None:
    """Where every token is a last one, it is a copy."""
    grid, copies = (site.shape.rows_of(op.out), cdiv(op.x.width, _BLOCK)), site.shape.every_token
    own = {"ROW": 0, "step_tokens": 1} if copies and op.row is None else {"ROW": op.row}
    site.launch(last, grid, out=op.out, x=op.x, WIDTH=op.x.width, BLOCK=_BLOCK, **own)
