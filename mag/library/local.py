"""Models at a path."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from mag.errors import MagError
from mag.formats import open_checkpoint
from mag.formats.files import ollama_name
from mag.formats.gguf_checkpoint import model_name, shard_paths
from mag.formats.hf_checkpoint import weight_files
from mag.formats.ollama.manifest import Manifest, manifest_of
from mag.library.variants import variants
from mag.models import check_model


@dataclass(frozen=True)
class LocalModel:
    """A model on this machine."""

    id: str  # the name that the API knows it by
    path: Path  # a GGUF file or its first shard, a folder of safetensors, or Ollama's manifest


def files_of(path: Path) -> list[Path]:
    """Those that hold a model's weights."""
    if ollama_name(path):
        return Manifest.read(path).weights
    return weight_files(path) if path.is_dir() else shard_paths(path)


def problem_with(path: Path) -> MagError | None:
    """Going by headers, so that no projector, drafter or unknown family counts as a model."""
    try:
        check_model(open_checkpoint(path))
    except MagError as error:
        return error
    return None


def at_path(path: Path) -> LocalModel:
    """A folder stands for its safetensors, or for the one GGUF model in it.

    One of Ollama's blobs stands for the model whose weights it is.
    """
    if path.suffix == ".safetensors" and not path.is_dir():
        path = path.parent
    if not path.is_dir():
        path = manifest_of(path) or path
        return LocalModel(model_name(path), path)
    found = [path / v.files[0] for v in variants(file.name for file in path.glob("*.gguf"))]
    if not found or any(path.glob("*.safetensors")):
        return LocalModel(path.resolve().name, path)
    usable = [file for file in found if not problem_with(file)] if len(found) > 1 else found
    if len(usable) > 1:
        names = ", ".join(file.name for file in usable)
        raise MagError(f"{path} holds several models: name one of {names}")
    return at_path((usable or found)[0])
