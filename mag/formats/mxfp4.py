"""Safetensors in MXFP4, as gpt-oss is published: a stack's codes and its scales lie apart."""

from __future__ import annotations

from collections.abc import Mapping

from mag.formats.config import Config
from mag.formats.encodings import BYTES, MXFP4_STREAM
from mag.formats.files import damaged, quoted
from mag.formats.tensor import Bytes, Tensor, interleaved

PACKED = {"U8": BYTES}  # `joined` leaves no tensor of this type
_CODE_BYTES = MXFP4_STREAM.weights // 2  # of a block


def is_quantised(config: Config) -> bool:
    return bool(config.get("quantization_config.quant_method") == "mxfp4")


def joined(config: Config, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Each NAME_blocks and NAME_scales as one tensor NAME, of [experts, rows, columns]."""
    result = dict(tensors)
    for name in [name.removesuffix("_blocks") for name in tensors if name.endswith("_blocks")]:
        codes, scales = result.pop(f"{name}_blocks"), result.pop(f"{name}_scales", None)
        fits = scales and len(scales.shape) == 3 and codes.shape == (*scales.shape, _CODE_BYTES)
        if not (scales and fits and codes.encoding is scales.encoding is BYTES):
            problem = f"the blocks and scales of {quoted(name)} do not fit each other"
            raise damaged(config.path.parent, problem)
        result[name] = _stack(name, codes, scales)
    for name, tensor in result.items():
        if tensor.encoding is BYTES:
            raise damaged(config.path.parent, f"tensor {quoted(name)} lacks its blocks")
    return result


def _stack(name: str, codes: Tensor, scales: Tensor) -> Tensor:
    def fetch(start: int, stop: int) -> Bytes:
        exponents = scales.fetch(start, stop)
        rows = codes.fetch(start, stop).reshape(*exponents.shape[:2], -1)
        return interleaved((rows, _CODE_BYTES), (exponents, 1))

    experts, rows, blocks = scales.shape
    return Tensor(name, (experts, rows, blocks * MXFP4_STREAM.weights), MXFP4_STREAM, fetch)
