"""How a row is laid out on the GPU, in 32-bit words.

A row is [low codes | high codes | group scales | super scales]. A thread takes a *unit* of 16
weights. Codes of 5 and 6 bits keep 4 in the low plane and the rest in the high one. In any plane,
weights 2i and 2i + 1 of a word sit 16 bits apart, so one mask yields a pair of float16.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING

from mag.kernels.weights import SUPER_GROUP, Layout

if TYPE_CHECKING:
    import torch

    from mag.kernels.planes import Planes

UNIT = 16


@dataclass(frozen=True)
class Packing:
    """A kernel's compile-time view of a row. Float rows are plain, and counted in elements."""

    name: str
    columns: int
    stride: int  # from row to row
    quantised: bool = False
    low_bits: int = 0
    high_bits: int = 0
    zero: int = 0
    has_minimum: bool = False
    two_level: bool = False
    high_at: int = 0
    scales_at: int = 0
    super_at: int = 0

    def __repr__(self) -> str:
        return f"{self.name}x{self.columns}"

    @property
    def units(self) -> int:
        return self.columns // UNIT

    @property
    def element(self) -> str:
        return {"f32": "fp32", "f16": "fp16", "bf16": "bf16"}.get(self.name, "i32")


@cache
def packing(layout: Layout, columns: int) -> Packing:
    if not layout.quantised:
        return Packing(layout.name, columns, columns)
    low_bits = 8 if layout.bits == 8 else 4
    scale_bytes = (1 if layout.two_level else 2) * (1 + layout.has_minimum)
    high_at = columns * low_bits // 32
    scales_at = columns * layout.bits // 32
    super_at = scales_at + -(-columns // layout.group * scale_bytes // 4)
    end = super_at + columns // SUPER_GROUP * layout.two_level
    unit_words = low_bits // 2
    return Packing(
        layout.name,
        columns,
        -(-end // unit_words) * unit_words,
        True,
        low_bits,
        layout.bits - low_bits,
        layout.zero,
        layout.has_minimum,
        layout.two_level,
        high_at,
        scales_at,
        super_at,
    )


def pack_into(target: torch.Tensor, planes: Planes) -> None:
    """Fill `target` [..., stride], which holds int32 for quantised rows."""
    import torch

    def put(at: int, *interleaved: torch.Tensor | None) -> None:
        data = torch.stack([p for p in interleaved if p is not None], -1).flatten(-2)
        row = target.view(data.dtype)
        start = at * 4 // data.itemsize
        row[..., start : start + data.shape[-1]] = data

    def words(codes: torch.Tensor, bits: int) -> torch.Tensor:
        # [word, byte of a half, place in the byte, half] -> bytes [word, half, byte of a half]
        split = codes.unflatten(-1, (-1, 2, 8 // bits, 2))
        merged = split[..., 0, :]
        for place in range(1, 8 // bits):
            merged = merged | split[..., place, :] << place * bits
        return merged.transpose(-1, -2).flatten(-3)

    if not planes.layout.quantised:
        target.copy_(planes.codes)
        return
    row = packing(planes.layout, planes.codes.shape[-1])
    if row.high_bits:
        put(0, words(planes.codes & 15, 4))
        put(row.high_at, words(planes.codes >> 4, row.high_bits))
    else:
        put(0, words(planes.codes, row.low_bits))
    put(row.scales_at, planes.scales, planes.minimums)
    if planes.super_scales is not None:
        unused = planes.super_minimums is None
        second = torch.zeros_like(planes.super_scales) if unused else planes.super_minimums
        put(row.super_at, planes.super_scales, second)
