"""The models that mag knows by a short id, as `catalog.toml` describes them."""

from __future__ import annotations

import functools
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib import resources

from mag.errors import MagError

_VERSION = 1


@dataclass(frozen=True)
class Dimensions:
    family: str  # as GGUF names the architecture
    context: int
    vocabulary: int
    layers: int
    width: int
    attention: Sequence[int]  # query heads, KV heads, head width
    mlp: int = 0  # beside experts, the shared one's width
    experts: Sequence[int] = ()  # in all, active, width
    delta: Sequence[int] = ()  # key heads, value heads, head width
    tied: bool = False
    mtp: bool = False


@dataclass(frozen=True)
class Entry:
    id: str
    repo: str
    shape: Dimensions
    revision: str | None = None
    bytes: int | None = None  # of safetensors
    files: Mapping[str, int] = field(default_factory=dict)  # GGUF variants' bytes, default first
    shards: Mapping[str, int] = field(default_factory=dict)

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
def entries() -> Mapping[str, Entry]:
    stored = tomllib.loads(resources.files(__package__).joinpath("catalog.toml").read_text())
    if stored["version"] != _VERSION:
        raise MagError("the catalog belongs to another version of mag: install mag again")
    return {
        name: Entry(name, **facts | {"shape": Dimensions(**facts["shape"])})
        for name, facts in stored["models"].items()
    }


def lookup(name: str) -> tuple[Entry, str | None] | None:
    """For `id` or `id:quant`, in any case."""
    short, colon, quant = name.partition(":")
    entry = entries().get(short.lower())
    return (entry, quant or None) if entry and (quant or not colon) else None
