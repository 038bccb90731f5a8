"""A tensor where it lies in a file, and views of it that read nothing until they are fetched."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import numpy.typing as npt

from mag.errors import MagError
from mag.formats.encodings import FLOAT_NAMES, Encoding
from mag.formats.files import damaged, quoted
from mag.formats.origin import Order, Origin
from mag.kernels.ir import weights as layouts
from mag.kernels.ir.weights import AsyncRead, Layout, Weight

if TYPE_CHECKING:
    from pathlib import Path

    import torch

    from mag.formats.versions import OpenFile
    from mag.kernels.ir.weights import QuantizedTensor

Bytes = npt.NDArray[np.uint8]
Floats = npt.NDArray[np.floating]


@dataclass(frozen=True)
class Extent:
    """The `fetch` of a tensor that lies in one piece in its file."""

    file: OpenFile
    offset: int
    shape: tuple[int, ...]  # the last axis counts bytes

    def __call__(self, start: int, stop: int) -> Bytes:
        rows = np.empty(self._shape_of(start, stop), np.uint8)
        self._read(start, 0, rows.reshape(-1))
        return rows

    def onto(self, start: int, stop: int, device: torch.device) -> Callable[[], torch.Tensor]:
        """Starts to put the same bytes on a device, and returns the call that waits for them."""
        from mag.kernels.memory import staging

        shape = self._shape_of(start, stop)
        arrived = staging.filling(math.prod(shape), device, partial(self._read, start))
        return lambda: arrived().view(shape)

    def _shape_of(self, start: int, stop: int) -> tuple[int, ...]:
        return max(0, min(stop, self.shape[0]) - start), *self.shape[1:]

    def _read(self, row: int, skipped: int, target: Bytes) -> None:
        self.file.read_into(self.offset + row * math.prod(self.shape[1:]) + skipped, target.data)


@dataclass(frozen=True)
class Tensor:
    """A tensor of a checkpoint, which is read only when it is asked for.

    `fetch(start, stop)` gives that range of the first axis, with each row as its bytes.

    The bytes are the caller's own: never a view of the file. To `fetch`, a vector is a matrix of
    one row.
    """

    name: str
    shape: tuple[int, ...]
    encoding: Encoding
    fetch: Callable[[int, int], Bytes] = field(repr=False)
    origin: Origin | None = field(default=None, repr=False, compare=False)  # of a layer's matrix

    @classmethod
    def stored(
        cls, name: str, shape: tuple[int, ...], encoding: Encoding, file: OpenFile, offset: int
    ) -> Tensor:
        rows = (*(shape[:-1] or (1,)), encoding.row_bytes(shape[-1]))
        return cls(name, shape, encoding, Extent(file, offset, rows))

    @classmethod
    def stacked(cls, name: str, matrices: Sequence[Tensor]) -> Tensor:
        """Matrices of one shape and encoding, as [matrices, rows, columns]."""
        first = matrices[0]

        def fetch(start: int, stop: int) -> Bytes:
            return np.stack([matrix.fetch(0, first.shape[0]) for matrix in matrices[start:stop]])

        return cls(name, (len(matrices), *first.shape), first.encoding, fetch)

    def rows(self, first: int, count: int) -> Tensor:
        """Adjacent rows of a matrix, or of each matrix in a stack."""

        def fetch(start: int, stop: int) -> Bytes:
            if len(self.shape) == 3:
                return self.fetch(start, stop)[:, first : first + count]
            return self.fetch(first + start, first + min(stop, count))

        name = f"{self.name}[{first}:{first + count}]"
        origin = self._origin_of(np.arange(first, first + count))
        return Tensor(name, (*self.shape[:-2], count, self.shape[-1]), self.encoding, fetch, origin)

    def every_other_row(self, first: int) -> Tensor:
        """Of each matrix in a stack."""

        def fetch(start: int, stop: int) -> Bytes:
            return self.fetch(start, stop)[:, first::2]

        count, rows, columns = self.shape
        return Tensor(f"{self.name}[{first}::2]", (count, rows // 2, columns), self.encoding, fetch)

    def transposed(self) -> Tensor:
        """Each matrix in a stack of floats."""

        def fetch(start: int, stop: int) -> Bytes:
            numbers = self.fetch(start, stop).view(f"u{self.encoding.size}")
            return np.ascontiguousarray(numbers.swapaxes(1, 2)).view(np.uint8)

        count, rows, columns = self.shape
        return replace(self, shape=(count, columns, rows), fetch=fetch)

    def columns(self, first: int, count: int) -> Tensor:
        """Adjacent columns of every row, in whole blocks."""
        encoding = self.encoding
        if first % encoding.weights or count % encoding.weights:
            raise MagError(
                f"tensor {quoted(self.name)} is {encoding.name}, whose blocks of "
                f"{encoding.weights} cannot be cut to columns {first} to {first + count}"
            )
        kept = slice(encoding.row_bytes(first), encoding.row_bytes(first + count))

        def fetch(start: int, stop: int) -> Bytes:
            return self.fetch(start, stop)[..., kept]

        name = f"{self.name}[..., {first}:{first + count}]"
        return Tensor(name, (*self.shape[:-1], count), encoding, fetch)

    def times(self, factors: Callable[[], Floats]) -> Tensor:
        """A matrix of 4-bit floats times one factor, or a stack times one for each matrix."""
        plain = self.encoding

        def fetch(start: int, stop: int) -> Bytes:
            each = np.broadcast_to(factors().astype("<f4").ravel(), self.shape[0])[start:stop]
            rows = self.fetch(start, stop)
            factor = each.copy().view(np.uint8).reshape(-1, *[1] * (rows.ndim - 2), 4)
            return interleaved((rows, plain.size), (factor, 4))

        return replace(self, encoding=replace(plain, size=plain.size + 4, scaled=True), fetch=fetch)

    def take(self, order: npt.NDArray[np.integer]) -> Tensor:
        """The rows of a matrix that `order` names."""

        def fetch(start: int, stop: int) -> Bytes:
            wanted = order[start:stop]
            first = int(wanted.min())
            rows: Bytes = self.fetch(first, int(wanted.max()) + 1)[wanted - first]
            return rows

        shape = len(order), self.shape[1]
        return replace(self, shape=shape, fetch=fetch, origin=self._origin_of(order))

    def floats(self) -> Floats:
        """All of a small float tensor, in float32 on the host."""
        return float_values(self.fetch(0, self.shape[0]).copy(), self.encoding).reshape(self.shape)

    def weight(self, layout: Layout | None = None) -> Weight:
        """A matrix or a stack for the kernels. `layout` quantises floats as they are read."""
        layout = None if self.encoding.layout.quantised else layout

        def begin(start: int, stop: int, device: torch.device) -> Callable[[], QuantizedTensor]:
            if isinstance(self.fetch, Extent):
                return partial(decoded, self.fetch.onto(start, stop, device))
            return partial(decoded, partial(self._fetched, start, stop, device))

        def decoded(arrived: Callable[[], torch.Tensor]) -> QuantizedTensor:
            from mag.formats.blocks import unpack
            from mag.kernels.ir.quantise import quantise

            try:
                planes = unpack(self.encoding, arrived())
            except OverflowError:
                raise MagError(
                    f"tensor {quoted(self.name)} has {self.encoding.name} scales too large for "
                    "float16: the file may be damaged, so download it again or choose another"
                ) from None
            return quantise(planes.codes, layout) if layout else planes

        own = layout or self.encoding.layout
        return Weight(self.name, self.shape, own, AsyncRead(begin), origin=self.origin)

    def _origin_of(self, rows: Order) -> Origin | None:
        return self.origin and {format: each.take(rows) for format, each in self.origin.items()}

    def _fetched(self, start: int, stop: int, device: torch.device) -> torch.Tensor:
        import torch

        from mag.kernels.memory.staging import to_device

        rows = np.ascontiguousarray(self.fetch(start, stop))
        return torch.from_numpy(rows) if device.type == "cpu" else to_device(rows, device)


def float_values(raw: Bytes, encoding: Encoding) -> npt.NDArray[np.float32]:
    """Of a float tensor's bytes."""
    if encoding.layout is layouts.BF16:
        return (raw.view("<u2").astype(np.uint32) << 16).view(np.float32)
    return raw.view(f"<f{encoding.size}").astype(np.float32)


