"""Which of a repository's files a model needs, and the order in which they are fetched."""

from __future__ import annotations

from pathlib import Path

from mag.errors import MagError, quoted
from mag.formats import open_checkpoint
from mag.formats.hf_checkpoint import INDEX, check_quantisation, read_config, weight_files
from mag.formats.mmproj import is_mmproj, preference
from mag.formats.sentence_modules import MODULES, SETTINGS_FILES, module_files, read_modules
from mag.library.cache import drafter_id
from mag.library.catalog import CatalogDrafter
from mag.library.local import LocalModel
from mag.library.names import HubName
from mag.library.repository import Progress, Repository
from mag.library.variants import is_drafter, variants
from mag.models import check_architecture
from mag.models.drafters import kinds
from mag.models.pooling import lacks_modules
from mag.models.vision import expects_mmproj

_SMALL_FILES = (
    "generation_config.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "chat_template.json",
    "tokenizer.json",
    "preprocessor_config.json",
    "processor_config.json",
    *SETTINGS_FILES,
)


def fetch(name: HubName, progress: Progress) -> LocalModel:
    """Safetensors if the repository has them and no GGUF is named, and otherwise GGUF."""
    hub = Repository(name.repo, name.revision)
    if name.is_bare and hub.sizes.keys() & {"model.safetensors", INDEX}:
        return LocalModel(name.repo, _safetensors(hub, progress))
    if variant := name.pick(variants(hub.sizes)):
        model = f"{name.repo}:{variant.quant}"
        local = LocalModel(model, hub.download(model, variant.files, progress)[0])
        fetch_mmproj(hub, local, progress)
        return local
    if is_drafter(name.path) and name.path in hub.sizes:
        model = drafter_id(name.repo, name.path)
        return LocalModel(model, hub.download(model, [name.path], progress)[0])
    raise MagError(_why_not(name, hub))


def _why_not(name: HubName, hub: Repository) -> str:
    repo, offered = name.repo, ", ".join(variant.quant for variant in variants(hub.sizes))
    if "adapter_config.json" in hub.sizes and not offered:
        return (
            f"{repo} is a LoRA adapter, not a model: fetch it with `hf download {repo}`, and give "
            "that folder as `adapter` in its base model's table of config.toml (docs/serving.md)"
        )
    if is_mmproj(name.path) and name.path in hub.sizes:
        return f"{quoted(name.path)} is a vision encoder, which comes with its model: name {repo}"
    if name.path:
        fix = f"it has {offered}" if offered else "name the repository alone"
        return f"{repo} has no GGUF model at {quoted(name.path)}: {fix}"
    if offered:
        return f"{repo} has no {name.quant}: it has {offered}"
    if name.quant:
        return f"{repo} has no GGUF files: leave out `:{name.quant}`, and see --quantize"
    return f"{repo} has no model in GGUF or safetensors form"


def fetch_mmproj(hub: Repository, local: LocalModel, progress: Progress) -> None:
    """A GGUF model's vision encoder, if it is published beside the model and mag runs its kind."""
    names = [name for name in hub.sizes if is_mmproj(name) and "/" not in name]
    if names and expects_mmproj(open_checkpoint(local.path)):
        hub.download(local.id, [min(names, key=preference)], progress, shared=True)


def fetch_drafter(drafter: CatalogDrafter, progress: Progress) -> Path:
    """It is recorded as `repo:FILE`, without ".gguf", or as `repo`."""
    if drafter.kind == "model":
        return fetch(HubName(drafter.repo, revision=drafter.revision), progress).path
    hub = Repository(drafter.repo, drafter.revision)
    if drafter.file:
        return hub.download(drafter_id(hub.name, drafter.file), [drafter.file], progress)[0]
    return _safetensors(hub, progress, drafter=True)


def _safetensors(hub: Repository, progress: Progress, *, drafter: bool = False) -> Path:
    """A model that cannot run is refused before its weights are fetched.

    The weights are put in place last, so a snapshot that has them also has every optional file.
    """
    folder = hub.download(hub.name, ["config.json"])[0].parent
    config = read_config(folder)
    check_quantisation(config)
    if not (drafter or kinds.describes_drafter(config)):
        check_architecture(config.text("model_type"), hub.name)
        hub.require(["tokenizer.json"])
    if "model.safetensors" not in hub.sizes:
        hub.download(hub.name, [INDEX])
    small = [name for name in _SMALL_FILES if name in hub.sizes]
    if MODULES in hub.sizes:
        hub.download(hub.name, [MODULES])
        needed = (path for module in read_modules(folder) for path in module_files(module))
        small += (path.relative_to(folder).as_posix() for path in needed)
    elif lacks_modules(folder, config):
        raise MagError(
            f"{hub.name} has no {MODULES} to say how it pools, and no single score: "
            "name an embedding model of sentence-transformers, or a reranker"
        )
    weights = weight_files(folder, offered=hub.sizes)
    hub.download(hub.name, [*small, *(path.name for path in weights)], progress)
    return folder
