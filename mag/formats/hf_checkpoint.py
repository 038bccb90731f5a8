"""A Hugging Face folder as a checkpoint: config.json, and safetensors in one file or in shards.

The `safetensors` package hands out tensors but not where they lie, so the header is read here.
"""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from mag.errors import MagError
from mag.formats import fp8, mlx, mxfp4
from mag.formats.checkpoint import Checkpoint, Quantize, usable_sampling
from mag.formats.config import Config
from mag.formats.encodings import ENCODINGS, FLOAT_NAMES, INT64, Encoding
from mag.formats.files import damaged, open_file, parse_object, quoted, read_object
from mag.formats.gguf_checkpoint import commonest_encoding
from mag.formats.hf_tokenizer import TOKENIZER_FILES, hf_tokenizer
from mag.formats.sentence_modules import SETTINGS_FILES, read_modules, read_settings
from mag.formats.tensor import Tensor
from mag.formats.versions import FileSet, OpenFile

INDEX = "model.safetensors.index.json"
_SINGLE = "model.safetensors"
_SHARD = re.compile(r"(?P<stem>model.*)-(?P<number>\d{1,6})-of-(?P<count>\d{1,6})\.safetensors")
_FLOATS = {name: ENCODINGS[name] for name in FLOAT_NAMES}
_LARGEST_HEADER = 100_000_000  # bytes; the format's own limit
_INTEGERS = re.compile(r"\.(layer_multipliers|ngram_heads_(offsets|vocab_sizes)|position_ids)$")


def read_config(folder: Path, files: FileSet | None = None) -> Config:
    """config.json, with the text model's settings brought to the top."""
    path, files = folder / "config.json", files or FileSet()
    if not files.has(path):
        raise MagError(f"{folder} has no config.json: name a model's folder or a .gguf file")
    values = read_object(path, files)
    if isinstance(text := values.pop("text_config", None), dict):
        # The head belongs to the whole model, whatever its text model would do alone.
        kept = {key: values[key] for key in ("tie_word_embeddings",) if values.get(key) is False}
        values = values | text | kept | {"model_type": values.get("model_type")}
    nested = {
        f"{key}.{inner}": value
        for key, group in values.items()
        if isinstance(group, dict)
        for inner, value in group.items()
    }
    return Config(path, values | nested)


def weight_files(
    folder: Path, files: FileSet | None = None, *, offered: Collection[str] | None = None
) -> list[Path]:
    """The files that should hold the weights, whether they are there or not.

    `offered` names a repository's files, for a folder that has yet to get them. Converters often
    leave their source's index beside shards of their own, so one that names no file is passed over.
    """
    files = files or FileSet()
    if offered is None:
        if files.has(folder / _SINGLE):
            return [folder / _SINGLE]
        offered = {path.name for path in folder.glob("*") if path.exists()}
    indexed = _indexed(folder, files) if _SINGLE not in offered else [_SINGLE]
    if not any(name in offered for name in indexed):
        indexed = _only_set_of_shards(folder, offered) or indexed or [_SINGLE]
    return [folder / name for name in indexed]


def _indexed(folder: Path, files: FileSet) -> list[str]:
    if not files.has(folder / INDEX):
        return []
    places = read_object(folder / INDEX, files).get("weight_map")
    if not places or not isinstance(places, dict):
        raise damaged(folder / INDEX, "it has no weight_map")
    for name in places.values():
        if not isinstance(name, str) or Path(name).name != name or not name.isprintable():
            raise damaged(folder / INDEX, f"{quoted(name)} is not the name of a file beside it")
    return sorted(set(places.values()))


def _only_set_of_shards(folder: Path, names: Collection[str]) -> list[str]:
    """Nothing unless it is whole. Some publishers count from 0."""
    shards = [match for name in sorted(names) if (match := _SHARD.fullmatch(name))]
    if len(sets := {(shard["stem"], int(shard["count"])) for shard in shards}) > 1:
        raise MagError(
            f"{folder} holds several sets of shards, and no {INDEX} that names one: "
            "keep only the set that goes with its config.json"
        )
    numbers = {int(shard["number"]) for shard in shards} - {0}
    whole = any(len(numbers) == count == max(numbers, default=0) for _, count in sets)
    return [shard[0] for shard in shards] if whole else []


def check_quantisation(config: Config) -> None:
    """Of quantised safetensors, those of MLX and those in FP8, NVFP4 and MXFP4 can be read."""
    if mlx.is_quantised(config):
        mlx.check_modes(config)
    elif fp8.is_quantised(config):
        fp8.check_form(config)
    elif config.get("quantization_config") and not mxfp4.is_quantised(config):
        method = config.get("quantization_config.quant_method") or "an unnamed method"
        raise MagError(
            f"{config.path.parent} is quantised with {quoted(method)}, which is not supported: "
            "use the model's FP8, NVFP4, 16-bit, GGUF or MLX release"
        )