def check_factors(path: Path, factors: Tensor, tensor: Tensor) -> None:
    """Refuse `factors` that are unfit for `tensor.times`."""
    counts = (1, math.prod(tensor.shape[:-2])) if len(tensor.shape) in (2, 3) else ()
    if factors.encoding.name not in FLOAT_NAMES or math.prod(factors.shape) not in counts:
        problem = f"tensor {quoted(factors.name)} is not a float for each matrix that it scales"
        raise damaged(path, problem)


def interleaved(*fields: tuple[Bytes, int]) -> Bytes:
    """Rows of blocks, from each field's rows and its bytes a block. Later fields broadcast."""
    items = [rows.view(f"V{size}") for rows, size in fields]
    blocks = np.empty(items[0].shape, [(str(i), item.dtype) for i, item in enumerate(items)])
    for i, item in enumerate(items):
        blocks[str(i)] = item
    return blocks.view(np.uint8)


def computed(name: str, shape: tuple[int, ...], compute: Callable[[], Floats]) -> Weight:
    """A small float32 array that is worked out on the host when it is read."""

    def read(start: int, stop: int, device: torch.device) -> QuantizedTensor:
        import torch

        from mag.kernels.ir.weights import QuantizedTensor

        values = compute().astype(np.float32).reshape(shape)[start:stop]
        return QuantizedTensor(layouts.F32, torch.from_numpy(values).to(device))

    return Weight(name, shape, layouts.F32, read)
