"""Products with a few rows of input. Bound by bandwidth: each weight is read once.

A program takes one band of a matrix, and asks for it before its inputs exist. One launch serves all
of a fused op's products, whatever their layouts. From eight rows on, the inputs are more bytes than
the band, so a program may take two bands for them.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, compress

import triton
import triton.language as tl

from mag.kernels.backends.triton.core.common import (
    await_inputs,
    load_float,
    store_float,
)
from mag.kernels.backends.triton.core.formulas import (
    evaluated,
    finished,
    joined,
    operands_of,
    read_values,
    read_weights,
)
from mag.kernels.backends.triton.core.launch import (
    Site,
    around,
    cdiv,
    covering,
    packing_of,
)
from mag.kernels.backends.triton.core.packing import BAND, Packing
from mag.kernels.backends.triton.gemm.bands import (
    band_sums,
    both_sums,
    fetch_round,
    lane_registers,
    round_columns,
    spread,
    stacked,
    unrolled,
)
from mag.kernels.backends.triton.rows.routing import choice_of, choose, choose_if_last, routing_of
from mag.kernels.backends.triton.rows.rowwise import formula_row, prologue_result
from mag.kernels.ir import ops

_PAIRED_LEAST = 8192  # weight rows; at two bands a program, fewer would leave processors idle


@dataclass(frozen=True)
class GridShare:
    """The share of the grid that runs one body of code, linked to the next share."""

    weight: Packing
    up: Packing | None
    epilogue: ops.Code
    block: int  # weight rows a program
    rows: int  # of input, likewise
    widths: tuple[int, ...]  # of its GEMMs
    ends: tuple[int, ...]  # of their programs
    following: "GridShare | None"

    def __repr__(self) -> str:
        sizes = self.block, self.rows, *self.widths
        return "_".join(map(str, (self.weight, self.up, self.epilogue, *sizes, self.following)))

    @property
    def gemms(self) -> int:
        return len(self.widths)

    @property
    def operands(self) -> int:
        return len(self.epilogue.weight_periods) + len(self.epilogue.value_periods)

    @property
    def programs(self) -> int:
        return self.ends[-1]


@triton.jit
def _prologue_weights(
    x: tl.tuple, columns: tl.tuple, C: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tuple:
    weights: tl.tuple = ()
    if C is not None:
        for i in tl.static_range(len(columns)):
            weights += (read_weights(x, 0, C, columns[i], WIDTH),)
    return weights


@triton.jit
def _prologue(
    x: tl.tuple,
    weights: tl.tuple,
    row: tl.tensor,
    columns: tl.tuple,
    C: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tuple:
    """Its first result for the rows [T, 1], in pieces of `columns`, with zeros past their end."""
    RESULTS: tl.constexpr = C.results
    operands: tl.tuple = ()
    masks: tl.tuple = ()
    results: tl.tuple = ()
    for i in tl.static_range(len(columns)):
        masks += ((columns[i] < WIDTH) & (row >= 0),)
        operands += (joined(weights[i], read_values(x, 0, C, row, columns[i], masks[i], WIDTH)),)
    pieces = evaluated(C, operands, masks)
    for i in tl.static_range(len(columns)):
        results += (tl.where(masks[i], pieces[i][RESULTS[0]], 0.0),)
    return results


@triton.jit
def _quantised(
    program: tl.tensor,
    x: tl.tuple,
    gemm: tl.tuple,
    width: tl.tensor,
    PROLOGUE: tl.constexpr,
    PART: tl.constexpr,
    ROWS: tl.constexpr,
    S: tl.constexpr,
    PTX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    P: tl.constexpr = PART.weight
    N: tl.constexpr = PART.block
    UP: tl.constexpr = PART.up if N == 16 else P
    C: tl.constexpr = PART.epilogue
    row, n = tl.arange(0, ROWS), program * N + tl.arange(0, N)[:, None]
    mask = (n < width) & (row < ROWS)[None, :]
    if N == 16:
        band = gemm[1] + program * P.stride
        band_up = band if UP is None else gemm[2 + PART.operands] + program * UP.stride
    else:
        band = gemm[1] + 2 * program * P.stride
        band_up = gemm[1] + tl.minimum(2 * program + 1, (width - 1) // 16) * P.stride
    raws, raws_up = fetch_round(band, 0, P, S), fetch_round(band_up, 0, UP, S)
    columns = round_columns(0, P, S)
    gains, weights = (
        _prologue_weights(x, columns, PROLOGUE, P.columns),
        read_weights(gemm, 2, C, n, width),
    )
    await_inputs(PDL)
    values = read_values(gemm, 2, C, row[None, :], n, mask, width)
    made: tl.tuple = ()
    if PROLOGUE is not None:
        made = _prologue(x, gains, row[:, None], columns, PROLOGUE, P.columns)
    sums = band_sums(
        band, band_up, raws, raws_up, x[0] + row[:, None] * P.columns, made, P, UP, S, PTX
    )
    y, y_up = both_sums(sums, UP) if N == 16 else stacked(sums)
    store_float(
        gemm[0] + row[None, :] * width + n, finished(C, y, y_up, joined(weights, values)), mask
    )


@triton.jit
def _floats(
    program: tl.tensor,
    x: tl.tuple,
    gemm: tl.tuple,
    WIDTH: tl.constexpr,
    PROLOGUE: tl.constexpr,
    PART: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """In float32. Neighbouring programs take the same weights, each for some rows of input."""
    COLUMNS: tl.constexpr = PART.weight.columns
    C: tl.constexpr = PART.epilogue
    TURNS: tl.constexpr = ROWS // PART.rows
    row = program % TURNS * PART.rows + tl.arange(0, PART.rows)[None, :, None]
    n = program // TURNS * PART.block + tl.arange(0, PART.block)[:, None, None]
    column = tl.arange(0, BLOCK)[None, None, :]
    at, inside = tl.minimum(n, WIDTH - 1) * COLUMNS + column, column < COLUMNS
    w = tl.load(gemm[1] + at, inside, 0.0)
    if PART.up is not None:
        up = tl.load(gemm[2 + PART.operands] + at, inside, 0.0)
    gains, weights = (
        _prologue_weights(x, (column,), PROLOGUE, COLUMNS),
        read_weights(gemm, 2, C, n, WIDTH),
    )
    await_inputs(PDL)
    mask = (n < WIDTH) & (row < ROWS)
    values = read_values(gemm, 2, C, row, n, mask, WIDTH)
    if PROLOGUE is None:
        inputs = load_float(x[0] + row * COLUMNS + column, inside)
    else:
        inputs = _prologue(x, gains, row, (column,), PROLOGUE, COLUMNS)[0]
    y = tl.sum(w.to(tl.float32) * inputs, 2, keep_dims=True)
    y_up = y if PART.up is None else tl.sum(up.to(tl.float32) * inputs, 2, keep_dims=True)
    store_float(gemm[0] + row * WIDTH + n, finished(C, y, y_up, joined(weights, values)), mask)


@triton.jit
def _chosen(
    program: tl.tensor, gemms: tl.tuple, INDEX: tl.constexpr, PART: tl.constexpr
) -> tl.tuple:
    """In a share of several GEMMs: a program's place in its own, that one, and its width."""
    COUNT: tl.constexpr = PART.gemms
    WIDTHS: tl.constexpr = PART.widths
    ENDS: tl.constexpr = PART.ends
    place, gemm, width = program, gemms[INDEX], WIDTHS[0]
    for i in tl.static_range(1, COUNT):
        reached = program >= ENDS[i - 1]
        place = tl.where(reached, program - ENDS[i - 1], place)
        width = tl.where(reached, WIDTHS[i], width)
        pointers: tl.tuple = ()
        for j in tl.static_range(len(gemm)):
            pointers += (tl.where(reached, gemms[INDEX + i][j], gemm[j]),)
        gemm = pointers
    return place, gemm, width


