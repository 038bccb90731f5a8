"""Which of a repository's files make up which model, going by their names."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from mag.formats.gguf_checkpoint import model_name, named_quant, shard_paths

# With no quant named: about 4 bits if there is such a file, and otherwise the next size up.
_PREFERRED = (
    "Q4_K_M", "UD-Q4_K_XL", "UD-Q4_K_M", "Q4_K_S", "NVFP4", "MXFP4_MOE", "MXFP4", "IQ4_XS",
    "IQ4_NL", "Q4_0", "Q4_1", "Q5_K_M", "UD-Q5_K_XL", "Q5_K_S", "Q5_0", "Q5_1", "Q6_K",
    "UD-Q6_K_XL", "Q8_0", "UD-Q8_K_XL", "BF16", "F16", "F32",
)  # fmt: skip


@dataclass(frozen=True)
class Variant:
    """One GGUF model."""

    quant: str  # what follows the colon in `repo:quant`
    files: tuple[str, ...]  # every shard that it needs, listed or not


def variants(names: Iterable[str]) -> list[Variant]:
    """The preferred first. Projectors, drafters and importance matrices are left out."""
    paths = (path for path in map(Path, names) if path.suffix == ".gguf")
    models = {tuple(shard_paths(path)) for path in paths if not _companion(path.name.lower())}
    quants = [named_quant(shards[0]) for shards in models]
    found = []
    for shards, quant in zip(models, quants, strict=True):
        label = quant if quant and quants.count(quant) == 1 else model_name(shards[0])
        found.append(Variant(label, tuple(shard.as_posix() for shard in shards)))
    rank = {quant: i for i, quant in enumerate(_PREFERRED)}
    return sorted(found, key=lambda v: (rank.get(v.quant, len(rank)), v.files))


def choose(offered: Sequence[Variant], quant: str | None) -> Variant | None:
    """`quant` may be in any case, and may leave out "UD-"."""
    if quant is None:
        return offered[0] if offered else None
    spellings = (quant.upper(), f"UD-{quant.upper()}")
    return next((v for s in spellings for v in offered if v.quant.upper() == s), None)


def is_drafter(file: str) -> bool:
    name = Path(file).name.lower()
    return name.endswith(".gguf") and name.startswith(("mtp-", "dflash-", "dspark-"))


def _companion(name: str) -> bool:
    return "mmproj" in name or name.startswith("imatrix") or is_drafter(name)
