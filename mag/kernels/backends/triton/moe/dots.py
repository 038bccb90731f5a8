"""Launches `cuda/experts_dots.cu`: routed experts for a few tokens, on Hopper.

A config is as in `gemm/dots.py`, and its keys that begin with "down_" are for the second product.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from mag.kernels.backends.triton.core.cuda_source import epilogue_of
from mag.kernels.backends.triton.core.launch import Pointer, Site, around, cdiv
from mag.kernels.backends.triton.gemm.dots import RUN, registers, run_registers, shared_bytes
from mag.kernels.backends.triton.gemm.parts import packing_constants
from mag.kernels.backends.triton.moe.direct import first_stacks
from mag.kernels.ir import ops
from mag.kernels.ir.weights import Weight

_MOST_RUNS = 96  # of the second product's inputs, which are staged


def suits(op: ops.Experts) -> bool:
    active, (_, inner, width) = op.ids.width, op.up.shape
    return active <= 32 and active * cdiv(inner, RUN) <= _MOST_RUNS and (inner | width) % 8 == 0


def candidates(op: ops.Experts, rows: int) -> list[Mapping[str, int]]:
    first = {"runs": 2, "warps": 4, "bands": 1, "spare": 40}
    second = {"down_runs": 2, "down_warps": 8, "down_bands": 1, "down_spare": 40}
    runs = cdiv(op.x.width, RUN)
    wide = {"runs": 1, "warps": 8}
    if 8 < runs <= 12:
        wide |= {"warps": runs} if op.gate else {"bands": 2}
    if rows == 1:
        if 8 < (inner_runs := cdiv(op.up.shape[1], RUN)) <= 12:
            second["down_warps"] = inner_runs
        if op.ids.width * inner_runs >= 6 * second["down_warps"]:
            second["down_runs"] = 3
        return around(first | second | {"eager": 1} | wide, first, {"down_runs": 1})
    return around(
        first | second | {"eager": 1, "down_runs": 1, "bands": 2},
        {"warps": 8, "bands": 4},
        {"down_runs": 2},
    )


def lower(op: ops.Experts, site: Site, *, places: Pointer | None = None) -> None:
    (_, inner, width), rows, active = op.up.shape, site.shape.rows, op.ids.width
    hidden, (gate, up) = site.temporary("fp16", rows * active * inner), first_stacks(op)

    def launch(weight: Weight, items: int, runs: int, prefix: str, **arguments: Any) -> None:
        depth, warps, bands, spare = (
            site.config[prefix + key] for key in ("runs", "warps", "bands", "spare")
        )
        second = arguments.get("up")
        turns = cdiv(bands * runs, warps)
        held = min(depth, turns) * run_registers(weight, second)
        held += 16 * (turns > depth and runs % 8 > 0)  # a loop then works out bands and runs
        site.launch_cuda(
            "experts_dots",
            (cdiv(weight.shape[1], 16 * bands), items),
            warps=warps,
            shared_bytes=shared_bytes(runs, 1, 16 * bands * (2 if second else 1)),
            registers=registers(held + spare, warps),
            weight=weight,
            width=weight.shape[1],
            ids=op.ids,
            weights=op.weights,
            places=places,
            P=packing_constants(weight),
            ACTIVE=active,
            WARPS=warps,
            DEPTH=depth,
            BANDS=bands,
            **arguments,
        )

    first: dict[str, Any] = {"out": hidden, "x": op.x, "up": up}
    first |= {"FIRST": True, "UP": packing_constants(up or gate), **epilogue_of(op.hidden)}
    launch(gate, rows * active, cdiv(width, RUN), "", **first)
    second = {"out": op.out, "x": hidden, "bias": op.bias, **epilogue_of(op.epilogue)}
    second |= {"FIRST": False, "eager": bool(site.config["eager"])}
    launch(op.down, rows, active * cdiv(inner, RUN), "down_", **second)
