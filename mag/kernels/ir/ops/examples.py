"""Seeded random weights, and short ways to write values, for ops' cases and for tests."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from random import Random
from typing import TYPE_CHECKING, Literal

from mag.kernels.ir.ops.base import Value
from mag.kernels.ir.weights import F32, Layout, Weight

if TYPE_CHECKING:
    import torch

    from mag.kernels.ir.weights import QuantizedTensor

_seeds = Random(0)


def reseed(name: str) -> None:
    """The weights that follow depend on `name` alone, and not on what was made before."""
    _seeds.seed(name)


def wide(width: int) -> Value:
    return Value(width, "float")


def last_row(width: int, kind: Literal["float", "index"] = "float") -> Value:
    return Value(width, kind, True)


def array(*shape: int, mean: float = 0.0, spread: float = 1.0) -> Weight:
    return _deferred(F32, shape, lambda random: _normal(F32, shape, mean, spread, random))


def matrix(layout: Layout, *shape: int, gain: float = 1.0) -> Weight:
    spread = gain * shape[-1] ** -0.5
    if layout.two_level or layout.table:
        return _deferred(layout, shape, lambda random: _coded(layout, shape, spread, random))
    return _deferred(layout, shape, lambda random: _normal(layout, shape, 0, spread, random))


def frequencies(count: int) -> Weight:
    def make(_: torch.Generator) -> QuantizedTensor:
        import torch

        from mag.kernels.ir.weights import QuantizedTensor

        return QuantizedTensor(F32, 10000.0 ** -(torch.arange(count) / count))

    return _deferred(F32, (count,), make)


def _deferred(
    layout: Layout, shape: tuple[int, ...], make: Callable[[torch.Generator], QuantizedTensor]
) -> Weight:
    """Its numbers are made when it is first read."""
    seed = _seeds.getrandbits(32)

    @cache
    def quantized() -> QuantizedTensor:
        import torch

        return make(torch.Generator().manual_seed(seed))

    def read(start: int, stop: int, device: torch.device) -> QuantizedTensor:
        return quantized().map(lambda field: field[start:stop].to(device))

    return Weight("random", shape, layout, read)


def _normal(
    layout: Layout, shape: tuple[int, ...], mean: float, spread: float, random: torch.Generator
) -> QuantizedTensor:
    import torch

    from mag.kernels.ir.quantise import quantise

    return quantise(mean + spread * torch.randn(shape, generator=random), layout)


def _coded(
    layout: Layout, shape: tuple[int, ...], spread: float, random: torch.Generator
) -> QuantizedTensor:
    """Random codes and scales, for the layouts that mag reads but never writes."""
    import torch

    from mag.kernels.ir.weights import QuantizedTensor

    def field(per: int, low: int, high: int, dtype: torch.dtype) -> torch.Tensor:
        size = (*shape[:-1], shape[-1] // per)
        return torch.randint(low, high, size, generator=random).to(dtype)

    if layout.compact:
        size = (*shape[:-1], shape[-1] // 32 * layout.compact.size)
        records = torch.randint(256, size, generator=random).to(torch.uint8)
        upper = field(256, 80, 120, torch.float32)
        lifts = upper * 1.5 if layout.has_minimum else None
        found = QuantizedTensor(layout, records, None, None, upper, lifts).dequantise().std()
        upper = (upper * spread / found).half()
        return QuantizedTensor(
            layout, records, None, None, upper, None if lifts is None else upper * 1.5
        )
    levels = 2**layout.bits
    codes = field(1, 0, levels, torch.uint8)
    if layout.table:
        levels = 2 * max(map(abs, layout.table))
    if not layout.two_level:
        scales = field(layout.group, -100, 100, torch.float32) * spread / (15 * levels)
        return QuantizedTensor(layout, codes, scales.half())
    upper = field(256, 80, 120, torch.float32) * spread / (1300 * levels)
    if not layout.has_minimum:
        scales = field(layout.group, -128, 128, torch.int8)
        return QuantizedTensor(layout, codes, scales, None, (upper / 2).half())
    scales = field(layout.group, 4, 60, torch.int8)
    minimums = scales + field(layout.group, -4, 5, torch.int8)
    middle = upper * (levels - 1) / 2
    return QuantizedTensor(layout, codes, scales, minimums, upper.half(), middle.half())
