"""A `Linear`'s GEMMs as the CUDA C kernels take them: in parts, each of which runs one body."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

from mag.kernels.backends.triton.core.cuda_source import Constants, epilogue_of
from mag.kernels.backends.triton.core.launch import packing_of
from mag.kernels.backends.triton.core.packing import Packing
from mag.kernels.ir import ops
from mag.kernels.ir.weights import Weight


def readable(op: ops.Op) -> bool:
    """Whether these kernels can decode its weights. Compact layouts are left to Triton's."""
    return not any(weight.layout.compact for weight in op.find(Weight))


def packing_constants(weight: Weight) -> Constants:
    return _constants_of(packing_of(weight))


@cache
def _constants_of(packing: Packing) -> Constants:
    fields = {
        name: value for name, value in vars(packing).items() if name not in ("name", "compact")
    }
    return Constants(fields | {"tabled": bool(packing.table)})


def parts_of(
    op: ops.Linear,
    constants: Callable[[ops.GEMM], dict[str, Any]],
    blocks: Callable[[ops.GEMM], int],
) -> tuple[dict[str, Any] | None, int]:
    """The first part, for `with_gemm`, and the blocks of all. Small GEMMs go first."""
    groups: dict[tuple[Any, ...], list[ops.GEMM]] = {}
    for p in sorted(op.gemms, key=lambda gemm: gemm.weight.size):
        kinds = (value.kind for value in (p.out, *p.epilogue.values))
        key = repr(constants(p)), p.weight.layout, p.epilogue.code, *kinds
        groups.setdefault(key, []).append(p)
    part: dict[str, Any] | None = None
    end = total = sum(map(blocks, op.gemms))
    for gemms in reversed(groups.values()):
        listed: list[dict[str, Any]] = []
        for gemm in reversed(gemms):
            own = {"out": gemm.out, "weight": gemm.weight, "up": gemm.up, "width": gemm.out.width}
            own |= epilogue_of(gemm.epilogue)
            listed.insert(0, own | {"end": end, "begin": (end := end - blocks(gemm))})
        part = {"gemms": listed, "following": part, "COUNT": len(gemms), **constants(gemms[0])}
    return part, total
