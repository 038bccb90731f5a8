"""Launches `cuda/linear_product.cu`: all of an op's products at once, for many rows, on Hopper."""

from __future__ import annotations

from collections.abc import Mapping

from mag.kernels.backends.triton.core.launch import (
    Card,
    Site,
    around,
    cdiv,
    covering,
    packing_of,
)
from mag.kernels.backends.triton.gemm.parts import parts_of, readable
from mag.kernels.backends.triton.gemm.tiling import Tiling, resident_blocks
from mag.kernels.backends.triton.rows.rowwise import prologue_result
from mag.kernels.ir import ops
from mag.kernels.ir.weights import Weight


def suits(op: ops.Linear, card: Card) -> bool:
    """Its weights are mostly quantised, and its rows of input are whole runs of 16 bytes."""
    largest = max((gemm.weight for gemm in op.gemms), key=lambda weight: weight.size)
    quantised = any(w.layout.quantised for w in op.find(Weight) if w.size >= largest.size // 2)
    gated = all(p.weight.layout.quantised and p.up.layout.quantised for p in op.gemms if p.up)
    halves = bool(op.prologue) or op.x.kind == "half"
    return card.cuda_c and readable(op) and quantised and gated and halves and op.x.width % 8 == 0


def is_wide(op: ops.Linear, card: Card) -> bool:
    return sum(gemm.out.width for gemm in op.gemms) > 64 * card.processors


def candidates(op: ops.Linear, rows: int, card: Card) -> list[Mapping[str, int]]:
    def sized(each: int, warps: int, bands: int, step: int, kib: int, waves: int) -> dict[str, int]:
        """The columns are split until there are blocks for so many waves."""
        width = sum(gemm.out.width * (2 if gemm.up else 1) for gemm in op.gemms)
        blocks, split = cdiv(width, 16 * warps * bands) * cdiv(rows, each), 1
        tiles = packing_of(op.gemms[0].weight).tiles
        while split < min(8, tiles // 2) and 2 * split * blocks <= waves * card.processors:
            split *= 2
        own = {"rows": each, "warps": warps, "bands": bands, "step": step, "kib": kib}
        return own | {"split": split}

    if rows <= 32:
        each = max(covering(rows), 8)
        shallow = sized(each, 4, 2 if rows <= 16 else 1, 2, 56, 3)
        deep = sized(each, 4, 2, 2, 110, 2)
        usual = (shallow, deep) if is_wide(op, card) else (deep, shallow)
        narrow = rows == 16 and sum(gemm.out.width for gemm in op.gemms) <= 12 * card.processors
        return around(
            *[sized(each, 2, 1, 4, 110, 2)] * narrow, *usual, sized(each, 8, 1, 2, 110, 2)
        )
    if rows <= 96:
        each = next(n for n in (48, 64, 96) if n >= rows)
        return around(sized(each, 4, 2, 1, 74, 2), sized(each, 8, 2, 1, 110, 1))
    sizes = [sized(128, 8, 2, 1, 200, 1), sized(128, 4, 2, 1, 110, 1), sized(64, 4, 2, 1, 74, 1)]
    sizes.sort(key=lambda config: config["split"] > 1)  # adding so many sums is slow
    return around(*sizes)


def lower(op: ops.Linear, site: Site) -> None:
    rows, config = site.shape.rows_of(op.gemms[0].out), site.config
    x = prologue_result(op, site)
    tilings = {gemm: Tiling.of(gemm.weight, gemm.up, config) for gemm in op.gemms}
    parts, blocks = parts_of(
        op,
        lambda gemm: {"TILING": tilings[gemm].constants(gemm.out.kind, gemm.out.width)},
        lambda gemm: tilings[gemm].blocks(gemm.out.width),
    )
    turns, size = cdiv(rows, config["rows"]), max(tiling.bytes for tiling in tilings.values())
    site.launch_cuda(
        "linear_product",
        (blocks * turns * config["split"],),
        warps=config["warps"],
        shared_bytes=size,
        blocks=resident_blocks(config, size),
        cluster=config["split"],
        x=x,
        parts=parts,
        rows=rows,
        turns=turns,
        counted=int(site.shape.sessions == 1 and rows == site.shape.rows),
        N=config["rows"],
        SPLIT=config["split"],
    )
