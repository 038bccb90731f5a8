"""Where an op is lowered: it turns values, weights and numbers into a kernel's arguments."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from mag.errors import MagError
from mag.kernels.backends.vulkan.driver.adapters import Adapter
from mag.kernels.backends.vulkan.kernel import Dispatch, Kernel, defines, is_address
from mag.kernels.backends.vulkan.packing import BandLayout
from mag.kernels.ir.graph import Shape
from mag.kernels.ir.ops import Value
from mag.kernels.ir.registry import OpRegistry
from mag.kernels.ir.weights import KvType, Weight
from mag.kernels.memory.frame import StepFrame
from mag.kernels.runtime.step import Config

MOST_THREADS = 256
_MOST_GROUPS = 65535  # along an axis, which every device allows
_KINDS = {"half": "half*", "float": "float*", "index": "int*"}
_TYPES = {torch.float32: "float*", torch.int32: "int*", torch.int64: "uint64_t*"}
_SIZES = {"half": 2, "float": 4, "int": 4}


class Abilities(NamedTuple):
    """What an op's candidates depend on, beside the op."""

    adapter: Adapter
    rounds: bool  # whether activations may be rounded to 8 bits

    @property
    def subgroups(self) -> list[Config]:
        """The sizes other than the preferred one."""
        return [{"subgroup": size} for size in self.adapter.subgroups[1:]]

    @property
    def workgroups(self) -> int:
        """About as many as keep it busy. Vulkan does not tell a device's size."""
        return {"discrete": 512, "integrated": 128, "software": 8}[self.adapter.kind]


LOWERINGS = OpRegistry[Callable[[Any, "ShaderSite"], object]](f"{__package__}.lowering")
CANDIDATES = OpRegistry[Callable[[Any, Shape, KvType, Abilities], Sequence[Config]]](
    f"{__package__}.lowering", lambda *_: [{}]
)


class Address(NamedTuple):
    """An address, and its type in Slang."""

    address: int
    kind: str = "uint64_t"


@dataclass
class Piece:
    """Generated code, with the constants and arguments that it needs."""

    code: str = ""
    given: dict[str, Any] = field(default_factory=dict)


class ShaderSite:
    """Collects one op's dispatches."""

    def __init__(
        self,
        frame: StepFrame,
        abilities: Abilities,
        config: Config,
        codebook: Callable[[str], torch.Tensor],
    ) -> None:
        self.frame, self.shape, self.tables = frame, frame.shape, frame.tables
        self.abilities, self.adapter, self.config = abilities, abilities.adapter, config
        self.subgroup = config.get("subgroup", self.adapter.subgroups[0])
        self.dispatches: list[Dispatch] = []
        self.offloaded: Mapping[Weight, tuple[torch.Tensor, int]] = {}  # addresses, and an offset
        self._codebook, self._own = codebook, dict[Value, int]()

    def launch(
        self,
        name: str,
        grid: Sequence[int],
        threads: int,
        *pieces: Piece,
        **given: Any,
    ) -> None:
        """Names in capitals are constants, and others `args`. An address also sets `HAS_NAME`.

        `beside=True` is for the `Dispatch`.
        """
        beside = given.pop("beside", False)
        if max(grid) > _MOST_GROUPS:
            raise MagError(f"kernel {name} would need {max(grid)} workgroups along one axis")
        constants, arguments = {}, {}
        for piece in pieces:
            given |= piece.given
        for key, value in given.items():
            if key.isupper():
                constants[key] = int(value)
            elif value is None:
                constants[f"HAS_{key.upper()}"] = 0
            else:
                arguments[key] = self._argument(value)
        ordered = sorted(arguments, key=lambda key: not is_address(arguments[key][1]))
        constants |= {f"HAS_{k.upper()}": 1 for k in ordered if is_address(arguments[k][1])}
        kernel = Kernel(
            name,
            max(threads, self.subgroup),
            self.subgroup,
            tuple(sorted(constants.items())),
            tuple((key, arguments[key][1]) for key in ordered),
            "\n".join(piece.code for piece in pieces),
        )
        packed = kernel.layout.pack(*(arguments[key][0] for key in ordered))
        x, y, z = (*grid, 1, 1)[:3]
        self.dispatches.append(Dispatch(kernel, (x, y, z), packed, beside))

    def elementwise(self, name: str, like: Value, *pieces: Piece, **given: Any) -> None:
        """A kernel over `elementwise.slang`, for a value's rows, and its or another `width`."""
        width, threads = given.setdefault("width", like.width), 128
        grid = cdiv(width, threads), self.shape.rows_of(like)
        self.launch(name, grid, threads, self.rows(like), *pieces, **given)

    def rows(self, like: Value) -> Piece:
        """What `Row` and `Session` of `common.slang` read, for the rows of a value."""
        shape = self.shape
        by_session = like.per_session and not shape.every_token
        each = 0 if by_session else -shape.sessions if shape.packed else shape.tokens
        return Piece(given={"batch": self.tables.batch, "each": each})

    def temporary(self, kind: str, count: int) -> Address:
        return Address(self.frame.temporary(count * _SIZES[kind]), f"{kind}*")

    def value(self, like: Value, *, wide: bool = False) -> Value:
        """A value that lasts for this op."""
        value = like.like(wide=wide)
        count = self.shape.rows_of(value) * value.width
        self._own[value] = self.temporary(value.kind, count).address
        return value

    def matrix(self, name: str, weight: Weight) -> Piece:
        """`block.slang` in a namespace of that name."""
        packing, tensor = BandLayout.of(weight), self.frame.weights[weight]
        part_bands, parts = packing.part_bands(self.adapter.buffer_bytes), None
        if weight in self.offloaded:
            part_bands, (parts, base) = packing.bands, self.offloaded[weight]
        else:
            base = 0 if part_bands else tensor.data_ptr()
        given: dict[str, Any] = {name: Address(base)}
        if part_bands:
            table = tensor if parts is None else parts
            given[f"{name}_parts"] = Address(table.data_ptr(), "uint64_t*")
        if (compact := weight.layout.compact) and compact.grid:
            given[f"{name}_codebook"] = self._codebook(compact.grid)
        constants = packing.constants | {
            "PART_BANDS": part_bands,
            "BASE": f"args.{name}",
            "PARTS": f"args.{name}_parts",
            "CODEBOOK": f"args.{name}_codebook",
        }
        lines = [
            f"namespace {name} {{",
            defines(constants),
            "static const int DEPTH = BLOCKS;",
            '#include "block.slang"',
            *(f"#undef {constant}" for constant in constants),
            "}",
        ]
        return Piece("\n".join(lines), given)

    def _argument(self, value: Any) -> tuple[float, str]:
        if isinstance(value, Address):
            return value
        if isinstance(value, Value):
            return self._own.get(value) or self.frame.values[value], _KINDS[value.kind]
        if isinstance(value, Weight):
            return self.frame.weights[value].data_ptr(), "float*"
        if isinstance(value, torch.Tensor):
            return value.data_ptr(), _TYPES[value.dtype]
        return value, "float" if isinstance(value, float) else "int"


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(number: float, least: int, most: int) -> int:
    """The first that covers the number, within bounds."""
    return min(max(1 << (max(int(number), 1) - 1).bit_length(), least), most)
