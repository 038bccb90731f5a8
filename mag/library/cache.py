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
from mag.library.names import HubName
from mag.library.variants import Variant, is_drafter, variants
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
    for snapshot in snapshots(repo):
        if _has_safetensors(snapshot):
            found.setdefault(repo, snapshot)
        for variant in _whole_variants(snapshot):
            found.setdefault(f"{repo}:{variant.quant}", snapshot / variant.files[0])
    return [LocalModel(name, path) for name, path in found.items()]


def find(name: HubName) -> LocalModel | None:
    for snapshot in snapshots(name.repo, name.revision):
        if name.is_bare and _has_safetensors(snapshot):
            return LocalModel(name.repo, snapshot)
        if variant := name.pick(_whole_variants(snapshot)):
            return LocalModel(f"{name.repo}:{variant.quant}", snapshot / variant.files[0])
        if is_drafter(name.path) and (snapshot / name.path).exists():
            return LocalModel(drafter_id(name.repo, name.path), snapshot / name.path)
    return None


def drafter_id(repo: str, file: str) -> str:
    return f"{repo}:{file.removesuffix('.gguf')}"


def find_drafter(drafter: CatalogDrafter) -> Path | None:
    """Only a whole model among drafters has a tokenizer."""
    for snapshot in snapshots(drafter.repo):
        if drafter.file and (snapshot / drafter.file).exists():
            return snapshot / drafter.file
        if not drafter.file and _has_safetensors(snapshot, tokenizer=drafter.kind == "model"):
            return snapshot
    return None


def snapshots(repo: str, revision: str | None = None) -> list[Path]:
    """The main branch's, then those of no branch from new to old, and then other branches'.

    Any of the first two kinds will do for "main", because what is here is not updated.
    """
    folder = folder_of(repo)
    try:
        files = (path for path in (folder / "refs").rglob("*") if path.is_file())
        refs = {
            path.relative_to(folder / "refs").as_posix(): path.read_text("utf-8", "replace").strip()
            for path in files
        }
        main, found = refs.get("main"), list(folder.glob("snapshots/*"))
        others = {*refs.values()} - {main}
        if revision == "main":
            found = [each for each in found if each.name not in others]
        elif revision:
            found = [each for each in found if each.name == refs.get(revision, revision)]
        return sorted(found, key=lambda s: (s.name != main, s.name in others, -s.stat().st_mtime))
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
