"""Safetensors in FP8 and NVFP4, as transformers, compressed-tensors and ModelOpt write them.

A matrix and its scales are tensors apart. Here they become one, whose blocks end in their factor.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from mag.errors import MagError
from mag.formats.config import Config
from mag.formats.encodings import BYTES, E4M3, FP8, NVFP4_STREAM
from mag.formats.files import damaged, quoted
from mag.formats.tensor import Bytes, Floats, Tensor, check_factors, interleaved

PACKED = {"F8_E4M3": E4M3, "U8": BYTES}  # `joined` leaves them only in `_NGRAMS`
_NGRAMS = re.compile(r"\.ngram_embedding\.shard_\d+\.weight$")  # with one scale for all shards
_METHODS = {  # with the setting that names a method's form, and the forms that can be read
    "fp8": ("fmt", ("e4m3", None)),
    "compressed-tensors": (
        "format",
        ("float-quantized", "nvfp4-pack-quantized", "mixed-precision"),
    ),
    "modelopt": (
        "quant_algo",
        ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "NVFP4", "W4A16_NVFP4", "MIXED_PRECISION"),
    ),
}
# For rounding activations and the KV cache, which mag does in its own way or not at all.
_OF_ACTIVATIONS = re.compile(
    r"[._](input_scale|input_global_scale|activation_scale)$|\.[kv]_scale$"
)


def is_quantised(config: Config) -> bool:
    return str(config.get("quantization_config.quant_method")) in _METHODS


def check_form(config: Config) -> None:
    key, forms = _METHODS[config.text("quantization_config.quant_method")]
    if (form := config.get(f"quantization_config.{key}")) not in forms:
        raise _unsupported(config, f"is quantised as {quoted(form)}")
    for key in ("transform_config", "sparsity_config"):  # they change what the weights mean
        if config.get(f"quantization_config.{key}"):
            raise _unsupported(config, f"has a {key}")


def joined(config: Config, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    result = {name: one for name, one in tensors.items() if not _OF_ACTIVATIONS.search(name)}
    for name, codes in tensors.items():
        base = name.removesuffix("_packed")
        scale = next((n for n in (f"{base}_scale_inv", f"{base}_scale") if n in result), None)
        packed = name in result and codes.encoding in PACKED.values()
        if scale and packed and len(codes.shape) in (2, 3) and all(codes.shape):
            codes, scales = replace(result.pop(name), name=base), result.pop(scale)
            if codes.encoding is E4M3:
                result[base] = _fp8(config, codes, scales)
            else:
                result[base] = _nvfp4(config, codes, scales, result)
    for name, tensor in result.items():
        if tensor.encoding in PACKED.values() and not (
            tensor.encoding is E4M3 and _NGRAMS.search(name)
        ):
            raise damaged(config.path.parent, f"tensor {quoted(name)} lacks its codes or scales")
    return result


def _fp8(config: Config, codes: Tensor, scales: Tensor) -> Tensor:
    """The scales multiply, also those that are named `_inv`."""
    *stack, rows, columns = codes.shape
    if scales.encoding in PACKED.values() or columns % FP8.weights:
        raise _unsupported(config, f"holds {quoted(codes.name)} in an unknown form of FP8")
    height, width = _block(config, codes, scales)
    grid = -1, -(-rows // height), -(-columns // width)
    across = np.arange(0, columns, FP8.weights) // width

    def fetch(start: int, stop: int) -> Bytes:
        own, down = codes.fetch(start, stop), np.arange(rows) // height
        factors = np.broadcast_to(scales.floats().reshape(grid), (*(stack or [1]), *grid[1:]))
        factors = factors[start:stop, down] if stack else factors[0, down[start:stop]]
        each = np.ascontiguousarray(factors[..., across], "<f4")
        return interleaved((own, FP8.weights), (each.view(np.uint8), 4))

    return Tensor(codes.name, codes.shape, FP8, fetch)


def _block(config: Config, codes: Tensor, scales: Tensor) -> tuple[int, int]:
    """The rows and columns that share a scale: a block that the settings name, a row, or all."""
    *stack, rows, columns = codes.shape
    groups = config.get("quantization_config.config_groups")
    named = [config.get("quantization_config.weight_block_size")]
    for group in groups.values() if isinstance(groups, dict) else ():
        match group:
            case {"weights": {"block_structure": block}}:
                named.append(block)
    for block in named:
        match block:
            case [int(height), int(width)] if min(height, width) > 0 and width % FP8.weights == 0:
                if scales.shape == (*stack, -(-rows // height), -(-columns // width)):
                    return height, width
    if scales.shape in ((*stack, rows), (*stack, rows, 1)):
        return 1, columns
    if scales.shape in ((1,), (*stack,), (*stack, 1), (*stack, 1, 1)):
        return rows, columns
    raise damaged(config.path.parent, f"the scales of {quoted(codes.name)} do not fit it")


def _nvfp4(config: Config, codes: Tensor, scales: Tensor, others: dict[str, Tensor]) -> Tensor:
    """It takes its further factor out of `others`. ModelOpt's multiplies, and the other divides."""
    times, over = (others.pop(codes.name + end, None) for end in ("_scale_2", "_global_scale"))
    factors, (*rows, groups), size = times or over, scales.shape, NVFP4_STREAM.weights // 2
    fits = scales.encoding is E4M3 and codes.shape == (*rows, groups * size)
    if not (fits and factors) or (times and over):
        raise _unsupported(config, f"holds {quoted(codes.name)} in an unknown form of 4 bits")

    def fetch(start: int, stop: int) -> Bytes:
        return interleaved((codes.fetch(start, stop), size), (scales.fetch(start, stop), 1))

    def factor() -> Floats:
        with np.errstate(divide="ignore"):  # an infinite scale is refused when it is read
            return factors.floats() if times else 1 / factors.floats()

    tensor = Tensor(codes.name, (*rows, groups * NVFP4_STREAM.weights), NVFP4_STREAM, fetch)
    check_factors(config.path.parent, factors, tensor)
    return tensor.times(factor)


def _unsupported(config: Config, problem: str) -> MagError:
    return MagError(
        f"{config.path.parent} {problem}, which is not supported: use the model's FP8, NVFP4, "
        "16-bit, GGUF or MLX release"
    )
