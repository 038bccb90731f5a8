"""Which float products run in integers of 13 bits, and their launch."""

from __future__ import annotations

from collections.abc import Sequence

from mag.kernels.backends.cpu.builder import Builder
from mag.kernels.backends.cpu.records import Record, array, pointer
from mag.kernels.ir import ops

_WIDEST = 4096  # columns, since a thread rounds a panel onto its stack
_GAINING = ("avx512", "avx2")  # others multiply words no faster than floats


def suits(b: Builder, gemm: ops.GEMM) -> bool:
    weight = gemm.weight
    allowed = b.rounds and weight.roundable and not (weight.layout.quantised or gemm.up)
    return allowed and weight.shape[1] <= _WIDEST and b.isa.name in _GAINING


def launch(b: Builder, x: ops.Value | int, width: int, gemms: Sequence[Record]) -> Record:
    own = {"words": b.floats(width // 2), "scales": b.floats(-(-width // 128)), "width": width}
    return b.launch("WordLinear", x=x, gemms=pointer(array([*gemms])), count=len(gemms), **own)
