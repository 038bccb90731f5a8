"""The sizes of `tile.slang`, which products and attention share."""

from __future__ import annotations

from mag.kernels.backends.vulkan.driver.adapters import Adapter
from mag.kernels.backends.vulkan.site import MOST_THREADS, Abilities, ShaderSite
from mag.kernels.runtime.step import Config

SIDE = 64
_BESIDE = 1024  # bytes of shared memory, for reductions and tables of codes


def fits(adapter: Adapter, rows: int, tiles: int, *, rescales: bool = False) -> bool:
    pieces = max(9 * (rows + tiles * SIDE), 17 * rows) + rescales * 4 * rows
    return 16 * pieces + _BESIDE <= adapter.shared_bytes


def forms(sizes: list[Config], abilities: Abilities) -> list[Config]:
    """Each size on cooperative matrices, and the first also in plain arithmetic."""
    plain = [{**sizes[0], **other} for other in abilities.subgroups]
    if not abilities.adapter.fragment:
        return [*sizes, *plain]
    return [*({**size, "matrices": 1} for size in sizes), sizes[0], *plain]


def threads_for(rows: int) -> int:
    return min(8 * rows, MOST_THREADS)


def constants(site: ShaderSite, rows: int, tiles: int) -> dict[str, int]:
    fragment = site.adapter.fragment
    if not (fragment and site.config.get("matrices")):
        return {"ROWS": rows, "TILES": tiles, "FRAGMENT_M": 0}
    subgroups, down = threads_for(rows) // site.subgroup, rows // fragment.m
    splits = [
        n for n in (1, 2, 4, 8) if n <= min(subgroups, SIDE // fragment.n) and subgroups <= n * down
    ]
    across = min(splits, key=lambda n: rows * n // subgroups + SIDE // n)  # the fewest loads
    sizes = {f"FRAGMENT_{axis}": size for axis, size in zip("MNK", fragment, strict=True)}
    return {"ROWS": rows, "TILES": tiles, **sizes, "SUBGROUPS_ACROSS": across}
