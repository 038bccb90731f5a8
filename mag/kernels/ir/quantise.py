"""Rounds floats to a layout, and holds the result as a weight."""

from __future__ import annotations

import torch

from mag.kernels.ir.weights import BF16, F16, F32, Layout, QuantizedTensor, Weight

FLOAT_TYPES = {F32: torch.float32, F16: torch.float16, BF16: torch.bfloat16}


def quantise(values: torch.Tensor, layout: Layout) -> QuantizedTensor:
    """Round to the nearest code of a float or one-level layout. This is also the KV codec."""
    if not layout.quantised:
        return QuantizedTensor(layout, values.to(FLOAT_TYPES[layout]))
    if layout.two_level or layout.table:
        raise ValueError(f"{layout.name} is read from files, never written")
    groups = values.float().unflatten(-1, (-1, layout.group))
    top = 2**layout.bits - 1
    minimums = None
    if layout.has_minimum:
        low, high = groups.aminmax(dim=-1)
        minimums, scales = (-low).half(), ((high - low) / top).half()
        groups = groups + minimums.float()[..., None]
    else:
        scales = (groups.abs().amax(-1) / (top - layout.zero)).half()
    steps = groups / scales.float().clamp_min(1e-30)[..., None]
    codes = (steps.round_() + layout.zero).clamp_(0, top).to(torch.uint8)
    return QuantizedTensor(layout, codes.flatten(-2), scales, minimums)


def held(name: str, quantized: QuantizedTensor) -> Weight:
    """A weight whose numbers are already in memory."""

    def read(start: int, stop: int, device: torch.device) -> QuantizedTensor:
        return quantized.map(lambda field: field[start:stop].to(device))

    *rows, columns = quantized.codes.shape
    if compact := quantized.layout.compact:
        columns = columns // compact.size * 32
    return Weight(name, (*rows, columns), quantized.layout, read)
