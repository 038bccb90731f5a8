"""Gemma 4's two vision encoders. Both fill a budget of tokens, and keep the image's shape."""

from __future__ import annotations

import math
from functools import partial
from typing import TYPE_CHECKING, Literal

import numpy as np

from mag.formats import Checkpoint
from mag.kernels.ir.control import WHOLE_IMAGE_TOKENS
from mag.kernels.ir.graph import Graph
from mag.kernels.ir.ops.base import ImageMode
from mag.models.vision.encoder import Encoding, Pixels, Size, VisionEncoder
from mag.models.vision.tower import BICUBIC, Tower

if TYPE_CHECKING:
    from PIL.Image import Image
    from torch import Tensor

    from mag.models.vision.layers import Heads, Layers

_LAYER = "vision_tower.encoder.layers.{}"
_MATRICES = {
    **{f"attn_{name}": f"self_attn.{name}_proj" for name in "qkv"},
    "attn_out": "self_attn.o_proj",
    **{f"ffn_{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")},
}
_NORMS = {
    "ln1": "input_layernorm",
    "attn_post_norm": "post_attention_layernorm",
    "ln2": "pre_feedforward_layernorm",
    "ffn_post_norm": "post_feedforward_layernorm",
}
NAMES = {
    "v.patch_embd": "vision_tower.patch_embedder.input_proj",
    "v.position_embd.weight": "vision_tower.patch_embedder.position_embedding_table",
    **{f"v.blk.{{}}.{n}": f"{_LAYER}.{own}" for n, own in (_NORMS | _MATRICES).items()},
    **{f"v.blk.{{}}.{n}.weight": f"{_LAYER}.{own}.linear.weight" for n, own in _MATRICES.items()},
    **{f"v.blk.{{}}.attn_{n}_norm": f"{_LAYER}.self_attn.{n}_norm" for n in "qk"},
    **{f"v.std_{name}": f"vision_tower.std_{name}" for name in ("bias", "scale")},
    "mm.input_projection": "embed_vision.embedding_projection",
}
UNIFIED_NAMES = {  # as published, and as transformers holds them
    name: f"vision_embedder.{own} embed_vision.{own}"
    for name, own in {
        "v.patch_norm.1": "patch_ln1",
        "v.patch_embd": "patch_dense",
        "v.patch_norm.2": "patch_ln2",
        "v.position_embd.weight": "pos_embedding",
        "v.patch_norm.3": "pos_norm",
    }.items()
} | {
    "mm.input_projection": "embed_vision.embedding_projection "
    "embed_vision.multimodal_embedder.embedding_projection"
}
_OPENER, _CLOSER = "<|image>", "<image|>"
_LIMITS = ("input_min", "input_max", "output_min", "output_max")
_ROPE_BASE, _LAYER_NORM_EPS = 100.0, 1e-5


