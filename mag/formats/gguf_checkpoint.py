"""A GGUF file, or the shards of a split one, as a checkpoint."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from mag.errors import MagError
from mag.formats.checkpoint import Checkpoint, Quantize, usable_sampling
from mag.formats.config import Config
from mag.formats.files import damaged, quoted
from mag.formats.gguf_header import Strings, read_header
from mag.formats.gguf_tokenizer import gguf_tokenizer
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
    return SHARD.sub("", path.name).removesuffix(".gguf")


def named_quant(path: Path) -> str | None:
    """The label that a file's name ends in, such as "UD-Q4_K_XL"."""
    match = _QUANT.search(model_name(path))
    return match[1].upper() if match else None


def open_gguf(path: Path, quantize: Quantize) -> Checkpoint:
    paths = shard_paths(path)
    for shard in paths:
        if len(paths) > 1 and not shard.exists():
            raise MagError(f"{shard} is missing: a split model needs all {len(paths)} shards")
    files = FileSet()
    headers = [read_header(shard, files) for shard in paths]
    tensors: dict[str, Tensor] = {}
    for number, (shard, header) in enumerate(zip(paths, headers, strict=True)):
        _check_place(Config(shard, header.metadata), number, len(paths))
        if repeated := tensors.keys() & header.tensors:
            raise damaged(shard, f"another shard also holds tensor {quoted(min(repeated))}")
        tensors |= header.tensors
    whole = Config(paths[0], headers[0].metadata)
    if whole.integer("split.tensors.count", default=len(tensors), least=0) != len(tensors):
        raise damaged(paths[0], "its shards do not hold the number of tensors that it declares")

    architecture = whole.text("general.architecture")
    settings = {key.removeprefix(f"{architecture}."): value for key, value in whole.values.items()}
    if isinstance(tokens := whole.get("tokenizer.ggml.tokens"), Strings):
        settings["vocab_size"] = len(tokens)
    advice = {name: whole.get(f"general.sampling.{key}") for name, key in _SAMPLING_KEYS.items()}
    return Checkpoint(
        path=paths[0],
        format="gguf",
        architecture=architecture,
        config=Config(paths[0], settings),
        tensors=_with_scales(paths[0], tensors),
        quantize="none",
        quant=named_quant(path) or commonest_encoding(tensors),
        identity=files.identity((header.file for header in headers), quantize),
        sampling_defaults=usable_sampling(advice),
        load_tokenizer=partial(gguf_tokenizer, whole),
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
