"""MLX's safetensors, made to look like the Hugging Face checkpoint that they were converted from.

One thing still differs: experts are stacked but not fused, as `experts.{gate,up,down}_proj.weight`.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from mag.errors import MagError
from mag.formats.config import Config
from mag.formats.encodings import BYTES, ENCODINGS, MXFP4_STREAM, NVFP4_STREAM, Affine, Encoding
from mag.formats.files import damaged, quoted
from mag.formats.tensor import Bytes, Tensor, check_factors, interleaved
from mag.kernels.ir import weights as layouts
from mag.kernels.ir.weights import Layout

PACKED = {  # the types of codes and of 8-bit scales. `joined` leaves no tensor of them
    "U32": Encoding("U32", Layout("u32", 32), 1, 4),
    "U8": BYTES,
}
_AFFINE_LAYOUTS = {  # by bits
    **dict.fromkeys((2, 3, 4), layouts.Q4_MIN),
    5: layouts.Q5_MIN,
    6: layouts.Q6_MIN,
    8: layouts.Q8_MIN,
}
_FLOAT4 = {  # by the bytes of codes for each scale
    16: MXFP4_STREAM,
    8: NVFP4_STREAM,
}
_MODES = ("affine", "mxfp4", "nvfp4")
_NVFP4_RANGE = 6 * 448  # the largest code times the largest scale

_TEXT_ROOT = "language_model."
_SPELLINGS = (
    (r"^language_model\.model\.", "model.language_model."),
    (r"^language_model\.", ""),
    (r"\.block_sparse_moe\.switch_mlp\.down_proj\.", ".block_sparse_moe.output_linear."),
    (r"\.switch_mlp\.fc1\.", ".experts.up_proj."),
    (r"\.switch_mlp\.fc2\.", ".experts.down_proj."),
    (r"\.(switch_mlp|experts\.switch_glu)\.", ".experts."),
    (r"\.feed_forward\.gate_proj\.", ".feed_forward.w1."),
    (r"\.feed_forward\.down_proj\.", ".feed_forward.w2."),
    (r"\.feed_forward\.up_proj\.", ".feed_forward.w3."),
)
_CONV = ("conv1d.weight", "conv.conv.weight")
_OFFSET_NORM = re.compile(r"(_layernorm|model\.norm|\.[qk]_norm)\.weight$")


def is_quantised(config: Config) -> bool:
    return isinstance(config.get("quantization"), dict)


def check_modes(config: Config) -> None:
    """The model's, and those of the modules that override it."""
    settings = config.get("quantization")
    for group in (settings, *settings.values()):
        if isinstance(group, dict) and (mode := group.get("mode", "affine")) not in _MODES:
            raise _unsupported(config, f"is quantised in MLX's mode {quoted(mode)}")


