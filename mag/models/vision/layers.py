"""The layers of vision transformers in plain PyTorch, in slices that are short enough to pause at.

Activations are float32. On a GPU, products and attention take bfloat16.
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator, Sequence

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor
from torch.nn import functional as F

from mag.models.vision.tower import Tower

Heads = tuple[Tensor, Tensor, Tensor]  # queries, keys and values, each [rows, heads, dim]


class Layers:
    """A tower's tensors on a device, and the functions of them."""

    def __init__(self, tower: Tower, device: torch.device) -> None:
        self.device, on_host = device, device.type == "cpu"
        self.slice_rows = 256 if on_host else 4096
        self._dtype = torch.float32 if on_host else torch.bfloat16
        self._tower = tower
        self._held: dict[str, Tensor] = {}
        self._widened: dict[str, Tensor] = {}  # the running layer's matrices

    def load(self) -> Iterator[None]:
        for name, tensor in self._tower.tensors.items():
            if len(tensor.shape) == 2:
                numbers = tensor.weight().read(0, tensor.shape[0], self.device).dequantise()
            elif tensor.encoding.weights == 1:
                numbers = torch.from_numpy(tensor.floats()).to(self.device)
            else:
                raise self._tower.error(f"holds {tensor.name} quantised: it must be floats")
            kinds = {"F32": torch.float32, "BF16": torch.bfloat16}
            self._held[name] = numbers.to(kinds.get(tensor.encoding.name, torch.float16))
            yield

    def __contains__(self, name: str) -> bool:
        return name in self._held

    def __getitem__(self, name: str) -> Tensor:
        return self._held[name].float()

    def slices(self, rows: int) -> list[slice]:
        return [slice(at, at + self.slice_rows) for at in range(0, rows, self.slice_rows)]

    def patches(
        self,
        frame: npt.NDArray[np.uint8],
        size: int,
        mean: Sequence[float],
        deviation: Sequence[float],
    ) -> Tensor:
        """[rows, columns, colour, y, x] of one frame."""
        x = torch.tensor(frame, device=self.device).float().div_(255)
        x = x.sub_(x.new_tensor(mean)).div_(x.new_tensor(deviation))
        return x.view(len(x) // size, size, -1, size, 3).permute(0, 2, 4, 1, 3)

    def product(self, x: Tensor, matrix: Tensor) -> Tensor:
        return F.linear(x.to(self._dtype), matrix.to(self._dtype).flatten(1)).float()

    def linear(self, x: Tensor, module: str) -> Tensor:
        """With its bias, and its limits on inputs and outputs, if it has them."""
        if module not in self._widened:
            self._widened[module] = self._held[f"{module}.weight"].to(self._dtype)
        y = self.product(self._clamped(x, f"{module}.input"), self._widened[module])
        if f"{module}.bias" in self:
            y += self[f"{module}.bias"]
        return self._clamped(y, f"{module}.output")

    def layer_norm(self, x: Tensor, module: str, eps: float) -> Tensor:
        weight, bias = self[f"{module}.weight"], self[f"{module}.bias"]
        return F.layer_norm(x, weight.shape, weight, bias, eps)

    def rms_norm(self, x: Tensor, module: str | None, eps: float) -> Tensor:
        return F.rms_norm(x, x.shape[-1:], self[f"{module}.weight"] if module else None, eps)

    def by_slices(
        self, x: Tensor, function: Callable[[Tensor], Tensor]
    ) -> Generator[None, None, Tensor]:
        parts = []
        for rows in self.slices(len(x)):
            parts.append(function(x[rows]))
            yield
        self._widened.clear()
        return torch.cat(parts)

    def block(
        self,
        x: Tensor,
        project: Callable[[Tensor, slice], Heads],
        finish: Callable[[Tensor, Tensor], Tensor],
        scale: float | None = None,
    ) -> Iterator[None]:
        """One layer, in place. `finish` gets some rows of `x` and what they have attended to."""
        heads: list[Tensor] = []
        for rows in self.slices(len(x)):
            parts = project(x[rows], rows)
            heads = heads or [
                x.new_empty(1, p.shape[1], len(x), p.shape[2], dtype=self._dtype) for p in parts
            ]
            for whole, part in zip(heads, parts, strict=True):
                whole[0, :, rows] = part.transpose(0, 1)
            yield
        q, k, v = heads
        for rows in self.slices(len(x)):
            mixed = F.scaled_dot_product_attention(q[:, :, rows], k, v, scale=scale)
            x[rows] = finish(x[rows], mixed[0].transpose(0, 1).flatten(1))
            yield
        self._widened.clear()

    def plain_block(
        self, x: Tensor, layer: str, heads: int, eps: float, angles: Tensor | None = None
    ) -> Iterator[None]:
        """A layer as SigLIP has it: LayerNorm before attention, and before an MLP with GELU."""

        def project(x: Tensor, rows: slice) -> Heads:
            h = self.layer_norm(x, f"{layer}.ln1", eps)
            if f"{layer}.attn_qkv.weight" in self:
                parts: Sequence[Tensor] = self.linear(h, f"{layer}.attn_qkv").chunk(3, -1)
            else:
                parts = [self.linear(h, f"{layer}.attn_{name}") for name in "qkv"]
            q, k, v = (part.unflatten(-1, (heads, -1)) for part in parts)
            if angles is None:
                return q, k, v
            return rotated(q, angles[rows]), rotated(k, angles[rows]), v

        def finish(x: Tensor, mixed: Tensor) -> Tensor:
            x = x + self.linear(mixed, f"{layer}.attn_out")
            h = self.linear(self.layer_norm(x, f"{layer}.ln2", eps), f"{layer}.ffn_up")
            return x + self.linear(F.gelu(h, approximate="tanh"), f"{layer}.ffn_down")

        return self.block(x, project, finish)

    def angles(self, rows: int, columns: int, pairs: int, base: float) -> tuple[Tensor, Tensor]:
        """Of RoPE for each patch of a grid, [patches, pairs]: by its row, and by its column."""
        frequencies = base ** (-torch.arange(pairs, device=self.device) / pairs)
        at = torch.arange(rows * columns, device=self.device)[:, None]
        return at // columns * frequencies, at % columns * frequencies

    def _clamped(self, x: Tensor, side: str) -> Tensor:
        return x.clamp(self[f"{side}_min"], self[f"{side}_max"]) if f"{side}_min" in self else x


def rotated(heads: Tensor, angles: Tensor) -> Tensor:
    """RoPE that pairs each head's halves."""
    (a, b), cos, sin = heads.chunk(2, -1), angles[:, None].cos(), angles[:, None].sin()
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


def in_squares(x: Tensor, columns: int, side: int) -> Tensor:
    """The patches of a grid, as [squares, side * side, width]."""
    squares = x.view(-1, side, columns // side, side, x.shape[-1]).transpose(1, 2)
    return squares.reshape(-1, side * side, x.shape[-1])
