"""Launches `cuda/linear_dots.cu`: all of an op's products for one, two or four rows, on Hopper.

A config has a block's "warps", the most "bands" that it takes, and the "runs" that a warp holds.
Registers are what lets one kernel ask for its weights while another runs, so few are left to spare.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from mag.kernels.backends.triton.core.launch import Card, Pointer, Site, around, cdiv, packing_of
from mag.kernels.backends.triton.gemm.parts import packing_constants, parts_of
from mag.kernels.backends.triton.rows.rowwise import normed_input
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


def registers(held: int, warps: int) -> int:
    held = 128 if 128 < held <= 144 and warps == 8 else held  # so that two blocks fit
    return min(cdiv(held, 8) * 8, 512 // cdiv(warps, 4) // 8 * 8, 255)


def shared_bytes(runs: int, rows: int, sums: int) -> int:
    """The inputs, and so many sums for each run and row."""
    return rows * (512 * runs + sums * (cdiv(runs, 4) | 1) * 16)


def suits(op: ops.Linear, rows: int) -> bool:
    return rows in (1, 2, 4) and 2 * rows * op.x.width <= _MOST_STAGED


def candidates(op: ops.Linear, rows: int, card: Card) -> list[Mapping[str, int]]:
    largest = max(op.gemms, key=lambda gemm: gemm.weight.size)
    bands = sum(cdiv(gemm.out.width, 16) for gemm in op.gemms if gemm.weight.layout.quantised)
    runs, each = cdiv(op.x.width, RUN), run_registers(largest.weight, largest.up)
    fused = int(bool(op.norm) and runs <= 12)
    usual = {"runs": 1, "warps": 8, "bands": 1, "norm": fused, "eager": 1, "spare": 40}
    if bands <= 3 * card.processors // 2 and runs <= 16:  # all is in registers before the wait
        at_once = usual | {"warps": max(runs, 2), "eager": int(rows == 1 and not op.norm)}
        halved = at_once | {"runs": 2, "warps": max(cdiv(runs, 2), 2)}
        return around(
            *((halved, at_once) if rows > 1 and runs > 8 else (at_once, halved)),
            {"eager": 1 - at_once["eager"]},
        )
    if runs <= 12:
        wide = {"runs": max(72 // each, 1), "bands": min(cdiv(bands, 2 * card.processors), 4)}
        return around(usual | wide, {"eager": 0}, {"runs": 1, "bands": 1})
    many = bands > 4 * card.processors
    long = {"runs": 2, "warps": 4, "spare": 72} if many else {"spare": 56}
    return around(usual | long, {"bands": 2}, {"runs": 2, "warps": 8, "spare": 56})


def lower(op: ops.Linear, site: Site) -> None:
    config, rows, runs = site.config, site.shape.rows_of(op.result), cdiv(op.x.width, RUN)
    warps, norm = config["warps"], op.norm if config["norm"] else None
    x: ops.Value | Pointer = op.x if norm else normed_input(op, site, rows)

    def bands(gemm: ops.GEMM) -> int:
        return min(config["bands"], 2 * warps // rows)

    def outputs(gemm: ops.GEMM) -> int:
        return bands(gemm) * (16 if gemm.weight.layout.quantised else 4)

    def constants(gemm: ops.GEMM) -> dict[str, Any]:
        own = {"P": packing_constants(gemm.weight), "UP": gemm.up and packing_constants(gemm.up)}
        return own | {"ACTIVATION": gemm.activation, "BANDS": bands(gemm)}

    def held(gemm: ops.GEMM) -> int:
        depth = min(config["runs"], cdiv(bands(gemm) * runs, warps))
        return depth * run_registers(gemm.weight, gemm.up, rows=rows)

    parts, count = parts_of(op, constants, lambda gemm: cdiv(gemm.out.width, outputs(gemm)))
    inputs = 8 * (rows + 1) * cdiv(runs, warps) - 16 if norm else 0
    sums = max(outputs(gemm) * (2 if gemm.up else 1) for gemm in op.gemms)
    site.launch_cuda(
        "linear_dots",
        (count,),
        warps=warps,
        shared_bytes=shared_bytes(runs, rows, sums),
        registers=registers(max(map(held, op.gemms)) + inputs + config["spare"], warps),
        eager=bool(config["eager"]),
        x=x,
        gain=norm and norm.weight,
        eps=float(norm.eps) if norm else 0.0,
        normed=norm and op.out_normed,
        parts=parts,
        ROWS=rows,
        COLUMNS=op.x.width,
        WARPS=warps,
        DEPTH=config["runs"],
        AHEAD=config.get("ahead", 0),
    )
