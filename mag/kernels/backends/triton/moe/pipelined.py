"""Launches `cuda/experts_product.cu`: routed experts for any number of tokens, on Hopper.

A config is as in `gemm/tiling.py`. Keys that begin with "down_" are for the second product.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from mag.kernels.backends.triton.core.cuda_source import epilogue_of
from mag.kernels.backends.triton.core.launch import Card, Pointer, Site, around
from mag.kernels.backends.triton.gemm.parts import readable
from mag.kernels.backends.triton.gemm.tiling import Tiling, resident_blocks
from mag.kernels.backends.triton.moe import direct, grouped
from mag.kernels.ir import ops
from mag.kernels.ir.weights import Weight

_UNSORTED_PAIRS = 512  # at most; each block then finds its own
# The tile for so many pairs at most, and the smaller ones for an expert that has fewer.
_SIZES = {8: (8,), 16: (8, 16), 32: (8, 16, 32), 64: (16, 32, 48, 64), 96: (32, 64, 96)}
_SIZES |= {128: (32, 64, 96, 128), 160: (32, 64, 128, 160)}


def suits(op: ops.Experts, card: Card) -> bool:
    return card.cuda_c and readable(op) and direct.suits(op) and op.x.kind == "half"


def candidates(op: ops.Experts, rows: int) -> list[Mapping[str, int]]:
    each = rows * op.ids.width / op.count
    usual = {"warps": 4, "bands": 2, "split": 1}
    if each <= 3:
        few = usual | {"rows": 8, "step": 4, "kib": 74}
        found = around(few, {"step": 2, "kib": 36}, {"rows": 16, "step": 2, "kib": 54})
        small = few | {"down_bands": 1, "down_step": 2, "down_kib": 24}  # many blocks at once
        return [small, *found] if op.up.shape[1] <= 512 else [*found, small]
    if each <= 16:
        return around(usual | {"rows": 32, "step": 2, "kib": 74}, {"rows": 16, "kib": 54})
    if each <= 48:
        many = usual | {"rows": 64, "step": 1, "kib": 74}
        return around(many, {"step": 2, "kib": 110}, {"warps": 8, "step": 2, "kib": 200})
    return around(
        usual | {"rows": 160, "step": 1, "warps": 8, "kib": 200}, {"warps": 4, "kib": 110}
    )


def lower(op: ops.Experts, site: Site, *, places: Pointer | None = None) -> None:
    _, inner, width = op.up.shape
    rows, active, config = site.shape.rows, op.ids.width, site.config
    hidden, results = (site.temporary("fp16", rows * active * n) for n in (inner, width))
    items = rows * active
    of_down = {key.removeprefix("down_"): n for key, n in config.items() if "down_" in key}
    pairs: dict[str, Any] = {"tiles": None, "ids": op.ids, "PAIRS": items}
    if items > _UNSORTED_PAIRS:
        lists, tiles, items = grouped.launch_lists(op, site, config["rows"])
        pairs = {"tiles": tiles, "lists": lists, "rows": rows}

    def multiply(
        out: Pointer,
        x: ops.Value | Pointer,
        weight: Weight,
        up: Weight | None,
        epilogue: ops.Formula,
    ) -> None:
        first, columns = out is hidden, weight.shape[1]
        own = config if first else {**config, "split": 1, **of_down}
        tiling = Tiling.of(weight, up, own)
        size = tiling.bytes + 4 * tiling.rows + 16
        site.launch_cuda(
            "experts_product",
            (tiling.blocks(columns) * tiling.split, items),
            warps=tiling.warps,
            shared_bytes=size,
            blocks=resident_blocks(own, size),
            cluster=tiling.split,
            gemm={"out": out, "width": columns, **epilogue_of(epilogue)},
            width=columns,
            x=x,
            weight=weight,
            up=up,
            places=places,
            **pairs,
            SHARE=active if first else 1,
            EARLY=not first,
            SIZES=_SIZES[tiling.rows],
            TILING=tiling.constants("half", columns),
        )

    multiply(hidden, op.x, *direct.first_stacks(op), op.hidden)
    multiply(results, hidden, op.down, None, grouped.down_epilogue(op))
    grouped.launch_sum(op, site, results)
