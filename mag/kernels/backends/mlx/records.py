"""Keys and values as they are stored: a record of 32-bit words for each token and head.

A record is the key and then the value. Each is its float16 numbers, or else its codes, packed as
MLX packs them, and a word for each group that holds a float16 scale and bias. A pooled cache has
a record for every token too, and only those of blocks' last tokens are read.
"""

from __future__ import annotations

from dataclasses import dataclass

import mlx.core as mx

from mag.kernels.ir.ops import KVCache
from mag.kernels.ir.weights import KvType, Layout


@dataclass(frozen=True)
class Side:
    """The key's or the value's part of a record."""

    layout: Layout
    dim: int
    first: int  # word

    @property
    def end(self) -> int:
        return self._middle + (self.dim // self.layout.group if self.layout.quantised else 0)

    def encode(self, x: mx.array) -> mx.array:
        """As `quantise` rounds."""
        layout, outer = self.layout, x.shape[:-1]
        if not layout.quantised:
            return x.astype(mx.float16).view(mx.uint32)
        groups, top = x.astype(mx.float32).reshape(*outer, -1, layout.group), 2**layout.bits - 1
        low, high = groups.min(-1, keepdims=True), groups.max(-1, keepdims=True)
        scales, biases = ((high - low) / top).astype(mx.float16), low.astype(mx.float16)
        steps = (groups - biases) / mx.maximum(scales.astype(mx.float32), 1e-30)
        codes = mx.clip(steps.round(), 0, top).astype(mx.uint8).reshape(*outer, -1)
        if layout.bits == 4:
            codes = codes[..., ::2] + codes[..., 1::2] * 16
        pairs = mx.concatenate([scales, biases], -1).reshape(*outer, -1)
        return mx.concatenate([codes.view(mx.uint32), pairs.view(mx.uint32)], -1)

    def decode(self, records: mx.array, dtype: mx.Dtype) -> mx.array:
        if not self.layout.quantised:
            return records.view(mx.float16)[..., 2 * self.first : 2 * self.end].astype(dtype)
        codes, scales, biases = self._fields(records, dtype)
        return mx.dequantize(codes, scales, biases, self.layout.group, self.layout.bits)

    def times(self, x: mx.array, records: mx.array, *, transpose: bool) -> mx.array:
        """x @ decode(records), with the codes decoded inside the product."""
        if not self.layout.quantised:
            numbers = self.decode(records, x.dtype)
            return x @ (numbers.swapaxes(-1, -2) if transpose else numbers)
        codes, scales, biases = self._fields(records, x.dtype)
        group, bits = self.layout.group, self.layout.bits
        return mx.quantized_matmul(x, codes, scales, biases, transpose, group, bits)

    @property
    def _middle(self) -> int:
        return self.first + self.dim * self.layout.bits // 32

    def _fields(self, records: mx.array, dtype: mx.Dtype) -> tuple[mx.array, mx.array, mx.array]:
        pairs = records[..., self._middle : self.end].view(mx.float16).astype(dtype)
        return records[..., self.first : self._middle], pairs[..., ::2], pairs[..., 1::2]


def sides(kv_cache: KVCache, kv: KvType) -> tuple[Side, Side]:
    """The second is empty if the cache holds no values."""
    layouts = kv_cache.layouts(kv)
    keys = Side(layouts[0], kv_cache.head_dim, 0)
    return keys, Side(layouts[-1], kv_cache.head_dim * (len(layouts) - 1), keys.end)


def record_words(kv_cache: KVCache, kv: KvType) -> int:
    return sides(kv_cache, kv)[1].end
