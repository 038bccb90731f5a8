"""Products with a few rows of input. Bound by bandwidth: each weight is read once.

A program takes one band of a matrix, and asks for it before its inputs exist. One launch serves all
of a fused op's products, whatever their layouts. From eight rows on, the inputs are more bytes than
the band, so a program may take two bands for them.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

import triton
import triton.language as tl

from mag.kernels.backends.triton.core.common import (
    activated,
    addends,
    await_inputs,
    load_float,
    store_float,
)
from mag.kernels.backends.triton.core.launch import (
    Pointer,
    Site,
    around,
    cdiv,
    covering,
    packing_of,
)
from mag.kernels.backends.triton.core.packing import BAND, Packing
from mag.kernels.backends.triton.gemm.bands import (
    band_sums,
    biased,
    fetch_round,
    gated,
    lane_registers,
    read_round,
    spread,
    stacked,
    unrolled,
)
from mag.kernels.backends.triton.rows.routing import choice_of, choose, choose_if_last, routing_of
from mag.kernels.backends.triton.rows.rowwise import norm_rows, normed_input
from mag.kernels.ir import ops

_PAIRED_LEAST = 8192  # weight rows; at two bands a program, fewer would leave processors idle


@dataclass(frozen=True)
class GridShare:
    """The share of the grid that runs one body of code, linked to the next share."""

    weight: Packing
    up: Packing | None
    activation: ops.Activation
    block: int  # weight rows a program
    rows: int  # of input, likewise
    widths: tuple[int, ...]  # of its GEMMs
    ends: tuple[int, ...]  # of their programs
    following: "GridShare | None"

    def __repr__(self) -> str:
        sizes = self.block, self.rows, *self.widths
        return "_".join(map(str, (self.weight, self.up, self.activation, *sizes, self.following)))

    @property
    def gemms(self) -> int:
        return len(self.widths)

    @property
    def programs(self) -> int:
        return self.ends[-1]


@triton.jit
def _quantised(
    program: tl.tensor,
    x: tl.tensor,
    gain: tl.tensor,
    gemm: tl.tuple,
    width: tl.tensor,
    eps: tl.tensor,
    PART: tl.constexpr,
    ROWS: tl.constexpr,
    S: tl.constexpr,
    PTX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    P: tl.constexpr = PART.weight
    N: tl.constexpr = PART.block
    UP: tl.constexpr = PART.up if N == 16 else P
    ACTIVATION: tl.constexpr = PART.activation
    row, n = tl.arange(0, ROWS), program * N + tl.arange(0, N)[:, None]
    mask = (n < width) & (row < ROWS)[None, :]
    if N == 16:
        band = gemm[0] + program * P.stride
        band_up = band if UP is None else gemm[1] + program * UP.stride
    else:
        band = gemm[0] + 2 * program * P.stride
        band_up = gemm[0] + tl.minimum(2 * program + 1, (width - 1) // 16) * P.stride
    raws, raws_up = fetch_round(band, 0, P, S), fetch_round(band_up, 0, UP, S)
    gains = () if gain is None else read_round(gain, 0, P, S)
    bias = None if gemm[6] is None else load_float(gemm[6] + n, n < width)
    up_bias = None if gemm[7] is None else load_float(gemm[7] + n, n < width)
    await_inputs(PDL)
    base, factor = addends(gemm[3], gemm[4], row[None, :], n, mask, width)
    rows = x + row[:, None] * P.columns
    sums = band_sums(band, band_up, raws, raws_up, rows, gains, eps, P, UP, S, PTX)
    y = gated(sums, UP, ACTIVATION, bias, up_bias) if N == 16 else stacked(sums, ACTIVATION, bias)
    store_float(gemm[2] + row[None, :] * width + n, base + y * gemm[5] * factor, mask)


@triton.jit
def _floats(
    program: tl.tensor,
    x: tl.tensor,
    gain: tl.tensor,
    gemm: tl.tuple,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    PART: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """In float32. Neighbouring programs take the same weights, each for some rows of input."""
    COLUMNS: tl.constexpr = PART.weight.columns
    ACTIVATION: tl.constexpr = PART.activation
    TURNS: tl.constexpr = ROWS // PART.rows
    row = program % TURNS * PART.rows + tl.arange(0, PART.rows)[None, :, None]
    n = program // TURNS * PART.block + tl.arange(0, PART.block)[:, None, None]
    column = tl.arange(0, BLOCK)[None, None, :]
    at, inside = tl.minimum(n, WIDTH - 1) * COLUMNS + column, column < COLUMNS
    w = tl.load(gemm[0] + at, inside, 0.0)
    if PART.up is not None:
        up = tl.load(gemm[1] + at, inside, 0.0)
    if gain is not None:
        gains = load_float(gain + column, inside)
    bias = None if gemm[6] is None else load_float(gemm[6] + n, n < WIDTH)
    up_bias = None if gemm[7] is None else load_float(gemm[7] + n, n < WIDTH)
    await_inputs(PDL)
    mask = (n < WIDTH) & (row < ROWS)
    base, factor = addends(gemm[3], gemm[4], row, n, mask, WIDTH)
    values = load_float(x + row * COLUMNS + column, inside)
    if gain is not None:
        values *= gains * tl.rsqrt(tl.sum(values * values, 2, keep_dims=True) / COLUMNS + eps)
    y = activated(biased(tl.sum(w.to(tl.float32) * values, 2, keep_dims=True), bias), ACTIVATION)
    if PART.up is not None:
        y *= biased(tl.sum(up.to(tl.float32) * values, 2, keep_dims=True), up_bias)
    store_float(gemm[2] + row * WIDTH + n, base + y * gemm[5] * factor, mask)


@triton.jit
def _chosen(
    program: tl.tensor, gemms: tl.tuple, INDEX: tl.constexpr, PART: tl.constexpr
) -> tl.tuple:
    """In a share of several GEMMs: a program's place in its own, and what sets that apart."""
    COUNT: tl.constexpr = PART.gemms
    WIDTHS: tl.constexpr = PART.widths
    ENDS: tl.constexpr = PART.ends
    weight, out, scale = gemms[INDEX][0], gemms[INDEX][2], gemms[INDEX][5]
    place, width = program, WIDTHS[0]
    for i in tl.static_range(1, COUNT):
        reached = program >= ENDS[i - 1]
        place = tl.where(reached, program - ENDS[i - 1], place)
        width = tl.where(reached, WIDTHS[i], width)
        weight = tl.where(reached, gemms[INDEX + i][0], weight)
        out = tl.where(reached, gemms[INDEX + i][2], out)
        scale = tl.where(reached, gemms[INDEX + i][5], scale)
    return place, weight, out, scale, width


