"""The models that mag knows by a short id, as `catalog.toml` describes them."""

from __future__ import annotations

import functools
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib import resources
from typing import Any, Literal

from mag.errors import MagError

_VERSION = 3


@dataclass(frozen=True)
class CatalogDrafter:
    """The best published way to guess a model's next tokens."""

    kind: Literal["assistant", "dflash", "dflash2", "dspark", "model", "mtp"]
    repo: str
    file: str | None = None  # without one, the repository's safetensors
    revision: str | None = None


@dataclass(frozen=True)
class AgentScore:
    """How good a model is as a coding agent, and who says so."""

    percent: float  # of the benchmark's tasks solved, by the model as its makers published it
    benchmark: str
    measured_by: str
    source: str  # the address of the record that the figure was read from


@dataclass(frozen=True)
class CatalogEntry:
    """A model of the catalog: where it is published, its shapes and its files."""

    id: str
    repo: str
    config: Mapping[str, Any]  # as much of config.json as decides the shapes
    revision: str | None = None
    bytes: int | None = None  # of safetensors
    files: Mapping[str, int] = field(default_factory=dict)  # GGUF variants' bytes, default first
    shards: Mapping[str, int] = field(default_factory=dict)
    table_bits: Mapping[str, float] = field(default_factory=dict)  # of n-grams, unless 4.5
    mtp: bool = False  # its files hold a layer that predicts further tokens
    fine_trunk: bool = False  # its files keep all but the routed experts at 8 bits
    drafter: CatalogDrafter | None = None
    score: AgentScore | None = None
    rank: int | None = None  # by `score`: 1 is the ablest

    @property
    def quants(self) -> list[str | None]:
        """`None` stands for safetensors."""
        return [*self.files] or [None]

    def file_names(self, quant: str) -> list[str]:
        model = self.repo.partition("/")[2].removesuffix("-GGUF").removesuffix("-MTP")
        if count := self.shards.get(quant):
            numbers = range(1, count + 1)
            return [f"{quant}/{model}-{quant}-{n:05}-of-{count:05}.gguf" for n in numbers]
        return [f"{model}-{quant}.gguf"]


@functools.cache
def entries() -> Mapping[str, CatalogEntry]:
    stored = tomllib.loads(resources.files(__package__).joinpath("catalog.toml").read_text("utf-8"))
    if stored["version"] != _VERSION:
        raise MagError("the catalog belongs to another version of mag: install mag again")
    records = stored["ranking"].pop("records")
    scores = {
        name: AgentScore(percent, source=source, **stored["ranking"])
        for source, record in records.items()
        for name, percent in record.items()
    }
    found = {}
    for name, facts in stored["models"].items():
        config = facts.pop("config")
        config = stored["configs"].get(config.pop("like", None), {}) | config
        own = {"repo": facts["repo"], "revision": facts.get("revision")}
        drafter = facts.pop("drafter", None)
        drafter = drafter and CatalogDrafter(**(drafter if "repo" in drafter else own | drafter))
        if score := scores.get(name):
            ahead = sum(other.percent > score.percent for other in scores.values())
            facts |= {"score": score, "rank": ahead + 1}
        found[name] = CatalogEntry(name, config=config, drafter=drafter, **facts)
    return found


def lookup(name: str) -> tuple[CatalogEntry, str | None] | None:
    """For `id` or `id:quant`, in any case."""
    short, colon, quant = name.partition(":")
    entry = entries().get(short.lower())
    return (entry, quant or None) if entry and (quant or not colon) else None


def of_repository(name: str) -> CatalogEntry | None:
    """For `repo` or `repo:quant`, as a downloaded model's id is."""
    repo = name.partition(":")[0].lower()
    return next((entry for entry in entries().values() if entry.repo.lower() == repo), None)