def joined(config: Config, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Each quantised module's codes, scales and biases as one tensor of blocks."""
    result = dict(tensors)
    for name, codes in tensors.items():
        module = name.removesuffix(".weight")
        if codes.encoding is PACKED["U32"] and (scales := result.pop(f"{module}.scales", None)):
            tensor = _blocks(config, module, codes, scales, result.pop(f"{module}.biases", None))
            if tensor.encoding.layout is layouts.NVFP4 and f"{module}.global_scale" in result:
                tensor = _with_peaks(config, tensor, result.pop(f"{module}.global_scale"))
            result[name] = tensor
    for name, tensor in result.items():
        if tensor.encoding in PACKED.values():
            raise damaged(config.path.parent, f"tensor {quoted(name)} lacks its codes or scales")
    return result


def respelled(config: Config, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """What lies beside a `language_model` is for vision or sound, and is left out."""
    root = _TEXT_ROOT if any(name.startswith(_TEXT_ROOT) for name in tensors) else ""
    offset_norms = config.text("model_type").startswith("qwen3_5") and any(
        map(_turned, tensors.values())
    )
    result = {}
    for name, tensor in tensors.items():
        if not name.startswith(root):
            continue
        if _turned(tensor):
            tensor = _turned_back(tensor)
        elif offset_norms and _OFFSET_NORM.search(name) and len(tensor.shape) == 1:
            tensor = _less_one(tensor)
        for pattern, spelling in _SPELLINGS:
            name = re.sub(pattern, spelling, name)
        result[name] = tensor
    return result


def _blocks(
    config: Config, module: str, codes: Tensor, scales: Tensor, biases: Tensor | None
) -> Tensor:
    *rows, groups = scales.shape
    size = 4 * codes.shape[-1] // max(groups, 1)  # bytes of codes for each scale
    affine = scales.encoding.name in ENCODINGS
    matched = biases is not None and (biases.shape, biases.encoding) == (
        scales.shape,
        scales.encoding,
    )
    if not (rows and size) or codes.shape != (*rows, groups * size / 4) or affine != matched:
        problem = f"the codes, scales and biases of {quoted(module)} do not fit each other"
        raise damaged(config.path.parent, problem)
    if affine:
        encoding: Encoding = _affine(config, module, size, scales.encoding)
    elif size in _FLOAT4 and scales.encoding is PACKED["U8"] and not biases:
        encoding = _FLOAT4[size]
    else:
        raise _unsupported(config, f"holds {quoted(module)} in an unknown mode of MLX's")
    fields = [(codes, size), *((t, t.encoding.size) for t in (scales, biases) if t)]

    def fetch(start: int, stop: int) -> Bytes:
        return interleaved(*((field.fetch(start, stop), each) for field, each in fields))

    return Tensor(codes.name, (*rows, groups * encoding.weights), encoding, fetch)


def _affine(config: Config, module: str, size: int, numbers: Encoding) -> Affine:
    """Some converters do not list a module whose bits differ, so those follow from its shape."""
    group = config.integer("quantization.group_size")
    if isinstance(own := config.get(f"quantization.{module}"), dict):
        group = Config(config.path, own).integer("group_size", default=group)
    bits, spare = divmod(8 * size, group)
    if spare or bits not in _AFFINE_LAYOUTS or group % _AFFINE_LAYOUTS[bits].group:
        problem = f"holds {quoted(module)} in {8 * size / group:g} bits with groups of {group}"
        raise _unsupported(config, problem)
    block = size + 2 * numbers.size
    layout = _AFFINE_LAYOUTS[bits]
    return Affine(f"MLX-{bits}bit", layout, group, block, bits=bits, numbers=numbers.layout)


def _with_peaks(config: Config, tensor: Tensor, peaks: Tensor) -> Tensor:
    """`peaks` has each matrix's largest magnitude."""
    check_factors(config.path.parent, peaks, tensor)
    return tensor.times(lambda: peaks.floats() / _NVFP4_RANGE)


def _turned(tensor: Tensor) -> bool:
    """MLX holds a convolution as [channels, taps, 1]."""
    return tensor.name.endswith(_CONV) and tensor.shape[2:] == (1,)


def _turned_back(conv: Tensor) -> Tensor:
    channels, taps, _ = conv.shape

    def fetch(start: int, stop: int) -> Bytes:
        rows = conv.fetch(start, stop)
        return rows.reshape(len(rows), 1, -1)

    return replace(conv, shape=(channels, 1, taps), fetch=fetch)


def _less_one(norm: Tensor) -> Tensor:
    """Qwen3.5's norms multiply by 1 + w, and MLX stores the sum."""

    def fetch(start: int, stop: int) -> Bytes:
        return (norm.floats() - 1).view(np.uint8)[None][start:stop]

    return replace(norm, encoding=ENCODINGS["F32"], fetch=fetch)


def _unsupported(config: Config, problem: str) -> MagError:
    return MagError(
        f"{config.path.parent} {problem}, which is not supported: use an MLX release in one of "
        f"the modes {', '.join(_MODES)}, or the model's 16-bit or GGUF release"
    )
