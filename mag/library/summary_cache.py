"""Each model's summary, kept between runs: a large header takes 0.2 s, and the catalog more."""

from __future__ import annotations

import contextlib
import json
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from mag import paths
from mag.formats import Quantize, open_checkpoint
from mag.formats.versions import fingerprint
from mag.kernels.backends import select
from mag.kernels.ir.weights import KvType
from mag.kernels.planning.cost import ModelCost
from mag.kernels.planning.layer_cost import LayerCost
from mag.library import stand_in
from mag.library.catalog import CatalogEntry
from mag.library.local import files_of
from mag.library.summary import ModelSummary
from mag.models import FAMILIES, pooling, trace
from mag.models.drafters import kind_of
from mag.version import __version__

_VERSION = 7


def summary_of(path: Path, agents: int, kv: KvType, quantize: Quantize) -> ModelSummary | None:
    """`None` for a projector, a drafter, and the safetensors of other work that share the cache."""

    def work_out() -> list[ModelSummary]:
        checkpoint = open_checkpoint(path, quantize)
        known = checkpoint.architecture in (*FAMILIES, *pooling.ENCODERS)
        foreign = checkpoint.format == "hf" and not (known and pooling.task_of(checkpoint))
        if foreign or kind_of(checkpoint) or checkpoint.architecture == "clip":
            return []
        return [ModelSummary.of(trace(checkpoint), agents, kv)]

    files = sorted(path.iterdir()) if path.is_dir() else [path, *files_of(path)]
    return next(iter(_kept(files, (path.name, agents, kv, quantize), work_out)), None)


def catalog_summaries(
    entry: CatalogEntry, agents: int, kv: KvType, quantize: Quantize
) -> list[ModelSummary]:
    """For each of its `quants`."""
    facts = entry, agents, kv, quantize
    return _kept((), facts, lambda: stand_in.summaries(entry, agents, kv, quantize))


def _kept(
    files: Iterable[Path], facts: object, work_out: Callable[[], list[ModelSummary]]
) -> list[ModelSummary]:
    key = fingerprint(files, __version__, repr(facts), repr(select.FOLDERS))
    record = paths.cache_dir() / "demands" / f"{key}.json"
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
        stored = json.loads(record.read_bytes())
        if stored["version"] == _VERSION and stored["crc"] == _checksum(stored["summaries"]):
            return [_decoded(each) for each in stored["summaries"]]
    summaries = work_out()
    with contextlib.suppress(OSError):
        listed = [_encoded(each) for each in summaries]
        stored = {"version": _VERSION, "summaries": listed, "crc": _checksum(listed)}
        paths.write_atomically(record, json.dumps(stored).encode())
    return summaries


def _encoded(summary: ModelSummary) -> dict[str, Any]:
    """Each kind of layer is written once."""
    cost = summary.cost
    kinds = {layer: number for number, layer in enumerate(dict.fromkeys(cost.layers))}
    layers = [kinds[layer] for layer in cost.layers]
    return vars(summary) | {"cost": [cost.rest, [*kinds], layers, cost.row_bytes, cost.vocabulary]}


def _decoded(stored: dict[str, Any]) -> ModelSummary:
    def part(fields: list[Any]) -> LayerCost:
        *numbers, attended = fields
        return LayerCost._make([*numbers, tuple(map(tuple, attended))])

    rest, kinds, layers, *sizes = stored["cost"]
    kinds = [part(kind) for kind in kinds]
    fields: dict[str, Any] = dict(
        stored, cost=ModelCost(part(rest), tuple(kinds[number] for number in layers), *sizes)
    )
    return ModelSummary(**fields)


def _checksum(listed: object) -> int:
    """A record with a damaged digit is still JSON."""
    return zlib.crc32(json.dumps(listed).encode())
