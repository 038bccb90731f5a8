"""A kernel call as data, and the site at which an op is lowered to such calls."""

from __future__ import annotations

import copy
import struct
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from mag.kernels.backends.triton.core.cuda_source import (
    Constants,
    CudaLaunch,
    CudaVariant,
    declared,
)
from mag.kernels.backends.triton.core.cuda_source import Pointer as Pointer
from mag.kernels.backends.triton.core.packing import Packing, packing
from mag.kernels.ir.control import ROW_FIELDS, VERIFY_ROWS, BatchField
from mag.kernels.ir.graph import Shape
from mag.kernels.ir.ops import Value
from mag.kernels.ir.weights import Weight

if TYPE_CHECKING:
    import torch

    from mag.kernels.memory.frame import StepFrame
    from mag.kernels.runtime.step import Program

Path = tuple[int, ...]
SCRATCH_POINTERS = 2  # that Triton adds to a kernel's parameters. mag's kernels use neither
_ELEMENTS = {"half": "fp16", "float": "fp32", "index": "i32"}
_BATCH = Constants({"FIELDS": ROW_FIELDS} | {field.name: int(field) for field in BatchField})


class Card(NamedTuple):
    """What the choice of tiles depends on."""

    capability: int  # 90 for sm_90
    processors: int
    shared_bytes: int  # the most that one program may use
    gfx: str = ""  # of an AMD card, whose capability is 0
    cuda_c: bool = False  # whether the kernels in `cuda/` run on it

    @property
    def target(self) -> str:
        return self.gfx or f"sm_{self.capability}"

    @property
    def roomy(self) -> bool:
        return self.shared_bytes >= 200_000


class KernelVariant(NamedTuple):
    """All that a compiled kernel depends on. It crosses to compiler processes."""

    module: str
    name: str
    signature: tuple[tuple[str, Any], ...]
    constants: tuple[tuple[Path, Any], ...]
    aligned: tuple[Path, ...]  # arguments that are multiples of 16
    options: tuple[tuple[str, Any], ...]


@dataclass(frozen=True)
class KernelLaunch:
    """Arguments with upper-case names, and those that are `None`, are compiled in."""

    kernel: Any
    grid: tuple[int, int, int]
    arguments: Mapping[str, Any]  # in the kernel's order
    warps: int
    stages: int
    aside: int = 0  # 1: on a second stream, beside the launches that follow; -1: waits for it
    # Called before a program is queued, with the number of its launches that name this.
    announce: Callable[[int], None] | None = None

    @cached_property
    def variant(self) -> KernelVariant:
        constants: list[tuple[Path, Any]] = []
        aligned: list[Path] = []

        def type_of(value: Any, path: Path, constant: bool = False) -> Any:
            if constant or value is None:
                constants.append((path, value))
                return "constexpr"
            if isinstance(value, tuple):
                return tuple(type_of(item, (*path, i)) for i, item in enumerate(value))
            if isinstance(value, float):
                return "fp32"
            if (value.address if isinstance(value, Pointer) else value) % 16 == 0:
                aligned.append(path)
            return f"*{value.element}" if isinstance(value, Pointer) else "i32"

        named = enumerate(self.arguments.items())
        signature = tuple((name, type_of(v, (i,), name.isupper())) for i, (name, v) in named)
        options = {"num_warps": self.warps, "num_stages": self.stages}
        if self.early:
            options["launch_pdl"] = True
        function = self.kernel.fn
        return KernelVariant(
            function.__module__,
            function.__name__,
            signature,
            tuple(constants),
            tuple(aligned),
            tuple(options.items()),
        )

    @property
    def early(self) -> bool:
        """As of a `CudaLaunch`."""
        return bool(self.arguments.get("PDL"))

    @property
    def parameters(self) -> list[bytes]:
        """The bytes of each one that the compiled kernel takes."""

        def packed(value: Any) -> Iterator[bytes]:
            if isinstance(value, tuple):
                for item in value:
                    yield from packed(item)
            elif isinstance(value, Pointer):
                yield struct.pack("Q", value.address)
            elif value is not None:
                yield struct.pack("f" if isinstance(value, float) else "i", value)

        passed = tuple(value for name, value in self.arguments.items() if not name.isupper())
        return [*packed(passed), *[bytes(8)] * SCRATCH_POINTERS]


Launch = KernelLaunch | CudaLaunch


def announced(launches: Sequence[Launch], replay: Program) -> Program:
    """The program of these launches, which first makes the calls that they ask for."""
    calls = Counter(it.announce for it in launches if isinstance(it, KernelLaunch) and it.announce)

    def run() -> None:
        for call, count in calls.items():
            call(count)
        replay()

    return run if calls else replay


