"""How a matrix is laid out on the GPU: in the order in which the tensor cores take it.

A quantised matrix is padded to *tiles* of 16 rows by 64 columns. Lane 4g + t of a warp takes 16
*pairs* of a tile: pair 8h + j is columns 8j + 2t and 8j + 2t + 1 of row g + 8h. So a warp's loads
are contiguous, and what it decodes is an operand already. In a 32-bit word, the two codes of a pair
sit 16 bits apart, so that one mask yields two float16. Codes of 5 and 6 bits keep 4 in the low
plane and the rest in a high one. Codes that index a table are ordered so that half h of a word,
once looked up, is a word of row g + 8h's 8-bit codes.

A *band* of 16 rows is [low codes | high codes | group scales | super scales], each tile by tile.
Scales are ordered by (g, h). Float matrices are plain rows.

A band of a `Compact` layout is [records | super scales | the address of its codebook, if it has
one], in the order of `records.py`. A tile has its records' first words, then their second ones, and
so on, and last a half or a byte or both for what is left of a record.
"""

from __future__ import annotations

from array import array
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any

from mag.kernels.ir.compact import Compact, codebook
from mag.kernels.ir.weights import SUPER_GROUP, Layout, Weight

if TYPE_CHECKING:
    import torch

    from mag.kernels.ir.weights import QuantizedTensor

BAND, TILE = 16, 64


