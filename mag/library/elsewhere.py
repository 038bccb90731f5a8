"""GGUF files in other programs' folders. mag reads them where they lie, and never changes them."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from mag.errors import MagError
from mag.formats.files import read_object
from mag.formats.gguf_checkpoint import model_name
from mag.formats.ollama.manifest import manifests_in
from mag.library.local import LocalModel
from mag.library.variants import variants


def found_elsewhere() -> Iterator[tuple[str, LocalModel]]:
    """With the name of the program that keeps each. No header is read."""
    home = Path.home()
    caches = Path(os.environ.get("XDG_CACHE_HOME") or home / ".cache"), home / "Library/Caches"
    for root in (home / ".lmstudio", home / ".cache/lm-studio"):
        yield from (("LM Studio", model) for model in _files(_studio_folder(root)))
    for folder in _chosen("LLAMA_CACHE", *(cache / "llama.cpp" for cache in caches)):
        yield from (("llama.cpp", model) for model in _files(folder))
    usual = home / ".ollama/models", Path("/usr/share/ollama/.ollama/models")
    for folder in _chosen("OLLAMA_MODELS", *usual):
        yield from (("Ollama", model) for model in _ollama(folder))


def find_elsewhere(name: str) -> LocalModel | None:
    """By its id, or as Ollama takes it: without `:latest`, or with its host, as in hf.co/."""
    found = list(found_elsewhere())
    by_id = (model for _, model in found if model.id == name)
    typed = {name.casefold(), f"{name}:latest".casefold()}
    as_in_ollama = (
        model
        for keeper, model in found
        if keeper == "Ollama"
        and typed & {model.id.casefold(), "{}/{}/{}:{}".format(*model.path.parts[-4:]).casefold()}
    )
    return next(chain(by_id, as_in_ollama), None)


def _studio_folder(root: Path) -> Path:
    with contextlib.suppress(MagError, OSError, KeyError, TypeError):
        if (moved := Path(read_object(root / "settings.json")["downloadsFolder"])).is_absolute():
            return moved
    return root / "models"


def _chosen(variable: str, *usual: Path) -> tuple[Path, ...]:
    return (Path(setting).absolute(),) if (setting := os.environ.get(variable)) else usual


def _below(folder: Path, pattern: str) -> list[Path]:
    try:
        return sorted(folder.rglob(pattern))
    except OSError:
        return []


def _files(folder: Path) -> Iterator[LocalModel]:
    for variant in variants(map(str, _below(folder, "*.gguf"))):
        yield LocalModel(model_name(first := Path(variant.files[0])), first)


def _ollama(folder: Path) -> Iterator[LocalModel]:
    """Each tag is a model, since tags over the same weights may differ in their other layers."""
    for manifest in manifests_in(folder):
        yield LocalModel(model_name(manifest.path), manifest.path)
