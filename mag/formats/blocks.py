"""GGUF's blocks to planes, in torch ops, so that it happens on whichever device holds the bytes.

Each unpacker takes uint8 [..., blocks, bytes], and returns planes of [..., blocks, numbers].
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from mag.formats.tensor import Encoding
from mag.kernels.planes import FLOAT_TYPES, Planes
from mag.kernels.weights import Q4, Q4_K, Q4_MIN, Q5, Q5_K, Q6_K, Q8


def unpack(encoding: Encoding, rows: Tensor) -> Planes:
    """`rows` is uint8 [..., bytes of a row]."""
    if not encoding.layout.quantised:
        return Planes(encoding.layout, rows.view(FLOAT_TYPES[encoding.layout]))
    planes = _UNPACKERS[encoding.name](torch.unflatten(rows, -1, (-1, encoding.size)))
    return planes.map(lambda plane: plane.flatten(-2).contiguous())


def _half(blocks: Tensor, at: int) -> Tensor:
    return blocks.view(torch.float16)[..., at // 2 : at // 2 + 1]


def _fields(packed: Tensor, bits: int, run: int) -> Tensor:
    """For each `run` of bytes: their lowest `bits`, then their next `bits`, and so on."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=packed.device)[:, None]
    fields = torch.unflatten(packed, -1, (-1, 1, run)) >> shifts
    return fields.bitwise_and_(2**bits - 1).flatten(-3)


def _q8_0(b: Tensor) -> Planes:
    return Planes(Q8, b[..., 2:] ^ 128, _half(b, 0))


def _q4_0(b: Tensor) -> Planes:
    return Planes(Q4, _fields(b[..., 2:], 4, 16), _half(b, 0))


def _q4_1(b: Tensor) -> Planes:
    """The file adds its offset, and the layout subtracts its minimum."""
    return Planes(Q4_MIN, _fields(b[..., 4:], 4, 16), _half(b, 0), -_half(b, 2))


def _q5_0(b: Tensor) -> Planes:
    codes = _fields(b[..., 6:], 4, 16).add_(_fields(b[..., 2:6], 1, 1), alpha=16)
    return Planes(Q5, codes, _half(b, 0))


def _k_scales(b: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Two float16, then eight scales and eight minimums of 6 bits each in 12 bytes."""
    scales, minimums, rest = b[..., 4:8], b[..., 8:12], b[..., 12:16]
    scales = torch.cat([scales & 63, (rest & 15) | (scales >> 6 << 4)], -1)
    minimums = torch.cat([minimums & 63, (rest >> 4) | (minimums >> 6 << 4)], -1)
    return scales.view(torch.int8), minimums.view(torch.int8), _half(b, 0), _half(b, 2)


def _q4_k(b: Tensor) -> Planes:
    return Planes(Q4_K, _fields(b[..., 16:], 4, 32), *_k_scales(b))


def _q5_k(b: Tensor) -> Planes:
    codes = _fields(b[..., 48:], 4, 32).add_(_fields(b[..., 16:48], 1, 32), alpha=16)
    return Planes(Q5_K, codes, *_k_scales(b))


def _q6_k(b: Tensor) -> Planes:
    codes = _fields(b[..., :128], 4, 64).add_(_fields(b[..., 128:192], 2, 32), alpha=16)
    return Planes(Q6_K, codes, b[..., 192:208].view(torch.int8), None, _half(b, 208))


_UNPACKERS: dict[str, Callable[[Tensor], Planes]] = {
    "Q8_0": _q8_0,
    "Q4_0": _q4_0,
    "Q4_1": _q4_1,
    "Q5_0": _q5_0,
    "Q4_K": _q4_k,
    "Q5_K": _q5_k,
    "Q6_K": _q6_k,
}
