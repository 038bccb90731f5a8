"""A tensor where it lies in a mapped file, and views of its rows that copy nothing until read."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import numpy as np
import numpy.typing as npt

from mag.kernels import weights as layouts
from mag.kernels.weights import Layout, Weight

if TYPE_CHECKING:
    import mmap

    import torch

    from mag.kernels.planes import Planes

Bytes = npt.NDArray[np.uint8]
Floats = npt.NDArray[np.floating]


@dataclass(frozen=True)
class Encoding:
    """How a file stores a row: blocks of `weights` numbers in `size` bytes each."""

    name: str
    layout: Layout  # what `blocks.py` unpacks it to, without loss
    weights: int
    size: int

    def row_bytes(self, columns: int) -> int:
        return columns // self.weights * self.size


ENCODINGS = {
    encoding.name: encoding
    for encoding in (
        Encoding("F32", layouts.F32, 1, 4),
        Encoding("F16", layouts.F16, 1, 2),
        Encoding("BF16", layouts.BF16, 1, 2),
        Encoding("Q8_0", layouts.Q8, 32, 34),
        Encoding("Q4_0", layouts.Q4, 32, 18),
        Encoding("Q4_1", layouts.Q4_MIN, 32, 20),
        Encoding("Q5_0", layouts.Q5, 32, 22),
        Encoding("Q4_K", layouts.Q4_K, 256, 144),
        Encoding("Q5_K", layouts.Q5_K, 256, 176),
        Encoding("Q6_K", layouts.Q6_K, 256, 210),
    )
}


@dataclass(frozen=True)
class Tensor:
    """`fetch(start, stop)` gives that range of the first axis, with each row as its bytes.

    To `fetch`, a vector is a matrix of one row.
    """

    name: str
    shape: tuple[int, ...]
    encoding: Encoding
    fetch: Callable[[int, int], Bytes] = field(repr=False)

    @classmethod
    def mapped(
        cls, name: str, shape: tuple[int, ...], encoding: Encoding, file: mmap.mmap, offset: int
    ) -> Tensor:
        rows = (*(shape[:-1] or (1,)), encoding.row_bytes(shape[-1]))

        def fetch(start: int, stop: int) -> Bytes:
            return np.ndarray(rows, np.uint8, file, offset)[start:stop]

        return cls(name, shape, encoding, fetch)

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
        return Tensor(name, (*self.shape[:-2], count, self.shape[-1]), self.encoding, fetch)

    def take(self, order: npt.NDArray[np.integer]) -> Tensor:
        """The rows of a matrix that `order` names."""

        def fetch(start: int, stop: int) -> Bytes:
            rows: Bytes = self.fetch(0, self.shape[0])[order[start:stop]]
            return rows

        return replace(self, shape=(len(order), self.shape[1]), fetch=fetch)

    def floats(self) -> Floats:
        """All of a small float tensor, in float32 on the host."""
        raw = self.fetch(0, self.shape[0]).copy()
        if self.encoding.layout is layouts.BF16:
            values = (raw.view("<u2").astype(np.uint32) << 16).view(np.float32)
        else:
            values = raw.view(f"<f{self.encoding.size}").astype(np.float32)
        return values.reshape(self.shape)

    def weight(self, layout: Layout | None = None) -> Weight:
        """A matrix or a stack for the kernels. `layout` quantises floats as they are read."""

        def read(start: int, stop: int, device: torch.device) -> Planes:
            from mag.formats.blocks import unpack
            from mag.kernels.planes import quantise
            from mag.kernels.staging import to_device

            planes = unpack(self.encoding, to_device(self.fetch(start, stop), device))
            return quantise(planes.codes, layout) if layout else planes

        return Weight(self.name, self.shape, layout or self.encoding.layout, read)


def computed(name: str, shape: tuple[int, ...], compute: Callable[[], Floats]) -> Weight:
    """A small float32 array that is worked out on the host when it is read."""

    def read(start: int, stop: int, device: torch.device) -> Planes:
        import torch

        from mag.kernels.planes import Planes

        values = compute().astype(np.float32).reshape(shape)[start:stop]
        return Planes(layouts.F32, torch.from_numpy(values).to(device))

    return Weight(name, shape, layouts.F32, read)
