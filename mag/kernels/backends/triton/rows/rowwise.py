"""Ops that treat each row alone and are bound by bandwidth."""

from collections.abc import Mapping, Sequence

import triton
import triton.language as tl

from mag.kernels.backends.triton.core.common import (
    SESSION_FIELDS,
    await_inputs,
    first_tile,
    is_real,
    session_of,
    store_float,
    tile_of,
)
from mag.kernels.backends.triton.core.formulas import (
    evaluated,
    joined,
    operands_of,
    read_values,
    read_weights,
)
from mag.kernels.backends.triton.core.launch import Pointer, Site, cdiv, covering, packing_of
from mag.kernels.backends.triton.core.registry import LOWERINGS
from mag.kernels.backends.triton.core.tiles import read_row
from mag.kernels.ir import control, ops
from mag.kernels.ir.ops.expression import ACTIVATIONS, read, sigmoid
from mag.kernels.ir.ops.token_ids import TokenIds

TOKEN = tl.constexpr(int(control.SessionField.TOKEN))
_BLOCK = 1024


@triton.jit
def _token_at(tokens: tl.tensor, sessions: tl.tensor, row: tl.tensor, slot: tl.tensor) -> tl.tensor:
    token = tl.load(tokens + row)
    return tl.where(token < 0, tl.load(sessions + slot * SESSION_FIELDS + TOKEN), token)


@triton.jit
def token_ids(
    out: tl.tensor,
    tokens: tl.tensor,
    sessions: tl.tensor,
    batch: tl.tensor,
    step_tokens: tl.tensor,
    origin: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PACKED: tl.constexpr,
) -> None:
    row, column = tl.program_id(0), tl.arange(0, BLOCK)
    session, place = tile_of(batch, row, step_tokens, 1, PACKED)
    slot, count, _ = session_of(batch, session)
    if place < count:
        number = (_token_at(tokens, sessions, row, slot) - origin).to(tl.float32)
        tl.store(out + row * WIDTH + column, number + 0.0 * column, column < WIDTH)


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
        token, column = _token_at(tokens, sessions, row, slot), first + tl.arange(0, BLOCK)
        x = read_row(table, token, first, ROWS, BLOCK, P, PTX)
        tl.store(out + row * P.columns + column, x * scale, column < P.columns)


@triton.jit
def formula_row(
    outs: tl.tuple,
    operands: tl.tuple,
    row: tl.tensor,
    block: tl.tensor,
    real: tl.tensor,
    C: tl.constexpr,
    WIDTH: tl.constexpr,
    RUNS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A block of a row's columns, or with a mean all of its runs."""
    RUN: tl.constexpr = C.run or WIDTH
    RESULTS: tl.constexpr = C.results
    run, i = tl.arange(0, RUNS)[:, None], block * BLOCK + tl.arange(0, BLOCK)[None, :]
    column, mask = run * RUN + i, (i < RUN) & (run < WIDTH // RUN)
    given = read_weights(operands, 0, C, column, WIDTH)
    await_inputs(PDL)
    if real:
        values = read_values(operands, 0, C, row, column, mask, WIDTH)
        registers = evaluated(C, (joined(given, values),), (mask,))[0]
        for n in tl.static_range(len(RESULTS)):
            store_float(outs[n] + row * WIDTH + column, registers[RESULTS[n]], mask)


@triton.jit
def row_wise(
    outs: tl.tuple,
    operands: tl.tuple,
    batch: tl.tensor,
    step_tokens: tl.tensor,
    C: tl.constexpr,
    WIDTH: tl.constexpr,
    RUNS: tl.constexpr,
    BLOCK: tl.constexpr,
    PACKED: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row, block = tl.program_id(0), tl.program_id(1) if C.run == 0 else 0
    real = is_real(batch, row, step_tokens, PACKED)
    formula_row(outs, operands, row, block, real, C, WIDTH, RUNS, BLOCK, PDL)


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


@LOWERINGS.register(TokenIds)
def lower_token_ids(op: TokenIds, site: Site) -> None:
    site.launch(
        token_ids,
        (site.shape.rows,),
        warps=1,
        out=op.out,
        tokens=site.frame.tables.tokens,
        sessions=site.frame.tables.sessions,
        origin=op.origin,
        WIDTH=op.out.width,
        BLOCK=covering(op.out.width),
    )


@LOWERINGS.register(ops.RowWise)
def lower_row_wise(op: ops.RowWise, site: Site) -> None:
    launch_formula(site, op.formula, op.outs, site.shape.rows_of(op.result), op.result.width)


def prologue_result(op: ops.Linear, site: Site) -> ops.Value | Pointer:
    """The input of a product that does not work out its prologue itself."""
    if not op.prologue:
        return op.x
    rows, (kept, *others) = site.shape.rows_of(op.result), op.outs
    x = kept or site.temporary("fp16", rows * op.x.width)
    launch_formula(site, op.prologue, (x, *filter(None, others)), rows, op.x.width)
    return x


def launch_gated_norm(op: ops.GatedDeltaRule, site: Site, result: Pointer) -> None:
    """From the recurrence's own result to the op's."""
    gate = sigmoid(op.z) if op.sigmoid_gate else ACTIVATIONS["silu"](read(op.z))
    formula = ops.Formula.of(op.out.width, op.norm.of(read(op.out)) * gate)
    launch_formula(site, formula, (op.out,), site.shape.rows, op.out.width, {op.out: result})


def launch_formula(
    site: Site,
    formula: ops.Formula,
    outs: Sequence[ops.Value | Pointer],
    rows: int,
    width: int,
    places: Mapping[object, Pointer] = {},
) -> None:
    """`places` has the operands that are not where their values are."""
    run = formula.code.run
    site.launch(
        row_wise,
        (rows, 1 if run else cdiv(width, _BLOCK)),
        warps=8 if run and width > 2048 else 4,
        eager=True,
        outs=tuple(outs),
        operands=tuple(places.get(operand, operand) for operand in operands_of(formula)),
        step_tokens=site.tokens_in(rows),
        C=formula.code,
        WIDTH=width,
        RUNS=covering(width // (run or width)),
        BLOCK=covering(run) if run else _BLOCK,
    )


@LOWERINGS.register(ops.GatherRow)
def lower_last(op: ops.GatherRow, site: Site) -> None:
    """Where every token is a last one, it is a copy."""
    grid, copies = (site.shape.rows_of(op.out), cdiv(op.x.width, _BLOCK)), site.shape.every_token
    own = {"ROW": 0, "step_tokens": 1} if copies and op.row is None else {"ROW": op.row}
    site.launch(last, grid, out=op.out, x=op.x, WIDTH=op.x.width, BLOCK=_BLOCK, **own)
