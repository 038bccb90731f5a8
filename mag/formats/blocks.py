"""Unpacks a file's blocks, in torch ops, so that it happens on whichever device holds the bytes.

Each unpacker takes uint8 [..., blocks, bytes], and returns planes of [..., blocks, numbers].
Scales of other types than float16 are rounded to it; where that overflows, so does `unpack`.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from mag.formats import compact_blocks
from mag.formats.bit_fields import fields, half_at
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


def _q8_0(b: Tensor) -> QuantizedTensor:
    return QuantizedTensor(layouts.Q8, b[..., 2:] ^ 128, half_at(b, 0))


def _q4_0(b: Tensor) -> QuantizedTensor:
    return QuantizedTensor(layouts.Q4, fields(b[..., 2:], 4, 16), half_at(b, 0))


def _q4_1(b: Tensor) -> QuantizedTensor:
    """The file adds its offset, and the layout subtracts its minimum."""
    return QuantizedTensor(layouts.Q4_MIN, fields(b[..., 4:], 4, 16), half_at(b, 0), -half_at(b, 2))


def _q5_0(b: Tensor) -> QuantizedTensor:
    codes = fields(b[..., 6:], 4, 16).add_(fields(b[..., 2:6], 1, 1), alpha=16)
    return QuantizedTensor(layouts.Q5, codes, half_at(b, 0))


def _q5_1(b: Tensor) -> QuantizedTensor:
    codes = fields(b[..., 8:], 4, 16).add_(fields(b[..., 4:8], 1, 1), alpha=16)
    return QuantizedTensor(layouts.Q5_MIN, codes, half_at(b, 0), -half_at(b, 2))


def _signed_scales(low: Tensor, high: Tensor) -> Tensor:
    return low.add_(high, alpha=16).view(torch.int8) - 32


def _k_scales(b: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Two float16, then eight scales and eight minimums of 6 bits each in 12 bytes."""
    scales, minimums, rest = b[..., 4:8], b[..., 8:12], b[..., 12:16]
    scales = torch.cat([scales & 63, (rest & 15) | (scales >> 6 << 4)], -1)
    minimums = torch.cat([minimums & 63, (rest >> 4) | (minimums >> 6 << 4)], -1)
    return scales.view(torch.int8), minimums.view(torch.int8), half_at(b, 0), half_at(b, 2)


def _q4_k(b: Tensor) -> QuantizedTensor:
    return QuantizedTensor(layouts.Q4_K, fields(b[..., 16:], 4, 32), *_k_scales(b))


def _q5_k(b: Tensor) -> QuantizedTensor:
    codes = fields(b[..., 48:], 4, 32).add_(fields(b[..., 16:48], 1, 32), alpha=16)
    return QuantizedTensor(layouts.Q5_K, codes, *_k_scales(b))


def _q6_k(b: Tensor) -> QuantizedTensor:
    codes = fields(b[..., :128], 4, 64).add_(fields(b[..., 128:192], 2, 32), alpha=16)
    return QuantizedTensor(
        layouts.Q6_K, codes, b[..., 192:208].view(torch.int8), None, half_at(b, 208)
    )


def _iq4_nl(b: Tensor) -> QuantizedTensor:
    return replace(_q4_0(b), layout=layouts.IQ4_NL)


def _iq4_xs(b: Tensor) -> QuantizedTensor:
    scales = _signed_scales(fields(b[..., 4:8], 4, 1), fields(b[..., 2:4], 2, 1))
    return QuantizedTensor(layouts.IQ4_XS, fields(b[..., 8:], 4, 16), scales, None, half_at(b, 0))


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
    "MXFP4": lambda b: (fields(b[..., 1:17], 4, 16), _e8m0(b[..., :1])),
    "NVFP4": lambda b: (fields(b[..., 4:36], 4, 8), _e4m3(b[..., :4])),
    "MLX-MXFP4": lambda b: (_stream(b[..., :16], 4), _e8m0(b[..., 16:17])),
    "OLLAMA-MXFP4": lambda b: (_stream(b[..., 1:17], 4), _e8m0(b[..., :1])),
    "MLX-NVFP4": lambda b: (_stream(b[..., :8], 4), _e4m3(b[..., 8:9])),
}
_UNPACKERS: dict[str, Callable[[Tensor], QuantizedTensor]] = {
    "Q8_0": _q8_0,
    "Q4_0": _q4_0,
    "Q4_1": _q4_1,
    "Q5_0": _q5_0,
    "Q5_1": _q5_1,
    "Q4_K": _q4_k,
    "Q5_K": _q5_k,
    "Q6_K": _q6_k,
    "IQ4_NL": _iq4_nl,
    "IQ4_XS": _iq4_xs,
    **compact_blocks.UNPACKERS,
}
