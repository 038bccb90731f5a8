"""A table that stays in its files. The system's page cache decides how much of it is in RAM."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING

import numpy as np
import numpy.typing as npt

from mag.errors import MagError
from mag.formats.encodings import E4M3, Encoding
from mag.formats.files import quoted
from mag.formats.tensor import Extent, Tensor, float_values
from mag.kernels.ir.weights import Layout, RowTable

if TYPE_CHECKING:
    import torch

_QUICK_TYPES = "F32", "F16", "BF16", "Q8_0", "Q4_0", "IQ4_NL"
_FEW_ROWS = 1024


def row_table(shards: Sequence[Tensor], scale: float = 1.0) -> RowTable:
    """Of matrices that lie one below the other. Those in FP8 are times `scale`."""
    name, encoding, (_, columns) = shards[0].name, shards[0].encoding, shards[0].shape
    extents = [shard.fetch for shard in shards if isinstance(shard.fetch, Extent)]
    alike = all((shard.encoding, shard.shape[1]) == (encoding, columns) for shard in shards)
    if len(extents) < len(shards) or not alike:
        raise MagError(
            f"the rows of tensor {quoted(name)} cannot be read one at a time from its "
            f"{encoding.name} blocks: use the model's GGUF, FP8, NVFP4 or 16-bit release"
        )
    size, firsts = encoding.row_bytes(columns), np.cumsum([0, *(it.shape[0] for it in shards)])
    files = list(dict.fromkeys(extent.file for extent in extents))
    homes = np.array([files.index(extent.file) for extent in extents])
    bases = np.array([extent.offset for extent in extents]) - firsts[:-1] * size
    quick = len(extents) == 1 and encoding.name in _QUICK_TYPES

    def take(rows: npt.NDArray[np.int64], device: torch.device) -> torch.Tensor:
        import torch

        if quick and len(rows) <= _FEW_ROWS and device.type == "cpu":
            read = files[0].gather([extents[0].offset + row * size for row in rows.tolist()], size)
            return torch.from_numpy(_numbers(read, encoding).reshape(-1, columns))

        from mag.formats.blocks import unpack

        distinct, places = np.unique(rows, return_inverse=True)
        shard = np.searchsorted(firsts, distinct, "right") - 1
        starts, raw = bases[shard] + distinct * size, np.empty((len(distinct), size), np.uint8)
        for home in set(homes[shard].tolist()):
            own = homes[shard] == home
            read = files[home].gather(starts[own].tolist(), size)
            raw[own] = np.frombuffer(read, np.uint8).reshape(-1, size)
        blocks = torch.from_numpy(raw[places]).to(device)
        if encoding is E4M3:
            return blocks.view(torch.float8_e4m3fn).float() * scale
        return unpack(encoding, blocks).dequantise()

    whole = shards[0].weight() if len(shards) == 1 and encoding is not E4M3 else None
    return RowTable(name, (int(firsts[-1]), columns), encoding.layout, take, whole)


def _numbers(rows: bytes, encoding: Encoding) -> npt.NDArray[np.float32]:
    """In order. A step waits for this, and on one token's rows `unpack` takes ten times as long."""
    if encoding.weights == 1:
        return float_values(np.frombuffer(rows, np.uint8), encoding)
    blocks = np.frombuffer(rows, _block_type(encoding.size))
    values: npt.NDArray[np.int8 | np.float32]
    if encoding.layout.bits == 8:
        values = blocks["codes"].view(np.int8)
    else:
        values = _nibble_values(encoding.layout).take(blocks["codes"], 1).swapaxes(0, 1)
    scales = blocks["scale"].astype(np.float32).reshape(-1, *[1] * (values.ndim - 1))
    numbers: npt.NDArray[np.float32] = np.multiply(values, scales, order="C")
    return numbers


@cache
def _block_type(size: int) -> np.dtype[np.void]:
    return np.dtype([("scale", "<f2"), ("codes", np.uint8, size - 2)])


@cache
def _nibble_values(layout: Layout) -> npt.NDArray[np.float32]:
    """Of each byte's low half, and of its high half."""
    values = np.array(layout.table or range(-layout.zero, 16 - layout.zero), np.float32)
    return np.stack([np.tile(values, 16), values.repeat(16)])
