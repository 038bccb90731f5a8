"""The vision encoder of Qwen3.5 and later: images of any shape, and positions in 3-D."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

from mag.formats import Checkpoint
from mag.kernels.ir.graph import Graph
from mag.kernels.ir.ops import Attention
from mag.kernels.ir.ops.base import ImageMode
from mag.models.vision.encoder import Encoding, Pixels, Size, VisionEncoder
from mag.models.vision.tower import BICUBIC, Tower

if TYPE_CHECKING:
    from PIL.Image import Image
    from torch import Tensor

    from mag.models.vision.layers import Layers

FEWEST_TOKENS, MOST_TOKENS = 64, 4096  # its publisher allows four times as many

NAMES = {
    "v.patch_embd": "visual.patch_embed.proj",
    "v.position_embd": "visual.pos_embed",
    "v.blk.{}.ln1": "visual.blocks.{}.norm1",
    "v.blk.{}.attn_qkv": "visual.blocks.{}.attn.qkv",
    "v.blk.{}.attn_out": "visual.blocks.{}.attn.proj",
    "v.blk.{}.ln2": "visual.blocks.{}.norm2",
    "v.blk.{}.ffn_up": "visual.blocks.{}.mlp.linear_fc1",
    "v.blk.{}.ffn_down": "visual.blocks.{}.mlp.linear_fc2",
    "v.post_ln": "visual.merger.norm",
    "mm.0": "visual.merger.linear_fc1",
    "mm.2": "visual.merger.linear_fc2",
}
_EPS, _ROPE_BASE = 1e-6, 10_000.0


class QwenVision(VisionEncoder):
    """A ViT with RoPE by row and column, whose patches are merged in squares."""

    placeholder = "<|image_pad|>"
    inline = "<|vision_start|><|image_pad|><|vision_end|>"

    def __init__(self, tower: Tower, text: Checkpoint, graph: Graph) -> None:
        super().__init__(tower, text, graph)
        tower.names = NAMES
        tower.expect("hidden_act", "gelu_pytorch_tanh")
        tower.expect(
            "rope_parameters",
            *({"rope_type": kind, "rope_theta": _ROPE_BASE} for kind in ("axial", "default")),
        )
        self._layers = tower.integer("block_count", "depth")
        self._patch = tower.integer("patch_size", "patch_size")
        self._merge = tower.integer("spatial_merge_size", "spatial_merge_size", default=2)
        self._inner = tower.integer("embedding_length", "hidden_size")
        self._heads = tower.heads("num_heads", self._inner, rotary=True)
        tower.expect_processing(BICUBIC)
        tower.processor.expect("patch_size", self._patch)
        tower.processor.expect("merge_size", self._merge)
        self._colours = tower.normalisation()
        area, c = (self._patch * self._merge) ** 2, tower.processor
        least = c.integer("min_pixels", "size.shortest_edge", default=FEWEST_TOKENS * area)
        most = c.integer("max_pixels", "size.longest_edge", default=MOST_TOKENS * area)
        self._areas = min(least, MOST_TOKENS * area), min(most, MOST_TOKENS * area)
        self.axes = _axes(text, graph)
        self.mode = ImageMode(pairs=len(self.axes))
        self._take_tensors()
        self._check("<|vision_start|>", "<|vision_end|>")

    def grid(self, size: Size) -> Size:
        """The nearest whole number of tokens each way, unless that is too few or too many."""
        side, (least, most) = self._patch * self._merge, self._areas
        nearest = [round(n / side) for n in size]
        area, own = math.prod(nearest) * side**2, size.width * size.height
        if area > most:
            return Size(*(max(1, math.floor(n / math.sqrt(own / most) / side)) for n in size))
        if area < least:
            return Size(*(math.ceil(n * math.sqrt(least / own) / side) for n in size))
        return Size(*nearest)

    def layout(self, size: Size) -> list[str | int]:
        return [math.prod(self.grid(size))]

    def resized(self, image: Image) -> Pixels:
        (columns, rows), side = self.grid(Size(*image.size)), self._patch * self._merge
        return np.asarray(image.resize((columns * side, rows * side), BICUBIC))[None]

    def working_numbers(self, size: Size) -> int:
        return math.prod(self.grid(size)) * self._merge**2 * (4 * self._inner + 3 * self._patch**2)

    def encode(self, nn: Layers, pixels: Pixels) -> Encoding:
        import torch
        from torch.nn.functional import gelu, interpolate

        from mag.models.vision.layers import in_squares

        patches = nn.patches(pixels[0], self._patch, *self._colours)
        rows, columns = patches.shape[:2]
        # It takes two frames of a video at a time, and an image is both.
        kernel, bias = nn["v.patch_embd.weight"], nn["v.patch_embd.bias"]
        kernel = kernel + nn["v.patch_embd.weight.1"] if self.tower.gguf else kernel.sum(2)
        flat = patches.flatten(2).flatten(0, 1)
        x = yield from nn.by_slices(flat, lambda some: nn.product(some, kernel) + bias)
        del patches, flat
        table = nn["v.position_embd.weight"].T
        table = table.unflatten(1, (math.isqrt(table.shape[1]), -1))[None]
        x += (
            interpolate(table, (rows, columns), mode="bilinear", align_corners=True)[0].flatten(1).T
        )
        angles = torch.cat(nn.angles(rows, columns, self._inner // self._heads // 4, _ROPE_BASE), 1)
        for index in range(self._layers):
            yield from nn.plain_block(x, f"v.blk.{index}", self._heads, _EPS, angles)

        def merged(squares: Tensor) -> Tensor:
            h = nn.layer_norm(squares, "v.post_ln", _EPS).flatten(1)
            return nn.linear(gelu(nn.linear(h, "mm.0")), "mm.2")

        return (yield from nn.by_slices(in_squares(x, columns, self._merge), merged))

    def _take_tensors(self) -> None:
        t, inner, patch = self.tower, self._inner, self._patch
        wide, merged = t.integer("feed_forward_length", "intermediate_size"), inner * self._merge**2
        if t.gguf:
            t.biased("v.patch_embd", inner, 3, patch, patch)
            t.take("v.patch_embd.weight.1", inner, 3, patch, patch)
            places = (t.integer("image_size") // patch) ** 2
        else:
            t.biased("v.patch_embd", inner, 3, t.integer("", "temporal_patch_size"), patch, patch)
            places = t.integer("", "num_position_embeddings")
        t.take("v.position_embd.weight", places, inner)
        for layer in (f"v.blk.{index}" for index in range(self._layers)):
            t.biased(f"{layer}.ln1", inner)
            t.biased(f"{layer}.attn_qkv", 3 * inner, inner)
            t.biased(f"{layer}.attn_out", inner, inner)
            t.biased(f"{layer}.ln2", inner)
            t.biased(f"{layer}.ffn_up", wide, inner)
            t.biased(f"{layer}.ffn_down", inner, wide)
        t.biased("v.post_ln", inner)
        t.biased("mm.0", merged, merged)
        t.biased("mm.2", self.width, merged)


def _axes(text: Checkpoint, graph: Graph) -> tuple[int, ...]:
    """Pairs take time, row and column in turn, until the last two have had their sections."""
    text.config.expect("rope_parameters.mrope_interleaved", True)
    keys = "rope.dimension_sections", "rope_parameters.mrope_section", "rope_scaling.mrope_section"
    sections = (*text.config.integers(*keys, default=(11, 11, 10)), 0, 0, 0)
    turns = (op.frequencies for op in graph.ops if isinstance(op, Attention))
    pairs = next((frequencies.size for frequencies in turns if frequencies), 0)
    return tuple(pair % 3 if pair < 3 * sections[pair % 3] else 0 for pair in range(pairs))
