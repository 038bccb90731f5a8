"""What each model on this machine demands, kept between runs: a large header takes 0.2 s."""

from __future__ import annotations

import contextlib
import json
from dataclasses import asdict
from pathlib import Path

from mag import __version__, paths
from mag.formats import Quantize, open_checkpoint
from mag.formats.files import fingerprint
from mag.formats.gguf_checkpoint import shard_paths
from mag.kernels.weights import KvType
from mag.library.estimate import Demand
from mag.models import FAMILIES, trace

_VERSION = 1


def demand_of(path: Path, agents: int, kv: KvType, quantize: Quantize) -> Demand | None:
    """`None` for a projector, and for the safetensors of other work that share the cache."""
    files = sorted(path.iterdir()) if path.is_dir() else shard_paths(path)
    present = (file for file in files if file.exists())
    key = fingerprint(present, __version__, path.name, str(agents), kv, quantize)
    record = paths.cache_dir() / "demands" / f"{key}.json"
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        stored = json.loads(record.read_bytes())
        if stored["version"] == _VERSION:
            return Demand(**stored["demand"])
    checkpoint = open_checkpoint(path, quantize)
    foreign = checkpoint.format == "hf" and checkpoint.architecture not in FAMILIES
    if foreign or checkpoint.architecture == "clip":
        return None
    demand = Demand.of(trace(checkpoint), agents, kv)
    with contextlib.suppress(OSError):
        stored = {"version": _VERSION, "demand": asdict(demand)}
        paths.write_atomically(record, json.dumps(stored).encode())
    return demand
