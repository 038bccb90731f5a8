"""A GGUF file, or the shards of a split one, as a checkpoint."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path

from mag.errors import MagError
from mag.formats.chat_templates import Prompts, stand_in_template
from mag.formats.checkpoint import Checkpoint, Quantize, usable_sampling
from mag.formats.config import Config
from mag.formats.files import damaged, label, ollama_name, quoted
from mag.formats.gguf_header import Strings, read_header
from mag.formats.gguf_tokenizer import gguf_tokenizer
from mag.formats.ollama.contents import Contents
from mag.formats.ollama.layout import to_llama_cpp
from mag.formats.ollama.manifest import Manifest, naming
from mag.formats.tensor import Tensor, check_factors
from mag.formats.versions import FileSet

SHARD = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)")
_QUANT = re.compile(r"(?:^|[-._])((?:UD-)?(?:[IT]?Q\d\w*|B?F16|F32|(?:MX|NV)FP4\w*))$", re.I)
_SAMPLING_KEYS = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}


def shard_paths(path: Path) -> list[Path]:
    """Every file of the model that `path` is a part of, going by its name."""
    match = SHARD.search(path.name)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        return [path]
    numbers = range(1, int(match[2]) + 1)
    return [path.with_name(SHARD.sub(f"-{n:05}-of-{match[2]}", path.name)) for n in numbers]


def model_name(path: Path) -> str:
    return ollama_name(path) or SHARD.sub("", path.name).removesuffix(".gguf")


def named_quant(path: Path) -> str | None:
    """The label that a file's name ends in, such as "UD-Q4_K_XL"."""
    match = _QUANT.search(model_name(path))
    return match[1].upper() if match else None


def open_gguf(path: Path, quantize: Quantize) -> Checkpoint:
    paths = shard_paths(path)
    for shard in paths:
        if len(paths) > 1 and not shard.exists():
            raise MagError(f"{shard} is missing: a split model needs all {len(paths)} shards")
    return _opened(paths[0], paths, FileSet(), quantize)


def open_manifest(path: Path, quantize: Quantize) -> Checkpoint:
    """A model of Ollama's. It has changed when its manifest has, as after `ollama pull`."""
    files = FileSet()
    if not files.has(path):
        raise MagError(f"{label(path)} is no longer in Ollama's folder")
    manifest = Manifest.read(path, files)
    manifest.check()
    with naming(path, chain(*manifest.layers.values())):
        prompts = Prompts(manifest.renderer(files), manifest.go_template(files))
        advice = usable_sampling(manifest.sampling(files))
        model = _opened(path, manifest.weights, files, quantize, prompts)
    projector = next(iter(manifest.layers.get("projector", ())), None)
    return replace(
        model, sampling_defaults={**model.sampling_defaults, **advice}, projector=projector
    )


def _opened(
    path: Path,
    paths: list[Path],
    files: FileSet,
    quantize: Quantize,
    prompts: Prompts | None = None,
) -> Checkpoint:
    headers = [read_header(shard, files) for shard in paths]
    tensors: dict[str, Tensor] = {}
    for number, (shard, header) in enumerate(zip(paths, headers, strict=True)):
        _check_place(Config(shard, header.metadata), number, len(paths))
        if repeated := tensors.keys() & header.tensors:
            raise damaged(shard, f"another shard also holds tensor {quoted(min(repeated))}")
        tensors |= header.tensors
    whole = Config(path, headers[0].metadata)
    if whole.integer("split.tensors.count", default=len(tensors), least=0) != len(tensors):
        raise damaged(path, "its shards do not hold the number of tensors that it declares")

    architecture = whole.text("general.architecture")
    settings = {key.removeprefix(f"{architecture}."): value for key, value in whole.values.items()}
    if isinstance(tokens := whole.get("tokenizer.ggml.tokens"), Strings):
        settings["vocab_size"] = len(tokens)
    file = Contents(path, architecture, settings, _with_scales(path, tensors))
    to_llama_cpp(file)
    stand_in = partial(stand_in_template, file.architecture, file.config, prompts or Prompts())
    advice = {name: whole.get(f"general.sampling.{key}") for name, key in _SAMPLING_KEYS.items()}
    return Checkpoint(
        path=path,
        format="gguf",
        architecture=file.architecture,
        config=file.config,
        tensors=file.tensors,
        quantize="none",
        quant=named_quant(path) or commonest_encoding(tensors).removeprefix("OLLAMA-"),
        identity=files.identity((header.file for header in headers), quantize),
        sampling_defaults=usable_sampling(advice),
        load_tokenizer=partial(gguf_tokenizer, whole, file.architecture, stand_in),
        files=files,
    )


def commonest_encoding(tensors: Mapping[str, Tensor]) -> str:
    weights: Counter[str] = Counter()
    for tensor in tensors.values():
        weights[tensor.encoding.name] += math.prod(tensor.shape)
    return max(weights, key=weights.__getitem__, default="")


def _with_scales(path: Path, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """NVFP4 keeps a factor in a tensor of its own. Beside other types, that name is a weight."""
    result = dict(tensors)
    for name, tensor in tensors.items():
        if tensor.encoding.name == "NVFP4":
            module = name.removesuffix(".weight")
            result.pop(f"{module}.input_scale", None)  # for engines that round inputs to 4 bits
            if scale := result.pop(f"{module}.scale", None):
                check_factors(path, scale, tensor)
                result[name] = tensor.times(scale.floats)
    return result


def _check_place(shard: Config, number: int, count: int) -> None:
    says = shard.integer("split.no", default=0, least=0) + 1
    of = shard.integer("split.count", default=1, least=0) or 1
    if (says, of) != (number + 1, count):
        raise MagError(
            f"{shard.path} is shard {says} of {of}: its name must end in -{says:05}-of-{of:05}.gguf"
        )