class _Gemma(VisionEncoder):
    placeholder = inline = "<|image|>"
    _bidirectional: Literal["windowed", "all"] = "windowed"

    def __init__(self, tower: Tower, text: Checkpoint, graph: Graph) -> None:
        super().__init__(tower, text, graph)
        self._patch = tower.integer("patch_size", "patch_size")
        self._pool = tower.integer("projector.scale_factor", "pooling_kernel_size", default=3)
        self._eps = tower.epsilon("rms_norm_eps")
        tower.expect_processing(BICUBIC)
        if tower.processor.get("do_normalize"):
            tower.processor.expect("image_mean", [0, 0, 0])
            tower.processor.expect("image_std", [1, 1, 1])
        self._budget = tower.processor.integer("max_soft_tokens", default=280)
        if self._budget > WHOLE_IMAGE_TOKENS:
            raise tower.error(f"gives an image over {WHOLE_IMAGE_TOKENS} tokens")
        if tower.gguf:  # it does not say, but the published models with such inputs are causal
            whole = not text.config.get("embedding_length_per_layer_input")
        else:
            whole = text.config.get("use_bidirectional_attention") == "vision"
        self.mode = ImageMode(bidirectional=self._bidirectional if whole else None)

    @property
    def token(self) -> int:
        """It picks the rows of the per-layer inputs."""
        return self._token("<pad>")

    def grid(self, size: Size) -> Size:
        side = self._patch * self._pool
        factor = math.sqrt(self._budget * side**2 / (size.width * size.height))
        columns, rows = (math.floor(factor * n / side) for n in size)
        if not rows:
            return Size(min(size.width // size.height, self._budget), 1)
        if not columns:
            return Size(1, min(size.height // size.width, self._budget))
        return Size(columns, rows)

    def layout(self, size: Size) -> list[str | int]:
        return [_OPENER, math.prod(self.grid(size)), _CLOSER]

    def resized(self, image: Image) -> Pixels:
        (columns, rows), side = self.grid(Size(*image.size)), self._patch * self._pool
        return np.asarray(image.resize((columns * side, rows * side), BICUBIC))[None]

    def _flat(self, patches: Tensor) -> Tensor:
        """In safetensors, a patch's colours come last."""
        return (patches if self.tower.gguf else patches.movedim(2, -1)).flatten(2).flatten(0, 1)

    def _projected(self, nn: Layers, x: Tensor) -> Tensor:
        return nn.linear(nn.rms_norm(x, None, self._eps), "mm.input_projection")

    def _take_positions(self, width: int, least: int, axis: int = 0) -> None:
        """A table for columns and one for rows, side by side along `axis`."""
        stored = self.tower.shape_of("v.position_embd.weight") or ()
        places = max(stored[1 - axis] if len(stored) == 3 else 0, least)
        self.tower.take("v.position_embd.weight", *((places, 2) if axis else (2, places)), width)


class Gemma4Vision(_Gemma):
    """A transformer of Gemma's own layers, with RoPE by column and row, pooled in squares."""

    def __init__(self, tower: Tower, text: Checkpoint, graph: Graph) -> None:
        super().__init__(tower, text, graph)
        tower.names = NAMES
        tower.expect("hidden_activation", "gelu_pytorch_tanh")
        tower.expect(
            "rope_parameters",
            *({"rope_type": kind, "rope_theta": _ROPE_BASE} for kind in ("axial", "default")),
        )
        self._layers = tower.integer("block_count", "num_hidden_layers")
        self._inner = tower.integer("embedding_length", "hidden_size")
        self._heads = tower.heads("num_attention_heads", self._inner, rotary=True)
        self._take_tensors()
        self._check(_OPENER, _CLOSER, "<pad>")

    def working_numbers(self, size: Size) -> int:
        return self._budget * self._pool**2 * (4 * self._inner + 3 * self._patch**2)

    def encode(self, nn: Layers, pixels: Pixels) -> Encoding:
        from mag.models.vision.layers import in_squares

        patches = nn.patches(pixels[0], self._patch, [0.5] * 3, [0.5] * 3)
        rows, columns = patches.shape[:2]
        x = yield from nn.by_slices(self._flat(patches), partial(nn.linear, module="v.patch_embd"))
        x += _positions(nn["v.position_embd.weight"], rows, columns)
        by_row, by_column = nn.angles(rows, columns, self._inner // self._heads // 4, _ROPE_BASE)
        for layer in (f"v.blk.{index}" for index in range(self._layers)):
            project = partial(self._project, nn, layer, (by_column, by_row))
            yield from nn.block(x, project, partial(self._finish, nn, layer), scale=1.0)
        x = in_squares(x, columns, self._pool).mean(1) * self._inner**0.5
        if "v.std_bias" in nn:
            x = (x - nn["v.std_bias"]) * nn["v.std_scale"]
        return (yield from nn.by_slices(x, partial(self._projected, nn)))

    def _project(
        self, nn: Layers, layer: str, angles: tuple[Tensor, Tensor], x: Tensor, rows: slice
    ) -> Heads:
        import torch

        from mag.models.vision.layers import rotated

        def heads(name: str) -> Tensor:
            own = nn.linear(h, f"{layer}.attn_{name}").unflatten(-1, (self._heads, -1))
            if name == "v":
                return nn.rms_norm(own, None, self._eps)
            halves = nn.rms_norm(own, f"{layer}.attn_{name}_norm", self._eps).chunk(2, -1)
            return torch.cat([rotated(a, b[rows]) for a, b in zip(halves, angles, strict=True)], -1)

        h = nn.rms_norm(x, f"{layer}.ln1", self._eps)
        return heads("q"), heads("k"), heads("v")

    def _finish(self, nn: Layers, layer: str, x: Tensor, mixed: Tensor) -> Tensor:
        from torch.nn.functional import gelu

        y = nn.linear(mixed, f"{layer}.attn_out")
        x = x + nn.rms_norm(y, f"{layer}.attn_post_norm", self._eps)
        h = nn.rms_norm(x, f"{layer}.ln2", self._eps)
        h = gelu(nn.linear(h, f"{layer}.ffn_gate"), approximate="tanh") * nn.linear(
            h, f"{layer}.ffn_up"
        )
        y = nn.linear(h, f"{layer}.ffn_down")
        return x + nn.rms_norm(y, f"{layer}.ffn_post_norm", self._eps)

    def _take_tensors(self) -> None:
        t, inner, patch = self.tower, self._inner, self._patch
        wide = t.integer("feed_forward_length", "intermediate_size")
        t.take("v.patch_embd.weight", inner, *((3, patch, patch) if t.gguf else (3 * patch**2,)))
        self._take_positions(inner, self._budget * self._pool)
        for layer in (f"v.blk.{index}" for index in range(self._layers)):
            for name in _NORMS:
                t.take(f"{layer}.{name}.weight", inner)
            for name in "qk":
                t.take(f"{layer}.attn_{name}_norm.weight", inner // self._heads)
            for name in _MATRICES:
                rows = wide if name in ("ffn_gate", "ffn_up") else inner
                t.take(f"{layer}.{name}.weight", rows, wide if name == "ffn_down" else inner)
                for limit in _LIMITS if t.shape_of(f"{layer}.{name}.input_min") else ():
                    t.take(f"{layer}.{name}.{limit}", 1)
        for name in ("v.std_bias", "v.std_scale") if t.shape_of("v.std_bias") else ():
            t.take(name, inner)
        t.take("mm.input_projection.weight", self.width, inner)


class Gemma4Unified(_Gemma):
    """No transformer: each token is a projection of its own pixels, and of its place."""

    _bidirectional = "all"  # as transformers has it. llama.cpp keeps the global layers causal

    def __init__(self, tower: Tower, text: Checkpoint, graph: Graph) -> None:
        super().__init__(tower, text, graph)
        tower.names = UNIFIED_NAMES
        if any(0 < cache.window < self._budget for cache in graph.kv_caches):
            raise tower.error("gives an image more tokens than its sliding window holds")
        self._inner = inner = tower.integer("embedding_length", "mm_embed_dim")
        self._numbers = 3 * (self._patch * self._pool) ** 2
        tower.biased("v.patch_norm.1", self._numbers)
        tower.biased("v.patch_embd", inner, self._numbers)
        tower.biased("v.patch_norm.2", inner)
        self._take_positions(inner, self._budget, axis=0 if tower.gguf else 1)
        tower.biased("v.patch_norm.3", inner)
        tower.take("mm.input_projection.weight", self.width, inner)
        self._check(_OPENER, _CLOSER, "<pad>")

    def working_numbers(self, size: Size) -> int:
        return self._budget * (2 * self._numbers + 2 * self._inner)

    def encode(self, nn: Layers, pixels: Pixels) -> Encoding:
        def embedded(x: Tensor) -> Tensor:
            x = nn.linear(nn.layer_norm(x, "v.patch_norm.1", _LAYER_NORM_EPS), "v.patch_embd")
            return nn.layer_norm(x, "v.patch_norm.2", _LAYER_NORM_EPS)

        patches = nn.patches(pixels[0], self._patch * self._pool, [0] * 3, [1] * 3)
        x = yield from nn.by_slices(self._flat(patches), embedded)
        tables = nn["v.position_embd.weight"]
        x += _positions(tables if self.tower.gguf else tables.transpose(0, 1), *patches.shape[:2])
        x = nn.layer_norm(x, "v.patch_norm.3", _LAYER_NORM_EPS)
        return (yield from nn.by_slices(x, partial(self._projected, nn)))


def _positions(tables: Tensor, rows: int, columns: int) -> Tensor:
    return (tables[0, None, :columns] + tables[1, :rows, None]).flatten(0, 1)
