"""The sizes of what `c/layout.c` and `c/pages.c` lay out, and packing a weight."""

from __future__ import annotations

import math
from operator import itemgetter

import torch

from mag.errors import OutOfMemoryError
from mag.kernels.backends.cpu.build import LAYOUTS
from mag.kernels.backends.cpu.native import Native
from mag.kernels.backends.cpu.records import Record, record
from mag.kernels.ir.compact import codebook
from mag.kernels.ir.control import PAGE_TOKENS
from mag.kernels.ir.ops import KVCache
from mag.kernels.ir.weights import KvType, Layout, QuantizedTensor, Weight
from mag.system.memory import HUGE_PAGE, prefer_huge_pages, zeroed

_PACK_AT_ONCE = 1 << 19  # weights, so that their temporaries stay in the caches
_FIELDS = ("codes", "scales", "minimums", "super_scales", "super_minimums")


def head_bytes(kv_cache: KVCache, kv: KvType) -> tuple[int, int]:
    """One head's keys, and its values, in a page."""
    numbers = PAGE_TOKENS // (kv_cache.pooled or 1) * kv_cache.head_dim
    keys, *values = (_bytes(layout, numbers) for layout in kv_cache.layouts(kv))
    return keys, sum(values)


def matrix(
    layout: Layout, shape: tuple[int, ...], panel: int, address: int | None, rounds: bool
) -> Record:
    """With `rounds`, a quantised matrix multiplies activations that are rounded to 8 bits."""
    return record(
        "Matrix",
        codebook=codebook_of(layout),
        data=address,
        layout=LAYOUTS.index(layout),
        rows=shape[-2],
        columns=shape[-1],
        panel_bytes=_bytes(layout, panel * shape[-1]),
        rounded=rounds and layout.quantised,
    )


def codebook_of(layout: Layout) -> int | None:
    """Its address, if it has one."""
    grid = layout.compact and layout.compact.grid
    return codebook(grid, torch.device("cpu")).data_ptr() if grid else None


def room_for(weight: Weight, native: Native) -> torch.Tensor:
    """Bytes, or [experts, bytes] for a stack."""
    *experts, _, columns = weight.shape
    numbers = math.prod(experts) * _padded_rows(weight, native) * columns
    return _allocate(_bytes(weight.layout, numbers), weight.name).view(*experts, -1)


def pack(weight: Weight, native: Native, packed: torch.Tensor) -> torch.Tensor:
    """Fills and returns what `room_for` gave."""
    experts, panel, padded = weight.shape[:-2], native.isa.panel, _padded_rows(weight, native)
    target = matrix(weight.layout, weight.shape, panel, packed.data_ptr(), False)

    def write(quantized: QuantizedTensor, first: int) -> None:
        quantized = quantized.map(torch.Tensor.contiguous)
        sources = {n: p.data_ptr() for n in _FIELDS if (p := getattr(quantized, n)) is not None}
        launch = record("Pack", matrix=target, first=first, count=len(quantized.codes), **sources)
        native.program([launch])()

    unit = 1 if experts else panel  # of the first axis
    step = unit * max(1, _PACK_AT_ONCE // (unit * math.prod(weight.shape[1:])))
    for start in range(0, weight.shape[0], step):
        quantized = weight.read(start, min(start + step, weight.shape[0]), packed.device)
        if not experts:
            write(quantized, start)
        for i in range(len(quantized.codes) if experts else 0):
            write(quantized.map(itemgetter(i)), (start + i) * padded)
    return packed


def _padded_rows(weight: Weight, native: Native) -> int:
    return -(-weight.shape[-2] // native.isa.panel) * native.isa.panel


def _bytes(layout: Layout, numbers: int) -> int:
    return int(numbers * layout.bits_per_weight) // 8


def _allocate(size: int, name: str) -> torch.Tensor:
    """Large weights get a mapping of their own, in huge pages: streaming them misses no TLB."""
    if size < HUGE_PAGE:
        return torch.zeros(size, dtype=torch.uint8)  # padding may be saved to disk
    try:
        memory = zeroed(size + HUGE_PAGE)
    except OSError as error:
        raise OutOfMemoryError(f"no memory for the {size} bytes of {name}: {error}") from error
    data = torch.frombuffer(memory, dtype=torch.uint8)
    start = -data.data_ptr() % HUGE_PAGE
    prefer_huge_pages(memory, start, size - size % HUGE_PAGE)
    return data[start : start + size]