@dataclass(frozen=True)
class Packing:
    """A kernel's compile-time view of a matrix. Offsets count words, or plain floats."""

    name: str
    columns: int
    tiles: int
    stride: int  # from band to band
    quantised: bool = False
    low_bits: int = 0
    high_bits: int = 0
    group: int = 0
    zero: int = 0
    table: tuple[int, ...] | None = None  # four int32, whose bytes are the entries plus `zero`
    has_minimum: bool = False
    two_level: bool = False
    scale_words: int = 0  # for each g of a tile
    high_at: int = 0
    scales_at: int = 0
    super_at: int = 0
    compact: Compact | None = None

    def __repr__(self) -> str:
        return f"{self.name}x{self.columns}"

    def size(self, rows: int) -> int:
        return -(-rows // BAND) * self.stride if self.quantised else rows * self.columns


@cache
def packing(layout: Layout, columns: int) -> Packing:
    tiles = -(-columns // TILE)
    if not layout.quantised:
        return Packing(layout.name, columns, tiles, BAND * columns)
    if c := layout.compact:
        super_at, supers = tiles * 8 * c.size, columns // SUPER_GROUP * (1 + layout.has_minimum)
        stride = super_at + 8 * supers + 4 * bool(c.grid)
        own: dict[str, Any] = {"has_minimum": layout.has_minimum, "super_at": super_at}
        own |= {"group": layout.group, "table": _table(layout.table or range(16)), "compact": c}
        return Packing(layout.name, columns, tiles, stride, quantised=True, **own)
    low_bits = 8 if layout.bits == 8 else 4
    numbers = 2 * TILE // layout.group * (1 + layout.has_minimum)  # in a tile's rows g and g + 8
    scale_words = numbers // (4 if layout.two_level else 2)
    scales_at = tiles * 32 * layout.bits
    super_at = scales_at + tiles * 8 * scale_words
    return Packing(
        name=layout.name,
        columns=columns,
        tiles=tiles,
        stride=super_at + 16 * (columns // SUPER_GROUP) * layout.two_level,
        quantised=True,
        low_bits=low_bits,
        high_bits=layout.bits - low_bits,
        group=layout.group,
        zero=128 if layout.table else layout.zero,
        table=_table(layout.table) or None,
        has_minimum=layout.has_minimum,
        two_level=layout.two_level,
        scale_words=scale_words,
        high_at=tiles * 32 * low_bits,
        scales_at=scales_at,
        super_at=super_at,
    )


def _table(entries: Iterable[int]) -> tuple[int, ...]:
    return tuple(array("i", bytes(entry + 128 for entry in entries)))


def dtype_of(weight: Weight) -> torch.dtype:
    """Of what `pack` makes of it."""
    import torch

    from mag.kernels.ir.quantise import FLOAT_TYPES

    return FLOAT_TYPES.get(weight.layout, torch.int32)


def matrix_bytes(weight: Weight) -> int:
    """Of a packed matrix, or of one in a stack."""
    *_, rows, columns = weight.shape
    return packing(weight.layout, columns).size(rows) * dtype_of(weight).itemsize


def pack(quantized: QuantizedTensor) -> torch.Tensor:
    """Whole matrices, or whole bands of one, as a flat tensor: int32 if quantised."""
    import torch

    layout = quantized.layout
    if not layout.quantised:
        return quantized.codes.flatten()

    def tiled(field: torch.Tensor, each: int) -> torch.Tensor:
        """[band, tile, g, h, each]"""
        rows, columns = field.shape[-2:]
        if rows % BAND or columns % each:
            field = torch.nn.functional.pad(field, (0, -columns % each, 0, -rows % BAND))
        return field.reshape(-1, 2, 8, field.shape[-1] // each, each).permute(0, 3, 2, 1, 4)

    def words(codes: torch.Tensor, bits: int) -> torch.Tensor:
        """Runs of (pair, member) codes, as the bytes of words."""
        split = codes.reshape(len(codes), -1, 2, 8 // bits, 2)  # word, byte, place, half
        merged = split[..., 0, :]
        for place in range(1, 8 // bits):
            merged = merged | split[..., place, :] << place * bits
        return merged.transpose(-1, -2)

    if c := layout.compact:
        return _joined(_record_parts(quantized, c, tiled))
    assert quantized.scales is not None
    codes = tiled(quantized.codes, TILE).unflatten(-1, (8, 4, 2))  # band, tile, g, h, j, t, member
    if layout.bits == 8:  # a lane's two rows go to two runs of 16 bytes
        parts = [words(codes.permute(0, 1, 3, 2, 5, 4, 6), 8)]
    elif layout.table:
        by_word = codes.unflatten(4, (4, 2)).permute(0, 1, 2, 6, 4, 3, 5, 7)  # g, t, j / 2, h, ...
        spaced = words(by_word, 8)
        parts = [spaced[..., 0] | spaced[..., 1] << 4]
    else:
        codes = codes.permute(0, 1, 2, 5, 3, 4, 6).contiguous()
        parts = [words(codes & 15, 4)]
        parts += [words(codes >> 4, layout.bits - 4)] if layout.bits > 4 else []

    scales = tiled(quantized.scales, TILE // layout.group)
    minimums = (
        None if quantized.minimums is None else tiled(quantized.minimums, TILE // layout.group)
    )
    if quantized.super_scales is None:
        parts.append(scales if minimums is None else torch.stack([scales, -minimums], -1))
    else:  # pairs (scale, minimum) or (scale, next scale), and the pair that they multiply
        lower = scales if minimums is None else torch.stack([scales, minimums], -1).flatten(-2)
        second = (
            quantized.super_scales
            if quantized.super_minimums is None
            else -quantized.super_minimums
        )
        parts.append(words(lower.contiguous().view(torch.uint8) ^ 128, 8))
        parts.append(torch.cat([tiled(quantized.super_scales, 1), tiled(second, 1)], -1))
    return _joined(parts)


def _record_parts(
    quantized: QuantizedTensor, c: Compact, tiled: Callable[[torch.Tensor, int], torch.Tensor]
) -> list[torch.Tensor]:
    import torch

    records = tiled(quantized.codes, 2 * c.size)
    records = records.transpose(2, 3).reshape(*records.shape[:2], 32, c.size)
    sizes = [4] * (c.size // 4) + [n for n in (2, 1) if c.size & n]
    uppers = (
        tiled(x, 1).transpose(2, 3)
        for x in (quantized.super_scales, quantized.super_minimums)
        if x is not None
    )
    parts = [
        torch.cat([x.flatten(2) for x in records.split(sizes, -1)], -1),
        torch.cat([*uppers], -1),
    ]
    if c.grid:
        address = codebook(c.grid, records.device).data_ptr()
        parts.append(torch.full((len(records), 2), address, device=records.device))
    return parts


def _joined(parts: list[torch.Tensor]) -> torch.Tensor:
    """Each is [bands, ...]."""
    import torch

    flat = [part.contiguous().flatten(1).view(torch.int32) for part in parts]
    return torch.cat(flat, 1).flatten()
