"""Weights in the forms that MLX's own products read."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import mlx.core as mx
import torch

from mag.kernels.backends.mlx.sizes import LEAST_GROUP, grid
from mag.kernels.ir.quantise import quantise
from mag.kernels.ir.weights import MXFP4, NVFP4, Q8_MIN, QuantizedTensor, Weight

_READ_AT_ONCE = 1 << 24  # weights
_LARGEST_GROUP = 128  # of MLX's affine mode
_FLOAT4 = {  # MLX's mode, and the value of each of its scale bytes that is positive and finite
    MXFP4: ("mxfp4", torch.arange(-127, 128, dtype=torch.float64).exp2().float()),
    NVFP4: ("nvfp4", torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()),
}


@dataclass(frozen=True)
class Matrix:
    """[rows, columns], or a stack of them. With no `scales`, `codes` are the floats themselves."""

    codes: mx.array
    scales: mx.array | None = None
    biases: mx.array | None = None
    bits: int = 0
    group: int = 0
    mode: str = "affine"

    @property
    def nbytes(self) -> int:
        return sum(a.nbytes for a in (self.codes, self.scales, self.biases) if a is not None)

    def times(self, x: mx.array) -> mx.array:
        if self.scales is None:
            return x.astype(self.codes.dtype) @ self.codes.T
        return mx.quantized_matmul(x, self.codes, self.scales, self.biases, **self._format)

    def routed(self, x: mx.array, ids: mx.array, *, in_order: bool) -> mx.array:
        """`x` is [..., 1, columns], and `ids` has the number of each row's matrix."""
        routing: dict[str, Any] = {"rhs_indices": ids, "sorted_indices": in_order}
        if self.scales is None:
            return mx.gather_mm(x.astype(self.codes.dtype), self.codes.swapaxes(1, 2), **routing)
        return mx.gather_qmm(x, self.codes, self.scales, self.biases, **routing, **self._format)

    def rows(self, ids: mx.array) -> mx.array:
        if self.scales is None:
            return self.codes[ids].astype(mx.float32)
        part = replace(
            self,
            codes=self.codes[ids],
            scales=self.scales[ids],
            biases=None if self.biases is None else self.biases[ids],
        ).widened()
        assert part.scales is not None
        return mx.dequantize(part.codes, part.scales, part.biases, dtype=mx.float32, **self._format)

    def widened(self) -> Matrix:
        """For products in float32, in each of which MLX would convert the scales anew."""
        if self.scales is None or self.biases is None:
            return self
        scales, biases = self.scales.astype(mx.float32), self.biases.astype(mx.float32)
        return replace(self, scales=scales, biases=biases)

    def evaluated(self) -> Matrix:
        mx.eval(self.codes, self.scales, self.biases)
        return self

    @property
    def _format(self) -> dict[str, Any]:
        return {"group_size": self.group, "bits": self.bits, "mode": self.mode}


def pack(weight: Weight, half: mx.Dtype) -> Matrix:
    """Without loss, but for groups of 16 that no mode of MLX's holds: those are coded in 8 bits."""
    layout = weight.layout
    if not layout.quantised:
        (floats,) = _converted(weight, lambda quantized: [quantized.codes])
        array = mx.array(floats)
        return Matrix(array.astype(half) if half == mx.float32 else array).evaluated()
    if layout in _FLOAT4 and (parts := _converted(weight, _float4)):
        codes, scales = map(mx.array, parts)
        return Matrix(codes, scales, None, 4, layout.group, _FLOAT4[layout][0])
    words, *numbers = _converted(weight, _affine)
    group = LEAST_GROUP
    while group < _LARGEST_GROUP and all(n[..., ::2].equal(n[..., 1::2]) for n in numbers):
        group, numbers = 2 * group, [n[..., ::2] for n in numbers]  # as MLX's own files have them
    if half == mx.float16 and all(n.half().float().equal(n) for n in numbers):
        numbers = [n.half() for n in numbers]
    scales, biases = (mx.array(n.contiguous()) for n in numbers)
    return Matrix(mx.array(words), scales, biases, 32 * words.shape[-1] // weight.shape[-1], group)


def _converted(
    weight: Weight, convert: Callable[[QuantizedTensor], Sequence[torch.Tensor]]
) -> list[torch.Tensor]:
    """A slice at a time. If any slice gives nothing, so does this."""
    count, slices = weight.shape[0], []
    step = max(1, _READ_AT_ONCE * count // weight.size)
    for at in range(0, count, step):
        slices.append(convert(weight.read(at, min(at + step, count), torch.device("cpu"))))
        if not slices[-1]:
            return []
    return [torch.cat(parts) for parts in zip(*slices, strict=True)]


def _affine(quantized: QuantizedTensor) -> list[torch.Tensor]:
    """Words, scales and biases, such that weight = code * scale + bias."""
    quantized = quantized.expanded() if quantized.layout.compact else quantized
    if quantized.layout.group < LEAST_GROUP:
        quantized = quantise(quantized.dequantise(), Q8_MIN)
    layout, codes = quantized.layout, quantized.codes
    assert quantized.scales is not None
    scales = _flat(quantized.scales, quantized.super_scales)
    if quantized.minimums is not None:
        return [
            _words(codes, layout.bits),
            scales,
            -_flat(quantized.minimums, quantized.super_minimums),
        ]
    if not layout.table:
        return [_words(codes, layout.bits), scales, -layout.zero * scales]
    lowest, step, bits = grid(layout)
    codes = codes.new_tensor([(value - lowest) // step for value in layout.table])[codes.int()]
    return [_words(codes, bits), step * scales, lowest * scales]


def _float4(quantized: QuantizedTensor) -> list[torch.Tensor]:
    """Words and scale bytes, if a byte holds each scale. The layout's table is twice MLX's."""
    assert quantized.scales is not None
    known, scales = _FLOAT4[quantized.layout][1], 2 * quantized.scales.float()
    found = torch.searchsorted(known, scales.contiguous()).clamp_max(len(known) - 1)
    if not ((known[found] == scales) | (scales == 0)).all():
        return []
    return [_words(quantized.codes, 4), found.to(torch.uint8)]


def _flat(lower: torch.Tensor, upper: torch.Tensor | None) -> torch.Tensor:
    if upper is None:
        return lower.float()
    return lower.float() * upper.float().repeat_interleave(lower.shape[-1] // upper.shape[-1], -1)


def _words(codes: torch.Tensor, bits: int) -> torch.Tensor:
    """Each row as one stream of bits, lowest first. Eight codes close up within 64 bits."""
    codes = codes.clone(memory_format=torch.contiguous_format)
    if bits < 8:
        eight = codes.view(torch.int64)
        for run, low in ((1, 0x00FF00FF00FF00FF), (2, 0x0000FFFF0000FFFF), (4, 0xFFFFFFFF)):
            eight = eight & low | (eight >> 8 * run & low) << bits * run
        codes = eight.view(torch.uint8).unflatten(-1, (-1, 8))[..., :bits].flatten(-2)
    return codes.contiguous().view(torch.uint32)
