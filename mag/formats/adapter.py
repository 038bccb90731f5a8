"""A LoRA adapter's files: a PEFT folder, or a GGUF file from llama.cpp's converter."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from mag.errors import MagError, quoted
from mag.formats.config import Config
from mag.formats.encodings import ENCODINGS, FLOAT_NAMES
from mag.formats.files import damaged, open_file, read_object
from mag.formats.gguf_header import read_header
from mag.formats.hf_checkpoint import read_safetensors
from mag.formats.origin import Format
from mag.formats.tensor import Tensor
from mag.formats.versions import FileSet

PEFT_CONFIG, _PEFT_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_FACTOR = {
    "hf": re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])\.weight"),
    "gguf": re.compile(r"(.+)\.weight\.lora_([ab])"),
}
# Settings that are read, that only training reads, or whose effect shows in the tensors. Any other
# that is set may ask for a variant, such as DoRA, whose result would differ.
_KNOWN = re.compile(
    r"r|lora_(alpha|dropout)|use_rslora|(rank|alpha|layers)_pattern|peft_(type|version)|task_type"
    r"|(target|exclude)_modules|target_parameters|layers_to_transform|modules_to_save|bias"
    r"|fan_in_fan_out|init_lora_weights|inference_mode|auto_mapping|base_model_name_or_path"
    r"|revision|megatron_\w+|qalora_group_size|(eva|runtime)_config|ensure_weight_tying"
)
_MERGE = "merge the adapter into its base, and serve that"
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")  # the others change the base too


class Factors(NamedTuple):
    """An adapter adds `scale * b @ a` to a matrix."""

    a: Tensor
    b: Tensor
    scale: float


@dataclass(frozen=True, eq=False)
class AdapterFiles:
    """One version of an adapter's files. Opening them reads their headers only."""

    path: Path
    format: Format
    architecture: str | None  # of its base, which only GGUF states
    factors: Mapping[str, Factors] = field(repr=False)  # by the matrix's name, without `.weight`
    identity: str
    files: FileSet = field(repr=False)


def open_adapter(path: Path) -> AdapterFiles:
    try:
        if path.name in (PEFT_CONFIG, _PEFT_WEIGHTS) and path.exists():
            return _open_peft(path.parent)
        return _open_peft(path) if path.is_dir() else _open_gguf(path)
    except OSError as error:
        raise MagError(f"cannot read {error.filename or path}: {error.strerror}") from error


def _open_peft(folder: Path) -> AdapterFiles:
    files = FileSet()
    if not files.has(folder / PEFT_CONFIG):
        raise MagError(f"{folder} has no {PEFT_CONFIG}: name a PEFT folder or a .gguf file")
    if not files.has(folder / _PEFT_WEIGHTS):
        raise MagError(f"{folder} has no {_PEFT_WEIGHTS}: save the adapter as safetensors")
    config = Config(folder / PEFT_CONFIG, read_object(folder / PEFT_CONFIG, files))
    config.expect("peft_type", "LORA")
    config.expect("bias", "none")
    config.expect("init_lora_weights", *_PLAIN_STARTS)
    for key, value in config.values.items():
        if value and not _KNOWN.fullmatch(key):
            raise MagError(f"{config.path} sets {quoted(key)}, which is not supported: {_MERGE}")

    def scale(module: str, rank: int) -> float:
        return _alpha(config, module) / (math.sqrt(rank) if config.get("use_rslora") else rank)

    file = open_file(folder / _PEFT_WEIGHTS, files)
    tensors, _ = read_safetensors(file, {name: ENCODINGS[name] for name in FLOAT_NAMES})
    identity = files.identity([file])
    return AdapterFiles(folder, "hf", None, _paired(folder, "hf", tensors, scale), identity, files)


def _alpha(config: Config, module: str) -> float:
    patterns = config.get("alpha_pattern") or {}
    if not isinstance(patterns, dict):
        raise damaged(config.path, "its alpha_pattern is not an object")
    for pattern in patterns:
        try:
            if re.fullmatch(rf"(.*\.)?({pattern})", module):
                return Config(config.path, patterns).number(pattern)
        except re.error:
            raise damaged(config.path, f"{quoted(pattern)} is no regular expression") from None
    return config.number("lora_alpha")


def _open_gguf(path: Path) -> AdapterFiles:
    files = FileSet()
    header = read_header(path, files)
    config = Config(path, header.metadata)
    if config.get("adapter.type") != "lora":
        raise MagError(f"{path} is no LoRA adapter: llama.cpp's convert_lora_to_gguf.py makes one")
    if config.get("adapter.alora.invocation_tokens") is not None:
        raise MagError(f"{path} is an activated LoRA, which is not supported")
    alpha = config.number("adapter.lora.alpha") if config.get("adapter.lora.alpha") else None
    factors = _paired(path, "gguf", header.tensors, lambda _, rank: (alpha or rank) / rank)
    identity = files.identity([header.file])
    return AdapterFiles(path, "gguf", config.text("general.architecture"), factors, identity, files)


def _paired(
    path: Path, format: Format, tensors: Mapping[str, Tensor], scale: Callable[[str, int], float]
) -> dict[str, Factors]:
    halves: dict[str, dict[str, Tensor]] = {}
    for name, tensor in tensors.items():
        if not (match := _FACTOR[format].fullmatch(name)):
            raise MagError(f"{path} holds tensor {quoted(name)}, which is no LoRA factor: {_MERGE}")
        halves.setdefault(match[1], {})[match[2].lower()] = tensor
    if not halves:
        raise MagError(f"{path} holds no tensors")
    factors = {}
    for module, pair in halves.items():
        a, b = pair.get("a"), pair.get("b")
        if not (a and b and len(a.shape) == len(b.shape) > 1 and all(a.shape + b.shape)):
            raise damaged(path, f"it lacks one of the two matrices for {quoted(module)}")
        if a.shape[-2] != b.shape[-1]:
            raise damaged(path, f"its two matrices for {quoted(module)} differ in rank")
        factors[module] = Factors(a, b, scale(module, b.shape[-1]))
    return factors
