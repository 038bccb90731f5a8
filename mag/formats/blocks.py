"""Unpacks a file's blocks, in torch ops, so that it happens on whichever device holds the bytes.

Each unpacker takes uint8 [..., blocks, bytes], and returns planes of [..., blocks, numbers].
Scales of other types than float16 are rounded to it; where that overflows, so does `unpack`.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from mag.formats.encodings import FP8, Affine, Encoding
from mag.kernels.ir import weights as layouts
from mag.kernels.ir.quantise import FLOAT_TYPES
from mag.kernels.ir.weights import QuantizedTensor


def unpack(encoding: Encoding, rows: Tensor) -> QuantizedTensor:
    """`rows` is uint8 [..., bytes of a row]."""
    if encoding.weights == 1:
        return QuantizedTensor(encoding.layout, rows.view(FLOAT_TYPES[encoding.layout]))
    blocks = torch.unflatten(rows, -1, (-1, encoding.size))
    if isinstance(encoding, Affine):
        planes = _affine(blocks, encoding)
    elif encoding is FP8:
        weights = _signed_e4m3(blocks[..., :-4]) * _numbers(blocks[..., -4:], torch.float32)
        planes = QuantizedTensor(encoding.layout, _narrowed(weights, 1))
    elif encoding.name in _FLOAT4:
        codes, scales = _FLOAT4[encoding.name](blocks)
        if encoding.scaled:
            scales = scales * _numbers(blocks[..., -4:], torch.float32)
        largest = max(encoding.layout.table)
        planes = QuantizedTensor(
            encoding.layout, codes, _narrowed(scales / 2, largest)
        )  # a doubled table
    else:
        planes = _UNPACKERS[encoding.name](blocks)
    return planes.map(lambda plane: plane.flatten(-2).contiguous())


def _numbers(field: Tensor, dtype: torch.dtype) -> Tensor:
    """Copied first, since the field need not be aligned."""
    return field.flatten().clone().view(dtype).view(*field.shape[:-1], -1).float()


def _narrowed(scales: Tensor, largest_code: int) -> Tensor:
    if not (scales.abs() * largest_code <= torch.finfo(torch.float16).max).all():
        raise OverflowError
    return scales.half()


def _half(blocks: Tensor, at: int) -> Tensor:
    return blocks.view(torch.float16)[..., at // 2 : at // 2 + 1]


def _fields(packed: Tensor, bits: int, run: int) -> Tensor:
    """For each `run` of bytes: their lowest `bits`, then their next `bits`, and so on."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=packed.device)[:, None]
    fields = torch.unflatten(packed, -1, (-1, 1, run)) >> shifts
    return fields.bitwise_and_(2**bits - 1).flatten(-3)


def _q8_0(b: Tensor) -> QuantizedTensor:
    return QuantizedTensor(layouts.Q8, b[..., 2:] ^ 128, _half(b, 0))


def _q4_0(b: Tensor) -> QuantizedTensor:
    return QuantizedTensor(layouts.Q4, _fields(b[..., 2:], 4, 16), _half(b, 0))


def _q4_1(b: Tensor) -> QuantizedTensor:
    """The file adds its offset, and the layout subtracts its minimum."""
    return QuantizedTensor(layouts.Q4_MIN, _fields(b[..., 4:], 4, 16), _half(b, 0), -_half(b, 2))


def _q5_0(b: Tensor) -> QuantizedTensor:
    codes = _fields(b[..., 6:], 4, 16).add_(_fields(b[..., 2:6], 1, 1), alpha=16)
    return QuantizedTensor(layouts.Q5, codes, _half(b, 0))


def _q5_1(b: Tensor) -> QuantizedTensor:
    codes = _fields(b[..., 8:], 4, 16).add_(_fields(b[..., 4:8], 1, 1), alpha=16)
    return QuantizedTensor(layouts.Q5_MIN, codes, _half(b, 0), -_half(b, 2))


def _signed_scales(low: Tensor, high: Tensor) -> Tensor:
    return low.add_(high, alpha=16).view(torch.int8) - 32


def _q3_k(b: Tensor) -> QuantizedTensor:
    """The file's codes count from -4, and the layout's from -8."""
    codes = _fields(b[..., 32:96], 2, 32).add_(_fields(b[..., :32], 1, 32), alpha=4).add_(4)
    scales = _signed_scales(_fields(b[..., 96:104], 4, 8), _fields(b[..., 104:108], 2, 4))
    return QuantizedTensor(layouts.Q3_K, codes, scales, None, _half(b, 108))