def open_folder(folder: Path, quantize: Quantize) -> Checkpoint:
    files, opened = FileSet(), []
    config = read_config(folder, files)
    check_quantisation(config)
    tensors: dict[str, Tensor] = {}
    form = next((form for form in (mlx, fp8, mxfp4) if form.is_quantised(config)), None)
    from_mlx, types = form is mlx, _FLOATS | (form.PACKED if form else {})
    for path in weight_files(folder, files):
        if not path.exists():
            raise MagError(f"{path} is missing: the weights must be there, as safetensors")
        opened.append(file := open_file(path, files))
        found, writer = read_safetensors(file, types)
        from_mlx |= writer == "mlx"
        if repeated := tensors.keys() & found:
            raise damaged(path, f"another shard also holds tensor {quoted(min(repeated))}")
        tensors |= found
    if form:
        tensors, quantize = form.joined(config, tensors), "none" if form is mlx else quantize
    if from_mlx:
        tensors = mlx.respelled(config, tensors)
    generation = read_object(folder / "generation_config.json", files)
    greedy = {"temperature": 0} if generation.get("do_sample") is False else {}
    for name in (*TOKENIZER_FILES, *SETTINGS_FILES):  # read later, as they are now
        files.has(folder / name)
    modules = read_modules(folder, files)
    for number, module in enumerate(modules):
        if module.kind == "Dense" and files.has(path := module.folder / "model.safetensors"):
            opened.append(file := open_file(path, files))
            modules[number] = replace(module, tensors=read_safetensors(file, _FLOATS)[0])
    coded = {name: one for name, one in tensors.items() if one.encoding.layout.quantised}
    quant = commonest_encoding(tensors) if quantize == "none" else quantize
    if coded and form is not mlx:
        quant = commonest_encoding(coded).removeprefix("MLX-")
    return Checkpoint(
        path=folder,
        format="hf",
        architecture=config.text("model_type"),
        config=config,
        tensors=tensors,
        quantize=quantize,
        quant=quant,
        identity=files.identity(opened, quantize),
        sampling_defaults=usable_sampling(generation | greedy),
        load_tokenizer=partial(hf_tokenizer, folder.absolute(), files, config, generation),
        files=files,
        modules=tuple(modules),
        module_settings=partial(read_settings, folder, files),
    )


def read_safetensors(
    file: OpenFile, types: Mapping[str, Encoding]
) -> tuple[dict[str, Tensor], object]:
    """Its tensors, and the framework that says it wrote them."""
    path = file.path
    base = 8 + int.from_bytes(file.read(0, 8), "little")
    if base > min(file.size, _LARGEST_HEADER):
        raise damaged(path, f"it declares a header of {base:,} bytes in a file of {file.size:,}")
    entries = parse_object(path, file.read(8, base - 8))
    metadata = entries.pop("__metadata__", None)
    tensors = {}
    for name, entry in entries.items():
        if not _well_formed(entry):
            raise damaged(path, f"its entry for tensor {quoted(name)} is malformed")
        known = {"I64": INT64} if _INTEGERS.search(name) else types
        if str(entry.get("dtype")) not in known:
            raise MagError(
                f"{path} holds tensor {quoted(name)} of type {quoted(entry.get('dtype'))}, which "
                "is not supported: use the model's 16-bit, GGUF or MLX release"
            )
        encoding, shape = known[entry["dtype"]], tuple(entry["shape"]) or (1,)
        start, stop = entry["data_offsets"]
        if stop - start != math.prod(shape) * encoding.size:
            raise damaged(path, f"the size of tensor {quoted(name)} does not fit its shape")
        if base + stop > file.size:
            problem = f"it is cut short at {file.size:,} bytes, within tensor {quoted(name)}"
            raise damaged(path, problem)
        tensors[name] = Tensor.stored(name, shape, encoding, file, base + start)
    return tensors, metadata.get("format") if isinstance(metadata, dict) else None


def _well_formed(entry: Any) -> bool:
    if not isinstance(entry, Mapping):
        return False
    shape, offsets = entry.get("shape"), entry.get("data_offsets")
    if not (isinstance(shape, list) and isinstance(offsets, list)):
        return False
    sizes = shape + offsets
    return len(offsets) == 2 and len(shape) <= 8 and all(type(n) is int and n >= 0 for n in sizes)
