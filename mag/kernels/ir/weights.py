"""Weights as the kernels see them: a shape, one of a few layouts, and a way to read the numbers.

Nothing here imports torch, so that a model can be traced before anything is loaded.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from mag.kernels.ir.compact import Compact

if TYPE_CHECKING:
    import numpy as np
    import numpy.typing as npt
    import torch

SUPER_GROUP = 256  # weights that share the upper level of a two-level scale


@dataclass(frozen=True)
class Layout:
    """How a row is coded: weight = (code - zero) * scale - minimum, with unsigned codes.

    A scale and a minimum cover `group` weights. They are float16, or with `two_level` an int8
    times a float16 that covers `SUPER_GROUP` weights. Float layouts have no groups.
    With a `table` of 16 int8 values, weight = table[code] * scale.
    """

    name: str
    bits: int
    group: int = 0
    zero: int = 0
    has_minimum: bool = False
    two_level: bool = False
    table: tuple[int, ...] = ()
    compact: Compact | None = None  # if the codes and lower scales are held in records

    @property
    def quantised(self) -> bool:
        return self.group > 0

    @property
    def bits_per_weight(self) -> float:
        if not self.quantised:
            return self.bits
        if self.compact:
            return self.compact.size / 4 + 16 / SUPER_GROUP * (1 + self.has_minimum)
        scale = 8 / self.group + 16 / SUPER_GROUP if self.two_level else 16 / self.group
        return self.bits + scale * (1 + self.has_minimum)


F32 = Layout("f32", 32)
F16 = Layout("f16", 16)
BF16 = Layout("bf16", 16)
Q8 = Layout("q8", 8, group=32, zero=128)
Q5 = Layout("q5", 5, group=32, zero=16)
Q4 = Layout("q4", 4, group=32, zero=8)
Q8_MIN = Layout("q8m", 8, group=32, has_minimum=True)
Q6_MIN = Layout("q6m", 6, group=32, has_minimum=True)
Q5_MIN = Layout("q5m", 5, group=32, has_minimum=True)
Q4_MIN = Layout("q4m", 4, group=32, has_minimum=True)
Q4_K = Layout("q4k", 4, group=32, has_minimum=True, two_level=True)
Q5_K = Layout("q5k", 5, group=32, has_minimum=True, two_level=True)
Q6_K = Layout("q6k", 6, group=16, zero=32, two_level=True)

_UNEVEN = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_TWICE_E2M1 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
IQ4_NL = Layout("iq4nl", 4, group=32, table=_UNEVEN)
IQ4_XS = Layout("iq4xs", 4, group=32, two_level=True, table=_UNEVEN)
MXFP4 = Layout("mxfp4", 4, group=32, table=_TWICE_E2M1)
NVFP4 = Layout("nvfp4", 4, group=16, table=_TWICE_E2M1)


def _compact(
    name: str, group: int, plain: Sequence[int], signed: Sequence[int], **of: Any
) -> Layout:
    """`plain` and `signed` are the values of the codes without and with their top bit."""
    table = (*plain, *[0] * (8 - len(plain)), *signed, *[0] * (8 - len(signed)))
    compact = Compact(grid=name.upper() * ("indices" in of), **of)
    return Layout(name.replace("_", ""), 4, group, two_level=True, table=table, compact=compact)


_IQ1 = partial(
    _compact, plain=(-7, 1, 9), signed=(-9, -1, 7), factor=1 / 8, indices=4, scale_bits=3
)
_IQ2 = partial(_compact, plain=(8, 25, 43), signed=(-8, -25, -43), factor=1 / 8, indices=4)
_IQ3 = partial(_compact, group=32, indices=8, signs_at=64)
_THREE_MORE: dict[str, Any] = {"high_at": 32, "high_bits": 3}
_NEARLY_EVEN = 2, 6, 10, 14, 18, 22, 26, 31

Q2_K = Layout("q2k", 4, 16, has_minimum=True, two_level=True, compact=Compact(10, 64, 4, 1, 0))
Q3_K = _compact(
    "q3_k", 16, range(-4, 0), range(4), size=14, signs_at=64, sign_bits=32, scales_at=96,
    scale_bits=6, times=1, plus=-32,
)  # fmt: skip
IQ1_S = _IQ1("iq1_s", 32, size=6, scales_at=44, signs_at=47, sign_bits=1, **_THREE_MORE)
IQ1_M = _IQ1("iq1_m", 16, size=7, signs_at=44, sign_bits=4, scales_at=48, **_THREE_MORE)
IQ2_XXS = _IQ2("iq2_xxs", 32, size=8, signs_at=32, sign_bits=28, scales_at=60)
IQ2_XS = _IQ2(
    "iq2_xs", 16, size=9, signs_at=32, sign_bits=28, high_at=60, high_bits=1, scales_at=64
)
IQ2_S = _IQ2("iq2_s", 16, size=10, signs_at=32, sign_bits=32, high_at=64, high_bits=2, scales_at=72)
IQ3_XXS = _IQ3(
    "iq3_xxs", plain=_NEARLY_EVEN, signed=[-n for n in _NEARLY_EVEN], size=12, sign_bits=28,
    scales_at=92, factor=1 / 2,
)  # fmt: skip
IQ3_S = _IQ3(
    "iq3_s", plain=range(1, 16, 2), signed=range(-1, -16, -2), size=14, sign_bits=32, high_at=96,
    high_bits=1, scales_at=104,
)  # fmt: skip

WEIGHT_LAYOUTS = (
    *(F32, F16, BF16, Q8, Q5, Q4, Q8_MIN, Q6_MIN, Q5_MIN, Q4_MIN),
    *(Q3_K, Q4_K, Q5_K, Q6_K, IQ4_NL, IQ4_XS, IQ3_S, MXFP4, NVFP4),
    *(Q2_K, IQ1_S, IQ1_M, IQ2_XXS, IQ2_XS, IQ2_S, IQ3_XXS),
)

KvType = Literal["k8v4", "k8v8", "f16"]
DEFAULT_KV: KvType = "k8v8"  # 4-bit values cost some models a KL of 0.06 on some text
KV_LAYOUTS: dict[KvType, tuple[Layout, Layout]] = {  # of keys and of values, along a head
    "k8v4": (Q8_MIN, Q4_MIN),
    "k8v8": (Q8_MIN, Q8_MIN),
    "f16": (F16, F16),
}


@dataclass(frozen=True)
class QuantizedTensor:
    """The neutral form between a file's blocks and a backend's packing: a tensor for each field.

    It holds rows of `layout`. Leading axes are shared by all fields; the last runs along the row.
    """

    layout: Layout
    codes: torch.Tensor  # uint8 [..., columns], or the floats themselves, or `Compact` records
    scales: torch.Tensor | None = None  # [..., columns / group]: float16, or int8 if two-level
    minimums: torch.Tensor | None = None  # likewise
    super_scales: torch.Tensor | None = None  # float16 [..., columns / SUPER_GROUP]
    super_minimums: torch.Tensor | None = None  # likewise

    def map(self, change: Callable[[torch.Tensor], torch.Tensor]) -> QuantizedTensor:
        """Apply one change of the leading axes, or of the device, to every field."""
        rest = (self.scales, self.minimums, self.super_scales, self.super_minimums)
        return QuantizedTensor(
            self.layout, change(self.codes), *(None if p is None else change(p) for p in rest)
        )

    def dequantise(self) -> torch.Tensor:
        """The weights in float32."""
        if self.layout.compact:
            return self.expanded().dequantise()
        if self.scales is None:
            return self.codes.float()
        codes: torch.Tensor = self.codes.unflatten(-1, (-1, self.layout.group))
        scales = self._per_group(self.scales, self.super_scales)
        if self.layout.table:
            groups = scales.new_tensor(self.layout.table)[codes.int()]
        else:
            groups = codes.float() - self.layout.zero
        groups *= scales
        if self.minimums is not None:
            groups -= self._per_group(self.minimums, self.super_minimums)
        return groups.flatten(-2)

    def expanded(self) -> QuantizedTensor:
        """Of a compact one: with a byte for each code and scale, and upper scales in float32."""
        assert self.layout.compact and self.super_scales is not None
        each = 32 // self.layout.group
        codes, numbers = self.layout.compact.expanded(
            self.codes, each * (1 + self.layout.has_minimum)
        )
        c, plain = self.layout.compact, replace(self.layout, compact=None)
        scales = (numbers[..., :each] * c.times + c.plus).flatten(-2)
        minimums = numbers[..., each:].flatten(-2) if plain.has_minimum else None
        uppers = self.super_scales.float() * c.factor, self.super_minimums
        return QuantizedTensor(plain, codes, scales, minimums, *uppers)

    def _per_group(self, lower: torch.Tensor, upper: torch.Tensor | None) -> torch.Tensor:
        value = lower.float()
        if upper is not None:
            value = value * upper.float().repeat_interleave(SUPER_GROUP // self.layout.group, -1)
        return value[..., None]


@dataclass(frozen=True)
class AsyncRead:
    """A `Weight.read` that other threads can work on. `begin` returns the call that ends it."""

    begin: Callable[[int, int, torch.device], Callable[[], QuantizedTensor]]

    def __call__(self, start: int, stop: int, device: torch.device) -> QuantizedTensor:
        return self.begin(start, stop, device)()


@dataclass(frozen=True, eq=False)
class Weight:
    """A matrix [rows, columns], a stack of them [experts, rows, columns], or a float32 array.

    `read(start, stop, device)` gives that range of the first axis, decoded on `device`.
    A matrix's columns are a multiple of 32, and of `SUPER_GROUP` under two-level scales.
    """

    name: str
    shape: tuple[int, ...]
    layout: Layout
    read: Callable[[int, int, torch.device], QuantizedTensor] = field(repr=False)
    roundable: bool = False  # of a float matrix: its products need be no finer than float16's
    origin: object = field(default=None, repr=False)  # its place in files, for LoRA adapters

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return math.ceil(self.size * self.layout.bits_per_weight / 8)

    def begin_read(
        self, start: int, stop: int, device: torch.device
    ) -> Callable[[], QuantizedTensor]:
        """The call that gives what `read` does. Its bytes may be on their way until then."""
        if isinstance(self.read, AsyncRead):
            return self.read.begin(start, stop, device)
        return partial(self.read, start, stop, device)


@dataclass(frozen=True, eq=False)
class RowTable:
    """A matrix that no device holds. `take` reads some of its rows, as float32 on a device."""

    name: str
    shape: tuple[int, ...]
    layout: Layout
    take: Callable[[npt.NDArray[np.int64], torch.device], torch.Tensor] = field(repr=False)
    whole: Weight | None = field(default=None, repr=False)  # if it can be read as one, into RAM

    @classmethod
    def of(cls, weight: Weight) -> RowTable:
        """For a matrix that is small enough to read whole each time."""

        def take(rows: npt.NDArray[np.int64], device: torch.device) -> torch.Tensor:
            return weight.read(0, weight.shape[0], device).dequantise()[rows.tolist()]

        return cls(weight.name, weight.shape, weight.layout, take, weight)
