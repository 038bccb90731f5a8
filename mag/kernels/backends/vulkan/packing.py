"""How matrices lie in memory, at the size that they have in their files.

A *block* is 32 weights of a row, and its *record* has their codes and then their lower scales and
minimums. A *band* is 8 rows. Its records are cut into planes of 16, 8, 4, 2 and 1 bytes, and each
plane is [blocks, rows], so that neighbouring threads read neighbouring bytes. The upper scales and
minimums of a two-level layout follow, as [super-groups, rows].

Codes of 4 to 6 bits have their low 4 in words whose byte i has codes i and 4 + i. The further bits
of code 4 j + i are in byte i of the words after those, from the lowest on as j rises.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import numpy.typing as npt

from mag.kernels.ir.weights import BF16, SUPER_GROUP, Layout, QuantizedTensor, Weight

if TYPE_CHECKING:
    import torch

BAND, BLOCK = 8, 32


@dataclass(frozen=True)
class BandLayout:
    """A matrix's sizes, or those of a stack of matrices end to end."""

    layout: Layout
    shape: tuple[int, ...]

    @classmethod
    def of(cls, weight: Weight) -> BandLayout:
        return cls(weight.layout, weight.shape)

    @property
    def blocks(self) -> int:
        return self.shape[-1] // BLOCK

    @property
    def bands(self) -> int:
        """Of one matrix."""
        return -(-self.shape[-2] // BAND)

    @property
    def all_bands(self) -> int:
        return self.bands * math.prod(self.shape[:-2])

    @property
    def groups(self) -> int:
        """In a block."""
        return self.layout.group and BLOCK // self.layout.group

    @cached_property
    def record_bytes(self) -> int:
        layout = self.layout
        if layout.compact:
            return layout.compact.size
        factors = self.groups * (1 + layout.has_minimum)
        return BLOCK * layout.bits // 8 + factors * (1 if layout.two_level else 2)

    @cached_property
    def band_bytes(self) -> int:
        uppers = (
            self.layout.two_level * (1 + self.layout.has_minimum) * self.shape[-1] // SUPER_GROUP
        )
        return -(-BAND * (self.blocks * self.record_bytes + 2 * uppers) // 16) * 16

    def part_bands(self, buffer_bytes: int) -> int:
        """The bands in each buffer, or 0 if one holds them all."""
        most = buffer_bytes // 2 // self.band_bytes  # drivers refuse sizes near their limit
        return most if most < self.all_bands else 0

    @cached_property
    def constants(self) -> dict[str, object]:
        """For `block.slang`."""
        layout, compact = self.layout, self.layout.compact
        table = bytes(value + 128 for value in layout.table)
        own: dict[str, object] = {
            "BITS": layout.bits,
            "BFLOAT": int(layout is BF16),
            "GROUPS": self.groups,
            "ZERO": 128 if table else layout.zero,
            "HAS_MINIMUM": int(layout.has_minimum),
            "TWO_LEVEL": int(layout.two_level),
            "TABLE": int(bool(table)),
            "TABLE_LOW": f"{int.from_bytes(table[:8], 'little'):#x}ull",
            "TABLE_HIGH": f"{int.from_bytes(table[8:], 'little'):#x}ull",
            "COMPACT": int(bool(compact)),
            "RECORD": self.record_bytes,
            "BLOCKS": self.blocks,
            "BAND_BYTES": self.band_bytes,
        }
        fields = vars(compact).items() if compact else ()
        return own | {name.upper(): value for name, value in fields if name not in ("grid", "size")}

    def pack(self, tensor: QuantizedTensor) -> torch.Tensor:
        """Whole bands of one matrix or whole matrices of a stack, as uint8 [bands, bytes]."""
        import torch
        from torch.nn.functional import pad

        def banded(field: torch.Tensor) -> torch.Tensor:
            """[..., rows, items, bytes] as [bands, items, rows, bytes]"""
            if missing := -field.shape[-3] % BAND:
                field = pad(field, (0, 0, 0, 0, 0, missing))
            return field.reshape(-1, BAND, *field.shape[-2:]).transpose(1, 2)

        records = banded(self._records(tensor))
        planes = list(records.split(_plane_widths(self.record_bytes), -1))
        if uppers := [u for u in (tensor.super_scales, tensor.super_minimums) if u is not None]:
            planes.append(banded(torch.stack(uppers, -1).view(torch.uint8)))
        packed, at = torch.zeros(len(records), self.band_bytes, dtype=torch.uint8), 0
        for plane in planes:
            target, item = packed[:, at : at + plane[0].numel()], f"V{plane.shape[-1]}"
            target.view(plane.shape).numpy().view(item)[...] = plane.numpy().view(item)
            at += plane[0].numel()
        return packed

    def _records(self, tensor: QuantizedTensor) -> torch.Tensor:
        import torch

        def by_block(field: torch.Tensor) -> torch.Tensor:
            own: torch.Tensor = (
                field.contiguous().view(torch.uint8).unflatten(-1, (self.blocks, -1))
            )
            return own

        bits, codes = self.layout.bits, by_block(tensor.codes)
        if self.layout.compact or not self.layout.quantised:
            return codes
        parts = [codes]
        if bits < 8:
            parts = [torch.from_numpy(words) for words in _narrowed(codes.numpy(), bits)]
        parts += [
            by_block(field) for field in (tensor.scales, tensor.minimums) if field is not None
        ]
        return torch.cat([part.contiguous().view(torch.uint8) for part in parts], -1)


def _narrowed(codes: npt.NDArray[np.uint8], bits: int) -> list[npt.NDArray[np.integer]]:
    """Blocks' words of low bits, and of further ones. NumPy shifts faster than torch."""
    words, more = codes.view(np.uint32), bits - 4
    low = words & 0x0F0F0F0F
    parts: list[npt.NDArray[np.integer]] = [low[..., ::2] | low[..., 1::2] << 4]
    if more:
        high = (words >> 4 & 0x01010101 * (2**more - 1)).reshape(*words.shape[:-1], more, -1)
        parts.append(sum(high[..., j] << more * j for j in range(1, 8 // more)) | high[..., 0])
    return parts


def _plane_widths(size: int) -> list[int]:
    return [16] * (size // 16) + [width for width in (8, 4, 2, 1) if size & width]
