"""Launches `cuda/linear_dots.cu`: all of an op's products for one, two or four rows, on Hopper.

A config has a block's "warps", the most "bands" that it takes, and the "runs" that a warp holds.
With "norm", each block works out the prologue, which otherwise has a launch of its own.
Registers are what lets one kernel ask for its weights while another runs, so few are left to spare.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from mag.kernels.backends.triton.core.cuda_source import operand_list
from mag.kernels.backends.triton.core.launch import Card, Site, around, cdiv, packing_of
from mag.kernels.backends.triton.gemm.parts import packing_constants, parts_of
from mag.kernels.backends.triton.rows import routing
from mag.kernels.backends.triton.rows.rowwise import prologue_result
from mag.kernels.ir import ops
from mag.kernels.ir.weights import Weight

RUN = 256  # columns
_MOST_STAGED = 48 << 10  # bytes of inputs


def run_registers(*weights: Weight | None, rows: int = 1) -> int:
    """Of a lane, for a run of each matrix."""

    def of(weight: Weight) -> int:
        p = packing_of(weight)
        if not p.quantised:
            return weight.layout.bits
        return 4 * (p.low_bits + p.high_bits) + rows * p.scale_words + 2 * p.two_level

    return sum(of(weight) for weight in weights if weight)


def band_rows(weight: Weight) -> int:
    """The rows that a warp takes at a time."""
    return 16 if weight.layout.quantised else 4


def registers(held: int, warps: int) -> int:
    held = 128 if 128 < held <= 144 and warps == 8 else held  # so that two blocks fit
    return min(cdiv(held, 8) * 8, 512 // cdiv(warps, 4) // 8 * 8, 255)


def shared_bytes(runs: int, rows: int, sums: int) -> int:
    """The inputs, and so many sums for each run and row."""
    return rows * (512 * runs + max(sums * (cdiv(runs, 4) | 1) * 16, 8 * (runs + 20)))


def suits(op: ops.Linear, rows: int) -> bool:
    return rows in (1, 2, 4) and 2 * rows * op.x.width <= _MOST_STAGED


def _takes_prologue(op: ops.Linear) -> bool:
    """Whether `cuda/prologue.cuh` can work it out."""
    if not op.prologue:
        return False
    code = op.prologue.code
    chunked = all(period == 1 or period % 8 == 0 for period in code.weight_periods)
    return chunked and (code.run == op.x.width or code.run % RUN == 0)


def _prologue_operands(op: ops.Linear, rows: int) -> int:
    """How many rows of floats a block reads for it."""
    assert op.prologue
    return rows * len(op.prologue.spanning) + sum(w.size > 1 for w in op.prologue.weights)


def candidates(op: ops.Linear, rows: int, card: Card) -> list[Mapping[str, int]]:
    largest = max(op.gemms, key=lambda gemm: gemm.weight.size)
    bands = sum(cdiv(gemm.out.width, 16) for gemm in op.gemms if gemm.weight.layout.quantised)
    runs, each = cdiv(op.x.width, RUN), run_registers(largest.weight, largest.up)
    fused = int(_takes_prologue(op) and _prologue_operands(op, 1) <= 2 and runs <= 16)
    usual = {"runs": 1, "warps": 8, "bands": 1, "norm": fused, "eager": 1, "spare": 40}
    if bands <= 3 * card.processors // 2 and runs <= 16:  # all is in registers before the wait
        eager = rows == 1 and (runs > 8 or not fused)
        at_once = usual | {"warps": max(runs, 2), "eager": int(eager)}
        halved = at_once | {"runs": 2, "warps": max(cdiv(runs, 2), 2)}
        halves = (rows > 1 and runs > 8) or 12 < runs < 16
        both = (halved, at_once) if halves else (at_once, halved)
        return around(*both, {"eager": int(not eager)})
    if bands <= card.processors // 2 and runs <= 32 and rows == 1 and each <= 36:  # likewise
        return around(usual | {"runs": 2, "warps": cdiv(runs, 2)}, usual | {"spare": 56})
    if runs <= 2 and rows == 1:  # a warp for each run of each band
        return around(usual | {"bands": 4, "warps": 4 * runs}, {"bands": 2, "warps": 2 * runs})
    if runs <= 12:
        wide = {"runs": max(72 // each, 1), "bands": min(cdiv(bands, 2 * card.processors), 4)}
        even = {"warps": runs, "runs": min(wide["runs"], wide["bands"])}  # a warp for each run
        usual |= wide | (even if runs > 8 and wide["runs"] >= 4 else {})
        if runs > 8 and wide["runs"] == 3 and rows == 1:  # likewise, with fewer registers
            usual |= {"warps": runs, "runs": 1}
        return around(
            usual, {"eager": 0}, {"runs": 1, "bands": 1}, {"warps": 8}, even if runs > 7 else {}
        )
    many = bands > 4 * card.processors
    long = {"runs": 2, "warps": 4, "spare": 72} if many else {"spare": 56}
    return around(usual | long, {"bands": 2}, {"runs": 3, "warps": 8, "bands": 4, "spare": 40})


def lower(op: ops.Linear, site: Site) -> None:
    config, rows, runs = site.config, site.shape.rows_of(op.result), cdiv(op.x.width, RUN)
    warps, held_inputs = config["warps"], 0
    inputs: dict[str, Any]
    if op.prologue and config["norm"] and _takes_prologue(op):
        inputs = {"x": None, "PROLOGUE": op.prologue.code, "operands": operand_list(op.prologue)}
        inputs["kept"] = _kept(op)
        held_inputs = max(8 * _prologue_operands(op, rows) * cdiv(runs, warps) - 16, 0)
    else:
        inputs = {"x": prologue_result(op, site)}
    route = op.route
    routes = route and route.logits not in op.outputs and route.out_ids.width <= 32
    bands = min(config["bands"], 2 * warps // rows)

    def outputs(gemm: ops.GEMM) -> int:
        return bands * band_rows(gemm.weight)

    def constants(gemm: ops.GEMM) -> dict[str, Any]:
        own = {"P": packing_constants(gemm.weight), "UP": gemm.up and packing_constants(gemm.up)}
        return own | {"BANDS": bands}

    def held(gemm: ops.GEMM) -> int:
        depth = min(config["runs"], cdiv(bands * runs, warps))
        return depth * run_registers(gemm.weight, gemm.up, rows=rows)

    parts, count = parts_of(op, constants, lambda gemm: cdiv(gemm.out.width, outputs(gemm)))
    sums = max(outputs(gemm) * (2 if gemm.up else 1) for gemm in op.gemms)
    site.launch_cuda(
        "linear_dots",
        (count + rows * bool(routes),),
        warps=warps,
        shared_bytes=shared_bytes(runs, rows, sums),
        registers=registers(max(map(held, op.gemms)) + held_inputs + config["spare"], warps),
        eager=bool(config["eager"]),
        **inputs,
        route=_routing(route, site) if route and routes else None,
        FIRST=rows * bool(routes),
        parts=parts,
        ROWS=rows,
        COLUMNS=op.x.width,
        WARPS=warps,
        DEPTH=config["runs"],
    )
    if route and not routes:
        routing.lower(route, site)


def _kept(op: ops.Linear) -> dict[str, Any] | None:
    """The prologue's results that other ops read, listed as operands are."""
    listed = None
    for place, out in enumerate(op.outs):
        if out:
            listed = {"at": out, "REGISTER": place, "WEIGHT": False, "operands": listed}
    return listed and {"operands": listed}


def _routing(op: ops.TopKRouter, site: Site) -> dict[str, Any]:
    values = {"ids": op.out_ids, "weights": op.out_weights, "logits": op.logits}
    numbers = {"scale": float(op.scale), "eps": float(op.eps), "tokens": site.shape.tokens}
    sizes = {"EXPERTS": op.logits.width, "ACTIVE": op.out_ids.width}
    own = {"bias": op.bias, "gains": op.gains, "SIGMOID": op.score == "sigmoid"}
    return values | numbers | sizes | own
