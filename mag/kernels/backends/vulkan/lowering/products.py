"""One product with a packed matrix, as linear layers, heads and experts all use it.

A config with `rows` means `matmul.slang`, and any other `matvec.slang`.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from mag.kernels.backends.vulkan.formulas import formula
from mag.kernels.backends.vulkan.kernel import defines
from mag.kernels.backends.vulkan.lowering import tiles
from mag.kernels.backends.vulkan.packing import BAND, BLOCK, BandLayout
from mag.kernels.backends.vulkan.site import (
    MOST_THREADS,
    Abilities,
    Address,
    Piece,
    ShaderSite,
    cdiv,
    power_of_two,
)
from mag.kernels.ir.ops import Formula, Value
from mag.kernels.ir.ops.formula import UNCHANGED
from mag.kernels.ir.weights import Weight
from mag.kernels.runtime.step import Config

MOST_TOKENS = 8  # that a workgroup of `matvec.slang` multiplies
_ROUNDED_BYTES = 48


class Mode(IntEnum):
    """Which rows meet which matrix. `matvec.slang` describes them."""

    DENSE = 0
    ROUTED_IN = 1
    ROUTED_OUT = 2


@dataclass(frozen=True)
class Columns:
    """Where a product's input or result is in its rows. Heads lie side by side."""

    data: Value | Address
    width: int
    first: int = 0  # of a head's columns
    heads: int = 1

    def given(self, name: str) -> dict[str, Any]:
        places = {"width": self.width, "first": self.first, "head": self.width // self.heads}
        return {name: self.data, **{f"{name}_{key}": value for key, value in places.items()}}


@dataclass(frozen=True)
class Product:
    """y = epilogue(weight x, up x), for so many rows of y."""

    y: Columns
    x: Columns
    rows: int
    weight: Weight
    up: Weight | None = None
    epilogue: Formula = UNCHANGED
    mode: Mode = Mode.DENSE
    active: int = 1  # experts of a token

    @property
    def height(self) -> int:
        return self.weight.shape[-2]

    @property
    def quantised(self) -> bool:
        return all(weight.layout.quantised for weight in (self.weight, self.up) if weight)


def direct_configs(weights: Iterable[Weight], abilities: Abilities, **own: int) -> list[Config]:
    """`depth` is the blocks of a thread; without it, enough threads run to fill the device."""
    dots = abilities.rounds and any(weight.layout.quantised for weight in weights)
    return [
        own,
        *[{"dots": 1}] * dots,
        *({**own, "depth": depth} for depth in (4, 2, 8)),
        *[{"dots": 1, "depth": 8}] * dots,
        *({**own, **size} for size in abilities.subgroups),
    ]


def tiled_configs(rows: float, abilities: Abilities) -> list[Config]:
    """For about so many rows with each matrix."""
    adapter = abilities.adapter
    most = 128 if adapter.fragment and tiles.fits(adapter, 128, 2) else 64
    best = power_of_two(rows, 16, most)
    sizes = [(best, 2), (best // 2, 2), (best, 1)]
    return tiles.forms([{"rows": m, "tiles": n} for m, n in sizes if m >= 16], abilities)


def rounded(site: ShaderSite, x: Value | Address, count: int) -> Address | None:
    """So many activations in 8 bits, if the config wants integer dot products."""
    if not site.config.get("dots"):
        return None
    blocks = count // BLOCK
    own = Address(site.frame.temporary(blocks * _ROUNDED_BYTES))
    site.launch("round_rows", (cdiv(blocks, 64),), 64, x=x, rounded=own, count=blocks)
    return own


def matvec(
    site: ShaderSite, product: Product, *pieces: Piece, rounded: Address | None = None, **given: Any
) -> None:
    packing, routed_out = BandLayout.of(product.weight), product.mode is Mode.ROUTED_OUT
    tokens = power_of_two(product.rows, 1, MOST_TOKENS) if product.mode is Mode.DENSE else 1
    items, runs = packing.blocks * (product.active if routed_out else 1), cdiv(product.rows, tokens)
    work = items * BAND * packing.bands * runs * product.x.heads
    filling = min(max(work // (site.abilities.workgroups * MOST_THREADS), 1), 8)
    slices = power_of_two(items / site.config.get("depth", filling), 1, MOST_THREADS // BAND)
    rounded = rounded if product.quantised else None
    site.launch(
        "matvec",
        (cdiv(packing.bands * BAND * slices, MOST_THREADS), runs, product.x.heads),
        MOST_THREADS,
        Piece('#include "rounded.slang"' if rounded else ""),
        *_pieces(site, product),
        *pieces,
        rounded=rounded,
        ROUNDED=bool(rounded),
        TOKENS=tokens,
        ALONE=product.mode is not Mode.DENSE and site.shape.rows == 1,
        SLICES=slices,
        **given,
    )


def matmul(
    site: ShaderSite, product: Product, *pieces: Piece, row_tiles: int = 0, **given: Any
) -> None:
    """Routed rows are in so many `row_tiles`."""
    rows, count = site.config["rows"], 2 if product.up else site.config["tiles"]
    count = count if product.up or product.height > tiles.SIDE else 1
    columns = tiles.SIDE * (1 if product.up else count)
    site.launch(
        "matmul",
        (cdiv(product.height, columns), row_tiles or cdiv(product.rows, rows), product.x.heads),
        tiles.threads_for(rows),
        *_pieces(site, product),
        *pieces,
        UNLIKE=bool(product.up and product.up.layout != product.weight.layout),
        **tiles.constants(site, rows, count),
        **given,
    )


def _pieces(site: ShaderSite, product: Product) -> list[Piece]:
    own = {"MODE": product.mode, "ACTIVE": product.active, "GATED": bool(product.up)}
    own |= {"HEIGHT": product.height, "rows": product.rows}
    return [
        Piece(
            defines({mode.name: mode.value for mode in Mode}),
            own | product.x.given("x") | product.y.given("y"),
        ),
        site.matrix("weight", product.weight),
        site.matrix("up", product.up) if product.up else Piece(),
        formula("epilogue", product.epilogue, product.height),
    ]
