"""What the Hugging Face cache holds. Nothing here uses the network.

A file appears in a snapshot only once it is whole, so a model is here if all its files are.
"""

from __future__ import annotations

from pathlib import Path

from huggingface_hub import constants

from mag.errors import MagError
from mag.formats.hf_checkpoint import read_config, weight_files
from mag.formats.sentence_modules import module_files, read_modules
from mag.library.catalog import CatalogDrafter
from mag.library.local import LocalModel
from mag.library.variants import Variant, choose, variants
from mag.models.drafters.kinds import describes_drafter
from mag.models.pooling import lacks_modules


def folder_of(repo: str) -> Path:
    return Path(constants.HF_HUB_CACHE) / f"models--{repo.replace('/', '--')}"


def repositories() -> list[str]:
    folders = Path(constants.HF_HUB_CACHE).glob("models--*--*")
    return sorted(folder.name.removeprefix("models--").replace("--", "/", 1) for folder in folders)


def models(repo: str) -> list[LocalModel]:
    """Each once, from the newest snapshot that has it."""
    found: dict[str, Path] = {}
    for snapshot in _snapshots(repo):
        if _has_safetensors(snapshot):
            found.setdefault(repo, snapshot)
        for variant in _whole_variants(snapshot):
            found.setdefault(f"{repo}:{variant.quant}", snapshot / variant.files[0])
    return [LocalModel(name, path) for name, path in found.items()]


def find(repo: str, quant: str | None) -> LocalModel | None:
    for snapshot in _snapshots(repo):
        if quant is None and _has_safetensors(snapshot):
            return LocalModel(repo, snapshot)
        if variant := choose(_whole_variants(snapshot), quant):
            return LocalModel(f"{repo}:{variant.quant}", snapshot / variant.files[0])
    return None


def find_drafter(drafter: CatalogDrafter) -> Path | None:
    """Only a whole model among drafters has a tokenizer."""
    for snapshot in _snapshots(drafter.repo):
        if drafter.file and (snapshot / drafter.file).exists():
            return snapshot / drafter.file
        if not drafter.file and _has_safetensors(snapshot, tokenizer=drafter.kind == "model"):
            return snapshot
    return None


def _snapshots(repo: str) -> list[Path]:
    """The main branch's, and then the others from new to old."""
    folder = folder_of(repo)
    try:
        main = folder / "refs" / "main"
        commit = main.read_text(errors="replace").strip() if main.exists() else None
        snapshots = folder.glob("snapshots/*")
        return sorted(snapshots, key=lambda s: (s.name != commit, -s.stat().st_mtime))
    except OSError:
        return []


def _has_safetensors(snapshot: Path, *, tokenizer: bool = True) -> bool:
    try:
        config = read_config(snapshot)
        tokenizer = tokenizer and not describes_drafter(config)
        small = ["config.json", "tokenizer.json"] if tokenizer else ["config.json"]
        needed = [*map(snapshot.joinpath, small), *weight_files(snapshot)]
        needed += (path for module in read_modules(snapshot) for path in module_files(module))
        return all(path.exists() for path in needed) and not lacks_modules(snapshot, config)
    except (MagError, OSError):
        return False


def _whole_variants(snapshot: Path) -> list[Variant]:
    names = (path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*.gguf"))
    return [v for v in variants(names) if all((snapshot / name).exists() for name in v.files)]