@triton.jit
def _dispatch(
    program: tl.tensor,
    x: tl.tuple,
    gemms: tl.tuple,
    INDEX: tl.constexpr,
    PROLOGUE: tl.constexpr,
    PART: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    S: tl.constexpr,
    PTX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    NEXT: tl.constexpr = PART.following
    WIDTHS: tl.constexpr = PART.widths
    AFTER: tl.constexpr = INDEX + PART.gemms
    if program < PART.programs:
        if PART.gemms > 1:
            place, gemm, width = _chosen(program, gemms, INDEX, PART)
            _quantised(place, x, gemm, width, PROLOGUE, PART, ROWS, S, PTX, PDL)
        elif PART.weight.quantised:
            _quantised(program, x, gemms[INDEX], WIDTHS[0], PROLOGUE, PART, ROWS, S, PTX, PDL)
        else:
            _floats(program, x, gemms[INDEX], WIDTHS[0], PROLOGUE, PART, ROWS, BLOCK, PDL)
    elif NEXT is not None:
        rest = program - PART.programs
        _dispatch(rest, x, gemms, AFTER, PROLOGUE, NEXT, ROWS, BLOCK, S, PTX, PDL)


@triton.jit
def matvec(
    x: tl.tuple,  # the input, or the prologue's operands
    kept: tl.tuple,  # its results that other ops read
    gemms: tl.tuple,  # each: out, weight, the epilogue's operands, and up if it has one
    routing: tl.tuple,
    batch: tl.tensor,
    PROLOGUE: tl.constexpr,
    KEPT: tl.constexpr,  # the prologue with just those
    PARTS: tl.constexpr,
    CHOICE: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    S: tl.constexpr,
    PTX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The first programs route, the next write what is kept, and the rest multiply."""
    ROUTING: tl.constexpr = 0 if CHOICE is None else CHOICE.programs
    FIRST: tl.constexpr = ROUTING + (0 if KEPT is None else ROWS)
    program = tl.program_id(0)
    if FIRST == 0 or program >= FIRST:
        _dispatch(program - FIRST, x, gemms, 0, PROLOGUE, PARTS, ROWS, BLOCK, S, PTX, PDL)
    elif ROUTING != 0 and program < ROUTING:
        choose(routing, batch, program * S.warps, CHOICE, PDL)
    elif KEPT is not None:
        WIDTH: tl.constexpr = PARTS.weight.columns
        formula_row(kept, x, program - ROUTING, 0, True, KEPT, WIDTH, 1, BLOCK, PDL)
    if CHOICE is not None and CHOICE.last:
        choose_if_last(routing, batch, CHOICE)


def suits(op: ops.Linear) -> bool:
    """A gate and its up matrix must both be quantised, or neither."""
    return all(p.up.layout.quantised == p.weight.layout.quantised for p in op.gemms if p.up)


def candidates(op: ops.Linear, rows: int) -> list[Mapping[str, int]]:
    fused = int(op.prologue is not None and rows == 1)
    single = around(
        {"depth": 4, "norm": fused},
        {"depth": 8},
        {"depth": 2},
        {"norm": 0},
        {"depth": 8, "norm": 0},
    )
    if rows > 4 and sum(p.out.width for p in op.gemms if _pairs(p)) >= _PAIRED_LEAST:
        return [*around({"depth": 8, "norm": 0, "paired": 1}, {"depth": 4}), *single]
    return single


def _pairs(gemm: ops.GEMM) -> bool:
    """A gate's band already shares its inputs, with the up matrix's."""
    return gemm.weight.layout.quantised and not gemm.up


def lower(op: ops.Linear, site: Site) -> None:
    rows, tiles = site.shape.rows_of(op.gemms[0].out), packing_of(op.gemms[0].weight).tiles
    paired = bool(site.config.get("paired"))
    pairs = ((p.weight, p.weight if paired and _pairs(p) else p.up) for p in op.gemms)
    if registers := max(lane_registers(*pair) for pair in pairs):
        shares = spread(tiles, site.config["depth"], registers, rows)
    else:  # of floats, which need only a number of warps
        shares = unrolled(tiles, site.config["depth"], 1)
    prologue, whole = op.prologue, site.config["norm"] and shares.round >= tiles
    if prologue and not (whole and prologue.code.run in (0, op.x.width)):
        prologue = None
    x = operands_of(prologue) if prologue else (prologue_result(op, site),)
    kept = tuple(filter(None, op.outs)) if prologue else ()
    groups = _grouped(op.gemms, share=rows > 4 or shares.looped or shares.pieces > 1)
    route = op.route
    choice = route and choice_of(route, site, shares.warps, last=route.logits in op.outputs)
    parts, programs = None, (rows if kept else 0) + (choice.programs if choice else 0)
    for group in reversed(groups):
        parts = _part(group, rows, shares.warps, paired, parts)
        programs += parts.programs
    site.launch(
        matvec,
        (programs,),
        warps=shares.warps,
        x=x,
        kept=kept or None,
        gemms=tuple(
            (p.out, p.weight, *operands_of(p.epilogue), *([p.up] if p.up else []))
            for group in groups
            for p in group
        ),
        routing=route and routing_of(route, site),
        PROLOGUE=prologue and prologue.code,
        KEPT=_kept(prologue.code, op) if prologue and kept else None,
        PARTS=parts,
        CHOICE=choice,
        ROWS=rows,
        BLOCK=covering(op.x.width),
        S=shares,
    )


def _kept(code: ops.Code, op: ops.Linear) -> ops.Code:
    return replace(code, results=tuple(compress(code.results, op.outs)))


def _grouped(gemms: Sequence[ops.GEMM], *, share: bool) -> list[list[ops.GEMM]]:
    """Small products go first, so that they do not trail behind the large ones.

    With `share`, which is for bodies that are slow to compile, products that are alike run one.
    """
    groups: dict[object, list[ops.GEMM]] = {}
    for p in sorted(gemms, key=lambda gemm: gemm.weight.size):
        plain = p.weight.layout.quantised and not (p.up or p.epilogue.values)
        kind = (p.weight.layout, p.epilogue.code, p.out.kind) if plain and share else p
        groups.setdefault(kind, []).append(p)
    return list(groups.values())


def _part(
    group: Sequence[ops.GEMM], rows: int, warps: int, paired: bool, following: GridShare | None
) -> GridShare:
    gemm, widths = group[0], tuple(p.out.width for p in group)
    weight, each = packing_of(gemm.weight), 2 * BAND if paired and _pairs(gemm) else BAND
    together = rows
    if not weight.quantised:  # about 32 registers a thread for weights, and as many for inputs
        room = warps * 32768 // covering(weight.columns)
        each = min(max(room // gemm.weight.layout.bits, 1), covering(widths[0]))
        together = min(max(room // 16, 1), rows)
    ends = tuple(accumulate(cdiv(width, each) * (rows // together) for width in widths))
    up = packing_of(gemm.up) if gemm.up else None
    return GridShare(weight, up, gemm.epilogue.code, each, together, widths, ends, following)