class Site:
    """Collects one op's launches. Kernels may be handed values, weights and tables directly."""

    def __init__(
        self, frame: StepFrame, card: Card, config: Mapping[str, int], *, ptx: bool
    ) -> None:
        self.frame, self.card, self.config = frame, card, config
        self.shape: Shape = frame.shape
        self.launches: list[Launch] = []
        # Programmatic dependent launch: in small steps a kernel starts while the last one ends.
        self.pdl = ptx and card.capability >= 90 and frame.shape.rows <= VERIFY_ROWS
        self._common = {
            "batch": frame.tables.batch,
            "step_tokens": frame.shape.tokens,
            "PACKED": frame.shape.sessions * frame.shape.packed,
            "PTX": ptx,
            "VERIFY": frame.shape.verify,
        }

    def launch(
        self,
        kernel: Any,
        grid: Sequence[int],
        *,
        warps: int = 4,
        stages: int = 1,
        eager: bool = False,
        announce: Callable[[int], None] | None = None,
        **arguments: Any,
    ) -> None:
        """The launch after an `eager` one may start at once. See `await_inputs`."""
        given = self._common | {"PDL": self.pdl * (1 if eager else 2)} | arguments
        ordered = {name: self._argument(given[name]) for name in kernel.arg_names}
        x, y, z = (*grid, 1, 1)[:3]
        self.launches.append(KernelLaunch(kernel, (x, y, z), ordered, warps, stages, 0, announce))

    def launch_cuda(
        self,
        name: str,
        grid: Sequence[int],
        *,
        warps: int,
        shared_bytes: int,
        blocks: int = 1,
        cluster: int = 1,
        registers: int = 0,
        eager: bool = False,
        **arguments: Any,
    ) -> None:
        """A kernel of `cuda/`. It also gets the table `batch`, and that table's columns."""
        packed, given = bytearray(), {"batch": self._common["batch"], "BATCH": _BATCH, **arguments}
        body = declared(self._argument(given), packed)
        variant = CudaVariant(
            name, body, 32 * warps, blocks, cluster, shared_bytes, registers, eager
        )
        x, y, z = (*grid, 1, 1)[:3]
        self.launches.append(CudaLaunch(variant, (x, y, z), bytes(packed), self.pdl))

    def with_values(
        self, values: Mapping[Value, Pointer], config: Mapping[str, int] | None = None
    ) -> Site:
        """One that knows further values, and adds to the same launches."""
        site, more = copy.copy(self), {value: at.address for value, at in values.items()}
        site.frame = replace(self.frame, values={**self.frame.values, **more})
        site.config = config or self.config
        return site

    @contextmanager
    def aside(self) -> Iterator[Site]:
        """One whose launches run on the second stream, after all so far and beside the next."""
        site, first = copy.copy(self), len(self.launches)
        site.pdl = False
        yield site
        self.launches[first:] = [replace(launch, aside=1) for launch in self.launches[first:]]

    def tokens_in(self, rows: int) -> int:
        """The `step_tokens` for a value of so many rows."""
        return rows if self.shape.packed else rows // self.shape.sessions

    def tiles(self, size: int, each: int = 1) -> int:
        """As `first_tile` numbers them, for tiles of `size` with `each` entries to a token."""
        count, sessions = cdiv(self.shape.tokens * each, size), self.shape.sessions
        return count + sessions if self.shape.packed else count * sessions

    def temporary(self, element: str, count: int) -> Pointer:
        return Pointer(self.frame.temporary(count * int(element[-2:]) // 8), element)

    def _argument(self, item: Any) -> Any:
        if item is None or type(item) is int:
            return item
        if isinstance(item, Value):
            return Pointer(self.frame.values[item], _ELEMENTS[item.kind])
        if isinstance(item, Weight):
            return _pointer(self.frame.weights[item])
        if isinstance(item, tuple | list):
            return type(item)(map(self._argument, item))
        if isinstance(item, dict):
            return {k: v if k.isupper() else self._argument(v) for k, v in item.items()}
        return _pointer(item) if hasattr(item, "data_ptr") else item


def _pointer(tensor: torch.Tensor) -> Pointer:
    name = str(tensor.dtype).removeprefix("torch.")
    element = name.replace("bfloat", "bf").replace("float", "fp").replace("int", "i")
    return Pointer(tensor.data_ptr(), element)


def packing_of(weight: Weight) -> Packing:
    return packing(weight.layout, weight.shape[-1])


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def covering(n: int) -> int:
    """The least power of two that is at least `n`."""
    return 1 << (n - 1).bit_length()


def around(default: Mapping[str, int], *changes: Mapping[str, int]) -> list[Mapping[str, int]]:
    """A search space: the default, then each distinct change to it."""
    configs = [default, *({**default, **change} for change in changes)]
    return list({tuple(sorted(config.items())): config for config in configs}.values())
