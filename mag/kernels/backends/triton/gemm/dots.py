"""Launches `cuda/linear_dots.cu`: all of an op's products for one to four rows, on Hopper."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from mag.kernels.backends.triton.core.launch import Site, around, cdiv
from mag.kernels.backends.triton.gemm.parts import packing_constants, parts_of
from mag.kernels.ir import ops
from mag.kernels.ir.weights import Weight

RUN = 256  # columns
_MOST_WARPS = 16


def spread(runs: int, depth: int) -> dict[str, int]:
    """Warps that take `depth` runs at once, in the fewest and most even rounds."""
    rounds = cdiv(runs, _MOST_WARPS * depth)
    return {"WARPS": max(cdiv(runs, rounds * depth), 2), "DEPTH": min(depth, runs)}


def resident_blocks(shares: Mapping[str, int], held: int, spare: int) -> int:
    """How many a processor should have registers for, if a lane holds so many of each run."""
    registers = cdiv(min(shares["DEPTH"] * held + spare, 255), 8) * 8
    return min(max((1 << 16) // (32 * shares["WARPS"] * registers), 1), 16)


def run_registers(*weights: Weight | None) -> int:
    """For one row of input, and a run of each matrix."""
    return 8 + sum(4 * min(weight.layout.bits, 8) + 4 for weight in weights if weight)


def shared_bytes(warps: int, rows: int) -> int:
    return 33 * rows * cdiv(warps, 4) * 16


def candidates(op: ops.Linear) -> list[Mapping[str, int]]:
    return around({"runs": 1 if op.x.width <= 8 * RUN else 2}, {"runs": 2}, {"runs": 1})


def lower(op: ops.Linear, site: Site) -> None:
    def constants(gemm: ops.GEMM) -> dict[str, Any]:
        up = gemm.up and packing_constants(gemm.up)
        return {"P": packing_constants(gemm.weight), "UP": up, "ACTIVATION": gemm.activation}

    def blocks(gemm: ops.GEMM) -> int:
        return cdiv(gemm.out.width, 16 if gemm.weight.layout.quantised else 4)

    rows, shares = site.shape.rows_of(op.result), spread(cdiv(op.x.width, RUN), site.config["runs"])
    parts, count = parts_of(op, constants, blocks)
    held = max(run_registers(gemm.weight, gemm.up) for gemm in op.gemms) + 8 * (rows - 1)
    site.launch_cuda(
        "linear_dots",
        (count + rows * bool(op.out_normed),),
        warps=shares["WARPS"],
        shared_bytes=shared_bytes(shares["WARPS"], rows),
        blocks=resident_blocks(shares, held, 20 * rows + 28 * (shares["DEPTH"] - 1)),
        x=op.x,
        gain=op.norm and op.norm.weight,
        eps=float(op.norm.eps) if op.norm else 0.0,
        normed=op.out_normed,
        parts=parts,
        ROWS=rows,
        COLUMNS=op.x.width,
        **shares,
    )
