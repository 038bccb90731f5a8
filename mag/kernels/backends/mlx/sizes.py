"""What `matrices.pack` makes of each layout. It needs neither MLX nor torch."""

from __future__ import annotations

from mag.kernels.ir.weights import MXFP4, NVFP4, Layout

LEAST_GROUP = 32  # of MLX's affine mode


def grid(layout: Layout) -> tuple[int, int, int]:
    """The lowest value, the step and the bits of evenly spaced values that hold a table's."""
    lowest, highest = min(layout.table), max(layout.table)
    if all(value % 2 for value in layout.table):
        return lowest, 2, ((highest - lowest) // 2).bit_length()
    bits = next(n for n in (5, 6, 8) if max(-lowest, highest + 1) <= 1 << (n - 1))
    return -(1 << (bits - 1)), 1, bits  # a power of two, so that a bias is as exact as its scale


def bits_per_weight(layout: Layout, *, wide: bool = False) -> float:
    """Of a GGUF file's matrix on a Mac. A `wide` one has float32 products, and so such scales."""
    if not layout.quantised:
        return layout.bits
    if layout in (MXFP4, NVFP4):
        return layout.bits + 8 / layout.group
    rounded = layout.group < LEAST_GROUP
    codes = 8 if rounded else grid(layout)[2] if layout.table else layout.bits
    return codes + 2 * (32 if wide or (layout.two_level and not rounded) else 16) / LEAST_GROUP
