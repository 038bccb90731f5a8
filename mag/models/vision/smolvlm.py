"""The vision encoder of SmolVLM: SigLIP over square tiles, and once more over the whole image."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

from mag.formats import Checkpoint
from mag.kernels.ir.graph import Graph
from mag.models.vision.encoder import Encoding, Pixels, Size, VisionEncoder
from mag.models.vision.tower import LANCZOS, Tower

if TYPE_CHECKING:
    from PIL.Image import Image

    from mag.models.vision.layers import Layers

_LAYER = "vision_model.encoder.layers.{}"
NAMES = {
    "v.patch_embd": "vision_model.embeddings.patch_embedding",
    "v.position_embd": "vision_model.embeddings.position_embedding",
    "v.blk.{}.ln1": f"{_LAYER}.layer_norm1",
    **{f"v.blk.{{}}.attn_{n}": f"{_LAYER}.self_attn.{n}_proj" for n in ("q", "k", "v", "out")},
    "v.blk.{}.ln2": f"{_LAYER}.layer_norm2",
    "v.blk.{}.ffn_up": f"{_LAYER}.mlp.fc1",
    "v.blk.{}.ffn_down": f"{_LAYER}.mlp.fc2",
    "v.post_ln": "vision_model.post_layernorm",
    "mm.model.fc": "connector.modality_projection.proj",
}
FENCE, _WHOLE = "<fake_token_around_image>", "<global-img>"
_LONGEST = 4096  # pixels, whatever the processor's settings say


class SmolVision(VisionEncoder):
    """Each tile's patches are shuffled into fewer and wider ones, and then projected."""

    placeholder = inline = "<image>"

    def __init__(self, tower: Tower, text: Checkpoint, graph: Graph) -> None:
        super().__init__(tower, text, graph)
        tower.names = NAMES
        tower.expect("hidden_act", "gelu_pytorch_tanh")
        self._layers = tower.integer("block_count", "num_hidden_layers", default=12)
        self._inner = tower.integer("embedding_length", "hidden_size", default=1152)
        self._heads = tower.heads("num_attention_heads", self._inner, rotary=False, default=16)
        self._patch = tower.integer("patch_size", "patch_size")
        self._tile = tower.integer("image_size", "image_size")
        self._shuffle = tower.config.integer("vision.projector.scale_factor", "scale_factor")
        self._eps, self._colours = tower.epsilon("layer_norm_eps"), tower.normalisation()
        usual = tower.config.integer("vision.preproc_image_size", default=4 * self._tile)
        self._longest = min(tower.processor.integer("size.longest_edge", default=usual), _LONGEST)
        tower.expect_processing(LANCZOS)
        self._splits = tower.processor.get("do_image_splitting") is not False
        self._side = self._tile // self._patch // self._shuffle  # of a tile, in tokens
        self._take_tensors()
        self._check(FENCE)

    def grid(self, size: Size) -> Size:
        return Size(*(tiles * self._side for tiles in self._tiles(size)))

    def layout(self, size: Size) -> list[str | int]:
        (columns, rows), tokens = self._tiles(size), self._side**2
        parts: list[str | int] = []
        before = ""
        for row in range(1, rows + 1) if rows * columns > 1 else ():
            for column in range(1, columns + 1):
                parts += [f"{before}{FENCE}<row_{row}_col_{column}>", tokens]
                before = ""
            before = "\n\n" if row == rows else "\n"
        return [*parts, before + FENCE + _WHOLE, tokens, FENCE]

    def resized(self, image: Image) -> Pixels:
        size, tile = Size(*image.size), self._tile
        columns, rows = self._tiles(size)
        for target in (self._scaled(size), (columns * tile, rows * tile)):
            image = image.resize(target, LANCZOS)
        whole = np.asarray(image.resize((tile, tile), LANCZOS))[None]
        tiles = np.asarray(image).reshape(rows, tile, columns, tile, 3).swapaxes(1, 2)
        if rows * columns == 1:
            return whole
        return np.concatenate([tiles.reshape(-1, tile, tile, 3), whole])

    def working_numbers(self, size: Size) -> int:
        return (self._tile // self._patch) ** 2 * (4 * self._inner + 3 * self._patch**2)

    def encode(self, nn: Layers, pixels: Pixels) -> Encoding:
        import torch

        from mag.models.vision.layers import in_squares

        parts = []
        for tile in pixels:
            patches = nn.patches(tile, self._patch, *self._colours)
            x = nn.linear(patches.flatten(2).flatten(0, 1), "v.patch_embd")
            x += nn["v.position_embd.weight"]
            for index in range(self._layers):
                yield from nn.plain_block(x, f"v.blk.{index}", self._heads, self._eps)
            x = in_squares(nn.layer_norm(x, "v.post_ln", self._eps), len(patches), self._shuffle)
            parts.append(
                (yield from nn.by_slices(x.flatten(1), lambda h: nn.linear(h, "mm.model.fc")))
            )
        return torch.cat(parts)

    def _scaled(self, size: Size) -> Size:
        """Its longer side is `_longest`, and its shorter one even."""
        ratio = size.width / size.height
        shorter = int(self._longest / ratio if ratio >= 1 else self._longest * ratio)
        shorter = max(shorter + shorter % 2, 1)
        return Size(self._longest, shorter) if ratio >= 1 else Size(shorter, self._longest)

    def _tiles(self, size: Size) -> Size:
        if not self._splits:
            return Size(1, 1)
        width, height = self._scaled(size)
        ratio, longer = width / height, math.ceil(max(width, height) / self._tile)
        pixels = longer * self._tile
        shorter = max(
            math.ceil(int(pixels / ratio if ratio >= 1 else pixels * ratio) / self._tile), 1
        )
        return Size(longer, shorter) if ratio >= 1 else Size(shorter, longer)

    def _take_tensors(self) -> None:
        t, inner, patch = self.tower, self._inner, self._patch
        wide = t.integer("feed_forward_length", "intermediate_size", default=3072)
        t.biased("v.patch_embd", inner, 3, patch, patch)
        t.take("v.position_embd.weight", (self._tile // patch) ** 2, inner)
        for layer in (f"v.blk.{index}" for index in range(self._layers)):
            for name in ("ln1", "ln2"):
                t.biased(f"{layer}.{name}", inner)
            for name in ("q", "k", "v", "out"):
                t.biased(f"{layer}.attn_{name}", inner, inner)
            up, down = f"{layer}.ffn_up", f"{layer}.ffn_down"
            # The files that llama.cpp published first have these two names the wrong way round.
            swapped = wide != inner and t.shape_of(f"{down}.weight") == (wide, inner)
            t.biased(up, wide, inner, stored_as=down if swapped else up)
            t.biased(down, inner, wide, stored_as=up if swapped else down)
        t.biased("v.post_ln", inner)
        t.take("mm.model.fc.weight", self.width, inner * self._shuffle**2)