@triton.jit
def _chosen_bias(
    program: tl.tensor, gemms: tl.tuple, INDEX: tl.constexpr, PART: tl.constexpr
) -> tl.tensor:
    """Apart from `_chosen`, since Triton 3.6 takes None in a tuple only as a literal."""
    COUNT: tl.constexpr = PART.gemms
    ENDS: tl.constexpr = PART.ends
    bias = gemms[INDEX][6]
    for i in tl.static_range(1, COUNT):
        bias = tl.where(program >= ENDS[i - 1], gemms[INDEX + i][6], bias)
    return bias


@triton.jit
def _dispatch(
    program: tl.tensor,
    x: tl.tensor,
    gain: tl.tensor,
    gemms: tl.tuple,
    eps: tl.tensor,
    INDEX: tl.constexpr,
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
            place, weight, out, scale, width = _chosen(program, gemms, INDEX, PART)
            gemm = weight, None, out, None, None, scale, None, None
            if gemms[INDEX][6] is not None:
                bias = _chosen_bias(program, gemms, INDEX, PART)
                gemm = weight, None, out, None, None, scale, bias, None
            _quantised(place, x, gain, gemm, width, eps, PART, ROWS, S, PTX, PDL)
        elif PART.weight.quantised:
            _quantised(program, x, gain, gemms[INDEX], WIDTHS[0], eps, PART, ROWS, S, PTX, PDL)
        else:
            _floats(program, x, gain, gemms[INDEX], eps, WIDTHS[0], PART, ROWS, BLOCK, PDL)
    elif NEXT is not None:
        rest = program - PART.programs
        _dispatch(rest, x, gain, gemms, eps, AFTER, NEXT, ROWS, BLOCK, S, PTX, PDL)


@triton.jit
def matvec(
    x: tl.tensor,
    gain: tl.tensor,
    normed: tl.tensor,
    gemms: tl.tuple,  # each: weight, up, out, residual, gate, scale, bias, up_bias
    routing: tl.tuple,
    batch: tl.tensor,
    eps: tl.tensor,
    PARTS: tl.constexpr,
    CHOICE: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    S: tl.constexpr,
    PTX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The first programs route, the next write the scaled rows, and the rest multiply."""
    ROUTING: tl.constexpr = 0 if CHOICE is None else CHOICE.programs
    FIRST: tl.constexpr = ROUTING + (0 if normed is None else ROWS)
    program = tl.program_id(0)
    if FIRST == 0 or program >= FIRST:
        _dispatch(program - FIRST, x, gain, gemms, eps, 0, PARTS, ROWS, BLOCK, S, PTX, PDL)
    elif ROUTING != 0 and program < ROUTING:
        choose(routing, batch, program * S.warps, CHOICE, PDL)
    elif normed is not None:
        await_inputs(PDL)
        WIDTH: tl.constexpr = PARTS.weight.columns
        norm_rows(normed, x, gain, None, program - ROUTING, eps, WIDTH, WIDTH, 1, BLOCK)
    if CHOICE is not None and CHOICE.last:
        choose_if_last(routing, batch, CHOICE)


def suits(op: ops.Linear) -> bool:
    """A gate and its up matrix must both be quantised, or neither."""
    return all(p.up.layout.quantised == p.weight.layout.quantised for p in op.gemms if p.up)


def candidates(op: ops.Linear, rows: int) -> list[Mapping[str, int]]:
    fused = int(op.norm is not None and rows == 1)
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
    x: ops.Value | Pointer = op.x
    norm, normed, block = op.norm, op.out_normed, covering(op.x.width)
    if norm and not (site.config["norm"] and shares.round >= tiles):
        x, norm, normed = normed_input(op, site, rows), None, None
    groups = _grouped(op.gemms, share=rows > 4 or shares.looped or shares.pieces > 1)
    route = op.route
    choice = route and choice_of(route, site, shares.warps, last=route.logits in op.outputs)
    parts, programs = None, (rows if normed else 0) + (choice.programs if choice else 0)
    for group in reversed(groups):
        parts = _part(group, rows, shares.warps, paired, parts)
        programs += parts.programs
    site.launch(
        matvec,
        (programs,),
        warps=shares.warps,
        x=x,
        gain=norm.weight if norm else None,
        normed=normed,
        gemms=tuple(
            (p.weight, p.up, p.out, p.residual, p.gate, float(p.scale), p.bias, p.up_bias)
            for group in groups
            for p in group
        ),
        routing=route and routing_of(route, site),
        eps=float(norm.eps) if norm else 0.0,
        PARTS=parts,
        CHOICE=choice,
        ROWS=rows,
        BLOCK=block,
        S=shares,
    )


def _grouped(gemms: Sequence[ops.GEMM], *, share: bool) -> list[list[ops.GEMM]]:
    """Small products go first, so that they do not trail behind the large ones.

    With `share`, which is for bodies that are slow to compile, products that are alike run one.
    """
    groups: dict[object, list[ops.GEMM]] = {}
    for p in sorted(gemms, key=lambda gemm: gemm.weight.size):
        plain = p.weight.layout.quantised and not (p.up or p.residual or p.gate)
        kind = (p.weight.layout, p.activation, p.out.kind, bool(p.bias)) if plain and share else p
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
    return GridShare(weight, up, gemm.activation, each, together, widths, ends, following)
