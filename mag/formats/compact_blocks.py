"""Rearranges the blocks of GGUF's types below 4 bits into the records of their `Compact` layouts.

Each function takes uint8 [..., blocks, bytes]. Within it, fields are [..., blocks, 8 records, n].
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from mag.formats.bit_fields import fields, half_at
from mag.kernels.ir import weights as layouts
from mag.kernels.ir.compact import NIBBLES
from mag.kernels.ir.weights import Layout, QuantizedTensor


def _records(
    layout: Layout, parts: list[Tensor], scales: Tensor, minimums: Tensor | None = None
) -> QuantizedTensor:
    codes = torch.cat([part.contiguous().view(torch.uint8) for part in parts], -1)
    return QuantizedTensor(layout, codes.flatten(-2), None, None, scales, minimums)


def _each(field: Tensor) -> Tensor:
    """A block's field, shared out among its records."""
    return torch.unflatten(field, -1, (8, -1))


def _words(field: Tensor) -> Tensor:
    return _each(field).contiguous().view(torch.int32)


def _joined(numbers: Tensor, bits: int) -> Tensor:
    """Side by side from the lowest bit up, in the numbers' own type."""
    word = numbers[..., :1].clone()
    for i in range(1, numbers.shape[-1]):
        word |= numbers[..., i : i + 1] << i * bits
    return word


@cache
def _spread(device: torch.device) -> Tensor:
    """For each byte, a word with its bits in their nibbles."""
    words = [sum((n >> i & 1) << 4 * at for i, at in enumerate(NIBBLES)) for n in range(256)]
    return torch.tensor(words, dtype=torch.int32, device=device)


def _signs(runs: Tensor) -> Tensor:
    """From a number for each run, with a bit for each weight."""
    spread = _spread(runs.device).index_select(0, runs.flatten().int())
    return _joined(spread.view(runs.shape), 1)


def _signs_and_scale(word: Tensor) -> Tensor:
    """Of a word with 7 signs for each run, and then 4 bits that stay where they are."""
    return _signs(torch.cat([word >> 7 * run & 127 for run in range(4)], -1)) | word >> 28 << 28


def _two_bit_words(packed: Tensor) -> Tensor:
    quads = torch.unflatten(_words(fields(packed, 2, 32)), -1, (2, 4))
    return quads[..., 0] | quads[..., 2] << 2 | quads[..., 1] << 4 | quads[..., 3] << 6


def _q2_k(b: Tensor) -> QuantizedTensor:
    scales, minimums = (_joined(_each(x), 4) for x in (b[..., :16] & 15, b[..., :16] >> 4))
    parts = [_two_bit_words(b[..., 16:80]), scales, minimums]
    return _records(layouts.Q2_K, parts, half_at(b, 80), half_at(b, 82))


def _q3_k(b: Tensor) -> QuantizedTensor:
    """A code's third bit takes the place of a sign."""
    third = _words(fields(b[..., :32], 1, 32))
    scales = fields(b[..., 96:104], 4, 8).add_(fields(b[..., 104:108], 2, 4), alpha=16)
    parts = [_two_bit_words(b[..., 32:96]), _joined(third[..., ::2] | third[..., 1::2] << 4, 1)]
    return _records(layouts.Q3_K, [*parts, _joined(_each(scales).short(), 6)], half_at(b, 108))


def _iq1_s(b: Tensor) -> QuantizedTensor:
    return _records(layouts.IQ1_S, [_each(b[..., 2:34]), _each(b[..., 34:])], half_at(b, 0))


def _iq1_m(b: Tensor) -> QuantizedTensor:
    """The block's scale is spread over the top nibbles of its groups' scales."""
    high, lower = _each(fields(b[..., 32:48], 4, 1)).short(), b[..., 48:].contiguous()
    lower = lower.view(torch.int16)
    scales = _each(torch.stack([lower >> 3 * i & 7 for i in range(4)], -1).flatten(-2))
    rest = _joined(high & 7, 3) | _joined(high >> 3, 1) << 12
    parts = [_each(b[..., :32]), rest, _joined(scales, 3).to(torch.uint8)]
    return _records(layouts.IQ1_M, parts, _joined(lower >> 12 & 15, 4).view(torch.float16))


def _iq2_xxs(b: Tensor) -> QuantizedTensor:
    indices, signs = _words(b[..., 2:]).split(1, -1)
    return _records(layouts.IQ2_XXS, [indices, _signs_and_scale(signs)], half_at(b, 0))


def _iq2_xs(b: Tensor) -> QuantizedTensor:
    low, high = _each(b[..., 2:66:2]), _each(b[..., 3:66:2])
    signs = _signs(high >> 1) | _joined(high & 1, 1).int() << 28
    return _records(layouts.IQ2_XS, [low, signs, _each(b[..., 66:])], half_at(b, 0))


def _iq2_s(b: Tensor) -> QuantizedTensor:
    low, signs, high, scales = map(_each, b[..., 2:].split([32, 32, 8, 8], -1))
    return _records(layouts.IQ2_S, [low, _signs(signs), high, scales], half_at(b, 0))


def _iq3_xxs(b: Tensor) -> QuantizedTensor:
    parts = [_each(b[..., 2:66]), _signs_and_scale(_words(b[..., 66:]))]
    return _records(layouts.IQ3_XXS, parts, half_at(b, 0))


def _iq3_s(b: Tensor) -> QuantizedTensor:
    low, high, signs = map(_each, b[..., 2:106].split([64, 8, 32], -1))
    parts = [low, _signs(signs), high, _each(fields(b[..., 106:], 4, 1))]
    return _records(layouts.IQ3_S, parts, half_at(b, 0))


UNPACKERS: dict[str, Callable[[Tensor], QuantizedTensor]] = {
    "Q2_K": _q2_k,
    "Q3_K": _q3_k,
    "IQ1_S": _iq1_s,
    "IQ1_M": _iq1_m,
    "IQ2_XXS": _iq2_xxs,
    "IQ2_XS": _iq2_xs,
    "IQ2_S": _iq2_s,
    "IQ3_XXS": _iq3_xxs,
    "IQ3_S": _iq3_s,
}
