"""How a block of `cuda/product.cuh` takes its share of a product, and its room in shared memory."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from mag.kernels.backends.triton.core.launch import cdiv, packing_of
from mag.kernels.backends.triton.core.packing import BAND
from mag.kernels.backends.triton.gemm.parts import packing_constants
from mag.kernels.ir.weights import Weight

_SHARED_KIB = 227  # of a processor; each block also takes 1
_REGISTERS = {8: 80, 16: 96, 64: 168}  # of a thread, by the most rows


@dataclass(frozen=True)
class Tiling:
    """From a config, whose keys are these fields and "kib", the shared memory of a block."""

    weight: Weight
    up: Weight | None
    rows: int  # of input, at most
    warps: int
    bands: int  # of a warp; 2 with an up matrix
    step: int  # tiles in a stage
    stages: int
    split: int  # blocks that share the columns
    bytes: int

    @classmethod
    def of(
        cls,
        weight: Weight,
        up: Weight | None,
        config: Mapping[str, int],
    ) -> Tiling:
        """Where too few stages fit, they get fewer tiles, and then a warp fewer bands."""
        tiles = packing_of(weight).tiles
        rows, warps, split = config["rows"], config["warps"], config["split"]
        sizes = [
            (step, 2 if up else config["bands"]) for step in (4, 2, 1) if step <= config["step"]
        ]
        for step, bands in sizes + [(1, 1)] * (not up):
            each = _band_bytes(weight, step) + (bands - 1) * _band_bytes(up or weight, step)
            stage, steps = warps * each + step * rows * 128, cdiv(cdiv(tiles, step), split)
            stages = min(max((config["kib"] << 10) // stage, 3), steps)
            if stages * stage <= config["kib"] << 10:
                break
        sums = warps * max(rows * bands * 64 * (split > 1), 1024)
        size = max(stages * stage, sums)
        return cls(weight, up, rows, warps, bands, step, stages, split, size)

    def blocks(self, width: int) -> int:
        """Or clusters, for a matrix of so many rows."""
        return cdiv(width, BAND * self.warps * (1 if self.up else self.bands))

    def constants(self, kind: str, width: int) -> dict[str, Any]:
        """For outputs of such a kind and width."""
        own = {name: field for name, field in vars(self).items() if type(field) is int}
        return own | {
            "p": packing_constants(self.weight),
            "up": self.up and packing_constants(self.up),
            "whole_chunks": kind == "half" and width % 8 == 0,
        }


def resident_blocks(config: Mapping[str, int], shared_bytes: int) -> int:
    """How many a processor should have registers for. With few rows, half are the next kernel's."""
    registers = next((n for rows, n in _REGISTERS.items() if config["rows"] <= rows), 255)
    by_registers = (1 << 16) // (32 * config["warps"] * registers)
    return max(min(by_registers, _SHARED_KIB // (cdiv(shared_bytes, 1024) + 1)), 1)


def _band_bytes(weight: Weight, step: int) -> int:
    p = packing_of(weight)
    if not p.quantised:
        return step * 128 * weight.layout.bits
    return step * (128 * (p.low_bits + p.high_bits) + 32 * p.scale_words) + 64 * p.two_level
