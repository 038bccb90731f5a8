"""What sentence-transformers keeps beside a model: the modules after it, and its settings."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from mag.errors import cause_of
from mag.formats.config import Config
from mag.formats.files import damaged, open_file, quoted, read_object
from mag.formats.tensor import Tensor
from mag.formats.versions import FileSet

MODULES = "modules.json"
SETTINGS_FILES = ("config_sentence_transformers.json", "sentence_bert_config.json")
_MOST_MODULES = 16


@dataclass(frozen=True)
class Module:
    """An entry of modules.json."""

    kind: str  # its class: bare if it is the library's own, and else with its package
    folder: Path
    config: Config
    tensors: Mapping[str, Tensor] = field(default_factory=dict, repr=False)


def read_modules(folder: Path, files: FileSet | None = None) -> list[Module]:
    """In their order, and without their tensors. None if there is no modules.json."""
    path, files = folder / MODULES, files or FileSet()
    if not files.has(path):
        return []
    try:
        entries = json.loads(open_file(path, files).read())
    except (ValueError, RecursionError) as error:
        raise damaged(path, f"its JSON does not parse ({cause_of(error)})") from error
    if not isinstance(entries, list) or not 0 < len(entries) <= _MOST_MODULES:
        raise damaged(path, f"it is not a list of 1 to {_MOST_MODULES} modules")
    modules = []
    for entry in entries:
        kind, place = (entry.get(k) if isinstance(entry, dict) else None for k in ("type", "path"))
        if not (isinstance(kind, str) and isinstance(place, str) and _is_beside(place)):
            raise damaged(path, f"{quoted(entry)} is not a module in a folder beside it")
        if kind.startswith("sentence_transformers."):
            kind = kind.rpartition(".")[2]
        settings = folder / place / "config.json"
        config = Config(settings, read_object(settings, files) if place else {})
        modules.append(Module(kind, folder / place, config))
    return modules


def read_settings(folder: Path, files: FileSet) -> Config:
    """The library's own, with the tokenizer's longest input."""
    longest = read_object(folder / "tokenizer_config.json", files).get("model_max_length")
    values = {"model_max_length": longest}
    for name in SETTINGS_FILES:
        values |= read_object(folder / name, files)
    return Config(folder, values)


def module_files(module: Module) -> list[Path]:
    """Those without which it cannot run."""
    settings = [module.config.path] * (module.kind in ("Pooling", "Dense", "LogitScore"))
    return settings + [module.folder / "model.safetensors"] * (module.kind == "Dense")


def _is_beside(place: str) -> bool:
    plain = place.isprintable() and "\\" not in place and place != ".." and len(place) < 200
    return plain and PurePosixPath(place).name == place
