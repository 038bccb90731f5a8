"""The neutral form between a file's blocks and a backend's packing: a tensor for each field."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch

from mag.kernels.ir.weights import BF16, F16, F32, SUPER_GROUP, Layout, Weight

FLOAT_TYPES = {F32: torch.float32, F16: torch.float16, BF16: torch.bfloat16}


@dataclass(frozen=True)
class QuantizedTensor:
    """Rows of `layout`. Leading axes are shared by all fields; the last runs along the row."""

    layout: Layout
    codes: torch.Tensor  # uint8 [..., columns], or the floats themselves
    scales: torch.Tensor | None = None  # [..., columns / group]: float16, or int8 if two-level
    minimums: torch.Tensor | None = None  # likewise
    super_scales: torch.Tensor | None = None  # float16 [..., columns / SUPER_GROUP]
    super_minimums: torch.Tensor | None = None  # likewise

    def map(self, change: Callable[[torch.Tensor], torch.Tensor]) -> QuantizedTensor:
        """Apply one change of the leading axes, or of the device, to every field."""
        rest = (self.scales, self.minimums, self.super_scales, self.super_minimums)
        return QuantizedTensor(
            self.layout, change(self.codes), *(None if p is None else change(p) for p in rest)
        )

    def dequantise(self) -> torch.Tensor:
        """The weights in float32."""
        if self.scales is None:
            return self.codes.float()
        codes: torch.Tensor = self.codes.unflatten(-1, (-1, self.layout.group))
        if self.layout.table:
            groups = self.scales.new_tensor(self.layout.table, dtype=torch.float32)[codes.int()]
        else:
            groups = codes.float() - self.layout.zero
        groups *= self._per_group(self.scales, self.super_scales)
        if self.minimums is not None:
            groups -= self._per_group(self.minimums, self.super_minimums)
        return groups.flatten(-2)

    def _per_group(self, lower: torch.Tensor, upper: torch.Tensor | None) -> torch.Tensor:
        value = lower.float()
        if upper is not None:
            value = value * upper.float().repeat_interleave(SUPER_GROUP // self.layout.group, -1)
        return value[..., None]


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

    return Weight(name, tuple(quantized.codes.shape), quantized.layout, read)
