"""Routed experts for a few tokens: each token reads its own experts' rows. Bound by bandwidth."""

from collections.abc import Mapping

import triton
import triton.language as tl

from mag.kernels import ops
from mag.kernels.triton import matvec
from mag.kernels.triton.codes import fetch_rows, unit_dots
from mag.kernels.triton.common import addends, await_inputs, load_float, silu, store_float
from mag.kernels.triton.launch import Site, around, cdiv, covering, packing_of
from mag.kernels.triton.packing import UNIT


@triton.jit
def expert_at(
    stack: tl.tensor, expert: tl.tensor, ROWS: tl.constexpr, P: tl.constexpr
) -> tl.tensor:
    """Where an expert's rows begin. They are one contiguous blob."""
    return stack + expert.to(tl.int64) * (ROWS * P.stride)


@triton.jit
def experts_up(
    hidden: tl.tensor,
    x: tl.tensor,
    ids: tl.tensor,
    gate: tl.tensor,
    up: tl.tensor,
    INNER: tl.constexpr,
    ACTIVE: tl.constexpr,
    GATE: tl.constexpr,
    UP: tl.constexpr,
    BLOCK: tl.constexpr,
    UNITS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    await_inputs(2 if EARLY else 0)  # so that `experts_down` may read `ids` as soon as it starts
    pair = tl.program_id(1)
    expert = tl.load(ids + pair)
    if expert >= 0:
        n = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        source = tl.minimum(n, INNER - 1)[:, None]
        lane = tl.arange(0, UNITS)[None, :]
        unit, mask = tl.minimum(lane, GATE.units - 1), lane < GATE.units
        raw_gate = fetch_rows(
            expert_at(gate, expert, INNER, GATE) + source * GATE.stride, unit, GATE
        )
        raw_up = fetch_rows(expert_at(up, expert, INNER, UP) + source * UP.stride, unit, UP)
        inputs = x + pair // ACTIVE * GATE.columns + unit * 16
        gates, _ = unit_dots(raw_gate, unit, inputs, None, mask, GATE)
        ups, _ = unit_dots(raw_up, unit, inputs, None, mask, UP)
        gate_sum, up_sum = tl.split(tl.sum(tl.join(gates, ups), 1))
        store_float(hidden + pair * INNER + n, silu(gate_sum) * up_sum, n < INNER)


@triton.jit
def experts_down(
    out: tl.tensor,
    hidden: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    down: tl.tensor,
    residual: tl.tensor,
    scale: tl.tensor,
    WIDTH: tl.constexpr,
    ACTIVE: tl.constexpr,
    P: tl.constexpr,
    BLOCK: tl.constexpr,
    UNITS: tl.constexpr,
    RANKS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """A token's experts side by side make one long row, so their sum needs no further pass."""
    row = tl.program_id(1)
    n = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    lane = tl.arange(0, RANKS * UNITS)[None, :]
    pair = row * ACTIVE + tl.minimum(lane // UNITS, ACTIVE - 1)
    unit = tl.minimum(lane % UNITS, P.units - 1)
    expert = tl.load(ids + pair)
    mask = (lane // UNITS < ACTIVE) & (lane % UNITS < P.units) & (expert >= 0)
    blob = expert_at(down, tl.maximum(expert, 0), WIDTH, P)
    raw = fetch_rows(blob + tl.minimum(n, WIDTH - 1)[:, None] * P.stride, unit, P)
    await_inputs(EARLY)
    base, _gate = addends(residual, None, row, n, n < WIDTH, WIDTH)
    dots, _ = unit_dots(raw, unit, hidden + pair * P.columns + unit * 16, None, mask, P)
    y = tl.sum(dots * load_float(weights + pair, mask), 1) * scale
    store_float(out + row * WIDTH + n, base + y, n < WIDTH)


def candidates() -> list[Mapping[str, int]]:
    return around(
        {"load": 8, "spread": 1, "warps": 1, "down_load": 4, "down_spread": 1},
        {"down_load": 8},
        {"load": 16},
        {"load": 16, "spread": 2},
        {"down_load": 8, "down_spread": 2},
        {"load": 16, "spread": 4},
        {"load": 4},
        {"down_load": 16, "down_spread": 4},
    )


def lower(op: ops.Experts, site: Site) -> None:
    _, inner, width = op.gate.shape
    rows, active, config = site.shape.rows, op.ids.width, site.config
    hidden = site.temporary("fp16", rows * active * inner)
    units = covering(width // UNIT)
    block, warps = matvec.tile(config, units, op.gate, op.up)
    site.launch(
        experts_up,
        (cdiv(inner, block), rows * active),
        warps=warps,
        hidden=hidden,
        x=op.x,
        ids=op.ids,
        gate=op.gate,
        up=op.up,
        INNER=inner,
        ACTIVE=active,
        GATE=packing_of(op.gate),
        UP=packing_of(op.up),
        BLOCK=block,
        UNITS=units,
    )
    units, ranks = covering(inner // UNIT), covering(active)
    config = {**config, "load": config["down_load"], "spread": config["down_spread"]}
    block, warps = matvec.tile(config, units * ranks, op.down)
    site.launch(
        experts_down,
        (cdiv(width, block), rows),
        warps=warps,
        out=op.out,
        hidden=hidden,
        ids=op.ids,
        weights=op.weights,
        down=op.down,
        residual=op.residual,
        scale=float(op.scale),
        WIDTH=width,
        ACTIVE=active,
        P=packing_of(op.down),
        BLOCK=block,
        UNITS=units,
        RANKS=ranks,
    )
