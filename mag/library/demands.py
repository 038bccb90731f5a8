"""What each model demands, kept between runs: a large header takes 0.2 s, and the catalog more."""

from __future__ import annotations

import contextlib
import json
import zlib
from collections.abc import Callable, Iterable
from dataclasses import asdict
from pathlib import Path

from mag import paths
from mag.formats import Quantize, open_checkpoint
from mag.formats.gguf_checkpoint import shard_paths
from mag.formats.versions import fingerprint
from mag.kernels.ir.weights import KvType
from mag.library import stand_in
from mag.library.catalog import CatalogEntry
from mag.library.estimate import Demand
from mag.models import FAMILIES, trace
from mag.models.drafters import kind_of
from mag.version import __version__

_VERSION = 5


def demand_of(path: Path, agents: int, kv: KvType, quantize: Quantize) -> Demand | None:
    """`None` for a projector, a drafter, and the safetensors of other work that share the cache."""

    def work_out() -> list[Demand]:
        checkpoint = open_checkpoint(path, quantize)
        foreign = checkpoint.format == "hf" and checkpoint.architecture not in FAMILIES
        if foreign or kind_of(checkpoint) or checkpoint.architecture == "clip":
            return []
        return [Demand.of(trace(checkpoint), agents, kv)]

    files = sorted(path.iterdir()) if path.is_dir() else shard_paths(path)
    return next(iter(_kept(files, (path.name, agents, kv, quantize), work_out)), None)


def catalog_demands(
    entry: CatalogEntry, agents: int, kv: KvType, quantize: Quantize
) -> list[Demand]:
    """For each of its `quants`."""
    facts = entry, agents, kv, quantize
    return _kept((), facts, lambda: stand_in.demands(entry, agents, kv, quantize))


def _kept(
    files: Iterable[Path], facts: object, work_out: Callable[[], list[Demand]]
) -> list[Demand]:
    record = paths.cache_dir() / "demands" / f"{fingerprint(files, __version__, repr(facts))}.json"
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        stored = json.loads(record.read_bytes())
        if stored["version"] == _VERSION and stored["crc"] == _checksum(stored["demands"]):
            return [Demand(**demand) for demand in stored["demands"]]
    demands = work_out()
    with contextlib.suppress(OSError):
        listed = [asdict(demand) for demand in demands]
        stored = {"version": _VERSION, "demands": listed, "crc": _checksum(listed)}
        paths.write_atomically(record, json.dumps(stored).encode())
    return demands


def _checksum(listed: object) -> int:
    """A record with a damaged digit is still JSON."""
    return zlib.crc32(json.dumps(listed).encode())
