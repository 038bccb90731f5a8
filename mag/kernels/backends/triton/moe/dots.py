"""Launches `cuda/experts_dots.cu`: routed experts for a few tokens, on Hopper."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from mag.kernels.backends.triton.core.launch import Pointer, Site, around, cdiv
from mag.kernels.backends.triton.gemm.dots import (
    RUN,
    resident_blocks,
    run_registers,
    shared_bytes,
    spread,
)
from mag.kernels.backends.triton.gemm.parts import packing_constants
from mag.kernels.backends.triton.moe.direct import first_stacks
from mag.kernels.ir import ops
from mag.kernels.ir.weights import Weight


def candidates() -> list[Mapping[str, int]]:
    return around({"runs": 1, "down_runs": 2}, {"down_runs": 1}, {"down_runs": 4}, {"runs": 2})


def lower(op: ops.Experts, site: Site, *, places: Pointer | None = None) -> None:
    (_, inner, width), rows, active = op.up.shape, site.shape.rows, op.ids.width
    hidden, (gate, up) = site.temporary("fp16", rows * active * inner), first_stacks(op)

    def launch(weight: Weight, items: int, shares: dict[str, int], **arguments: Any) -> None:
        site.launch_cuda(
            "experts_dots",
            (cdiv(weight.shape[1], 16), items),
            warps=shares["WARPS"],
            shared_bytes=shared_bytes(shares["WARPS"], 1),
            blocks=resident_blocks(shares, run_registers(weight, arguments.get("up")), 20),
            weight=weight,
            width=weight.shape[1],
            ids=op.ids,
            weights=op.weights,
            places=places,
            P=packing_constants(weight),
            ACTIVE=active,
            **shares,
            **arguments,
        )

    first: dict[str, Any] = {"out": hidden, "x": op.x, "up": up}
    first |= {"FIRST": True, "UP": packing_constants(up or gate), "ACTIVATION": op.activation}
    launch(gate, rows * active, spread(cdiv(width, RUN), site.config["runs"]), **first)
    shares = spread(active * cdiv(inner, RUN), site.config["down_runs"])
    second = {"out": op.out, "x": hidden, "residual": op.residual, "scale": float(op.scale)}
    launch(op.down, rows, shares, FIRST=False, **second)