def _k_scales(b: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Two float16, then eight scales and eight minimums of 6 bits each in 12 bytes."""
    scales, minimums, rest = b[..., 4:8], b[..., 8:12], b[..., 12:16]
    scales = torch.cat([scales & 63, (rest & 15) | (scales >> 6 << 4)], -1)
    minimums = torch.cat([minimums & 63, (rest >> 4) | (minimums >> 6 << 4)], -1)
    return scales.view(torch.int8), minimums.view(torch.int8), _half(b, 0), _half(b, 2)


def _q4_k(b: Tensor) -> QuantizedTensor:
    return QuantizedTensor(layouts.Q4_K, _fields(b[..., 16:], 4, 32), *_k_scales(b))


def _q5_k(b: Tensor) -> QuantizedTensor:
    codes = _fields(b[..., 48:], 4, 32).add_(_fields(b[..., 16:48], 1, 32), alpha=16)
    return QuantizedTensor(layouts.Q5_K, codes, *_k_scales(b))


def _q6_k(b: Tensor) -> QuantizedTensor:
    codes = _fields(b[..., :128], 4, 64).add_(_fields(b[..., 128:192], 2, 32), alpha=16)
    return QuantizedTensor(
        layouts.Q6_K, codes, b[..., 192:208].view(torch.int8), None, _half(b, 208)
    )


def _iq4_nl(b: Tensor) -> QuantizedTensor:
    return replace(_q4_0(b), layout=layouts.IQ4_NL)


def _iq4_xs(b: Tensor) -> QuantizedTensor:
    scales = _signed_scales(_fields(b[..., 4:8], 4, 1), _fields(b[..., 2:4], 2, 1))
    return QuantizedTensor(layouts.IQ4_XS, _fields(b[..., 8:], 4, 16), scales, None, _half(b, 0))


@cache
def _iq3_grid() -> Tensor:
    """512 runs of four positive weights, as int32 whose bytes are the layout's codes."""
    from gguf.quants import IQ3_S  # slow to import

    IQ3_S.init_grid()
    codes = (torch.tensor(IQ3_S.grid) - min(layouts.IQ3_S.table)) / 2
    return codes.to(torch.uint8).flatten().view(torch.int32)


def _iq3_s(b: Tensor) -> QuantizedTensor:
    """Indices of 9 bits into a grid, and a sign for each weight, which mirrors its code."""
    index = b[..., 2:66].int().add_(_fields(b[..., 66:74], 1, 1), alpha=256)
    codes = _iq3_grid().to(b.device).index_select(0, index.flatten()).view(torch.uint8)
    codes = codes.view(*b.shape[:-1], -1) ^ _fields(b[..., 74:106], 1, 1).mul_(15)
    scales = _fields(b[..., 106:], 4, 1).mul_(2).add_(1).view(torch.int8)
    return QuantizedTensor(layouts.IQ3_S, codes, scales, None, _half(b, 0))


def _e8m0(field: Tensor) -> Tensor:
    return (field.int() << 23).view(torch.float32)


def _e4m3(field: Tensor) -> Tensor:
    """Its bits, moved up, are a float16 256 times smaller. The sign is unused, and NaN means 0."""
    bits = (field & 127).masked_fill_(field == 127, 0).short() << 7
    return bits.view(torch.float16).float() * 256


def _signed_e4m3(field: Tensor) -> Tensor:
    return field.view(torch.float8_e4m3fn).float()


def _stream(packed: Tensor, bits: int) -> Tensor:
    """Codes that follow each other from the lowest bit up. Eight of them fill `bits` bytes."""
    runs, codes = torch.unflatten(packed, -1, (-1, bits)), []
    for byte, shift in (divmod(i * bits, 8) for i in range(8)):
        code = runs[..., byte] >> shift
        if shift + bits > 8:
            code |= runs[..., byte + 1] << 8 - shift
        codes.append(code.bitwise_and_(2**bits - 1))
    return torch.stack(codes, -1).flatten(-2)


def _affine(b: Tensor, encoding: Affine) -> QuantizedTensor:
    """A group that is longer than the layout's becomes several."""
    at, layout = encoding.weights * encoding.bits // 8, encoding.layout
    numbers = _numbers(b[..., at:], FLOAT_TYPES[encoding.numbers])
    scales = _narrowed(numbers[..., :1], 2**encoding.bits - 1)
    minimums = _narrowed(-numbers[..., 1:], 1)
    groups = (*b.shape[:-1], encoding.weights // layout.group)
    codes = _stream(b[..., :at], encoding.bits)
    return QuantizedTensor(layout, codes, scales.expand(groups), minimums.expand(groups))


_FLOAT4: dict[str, Callable[[Tensor], tuple[Tensor, Tensor]]] = {  # E2M1 codes, float32 scales
    "MXFP4": lambda b: (_fields(b[..., 1:17], 4, 16), _e8m0(b[..., :1])),
    "NVFP4": lambda b: (_fields(b[..., 4:36], 4, 8), _e4m3(b[..., :4])),
    "MLX-MXFP4": lambda b: (_stream(b[..., :16], 4), _e8m0(b[..., 16:17])),
    "MLX-NVFP4": lambda b: (_stream(b[..., :8], 4), _e4m3(b[..., 8:9])),
}
_UNPACKERS: dict[str, Callable[[Tensor], QuantizedTensor]] = {
    "Q8_0": _q8_0,
    "Q4_0": _q4_0,
    "Q4_1": _q4_1,
    "Q5_0": _q5_0,
    "Q5_1": _q5_1,
    "Q3_K": _q3_k,
    "Q4_K": _q4_k,
    "Q5_K": _q5_k,
    "Q6_K": _q6_k,
    "IQ3_S": _iq3_s,
    "IQ4_NL": _iq4_nl,
    "IQ4_XS": _iq4_xs,
}
