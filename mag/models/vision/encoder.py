"""What every vision encoder answers."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Generator
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt

from mag.errors import MagError
from mag.formats import Checkpoint
from mag.kernels.ir.graph import Graph
from mag.kernels.ir.ops.base import ImageMode
from mag.models.vision.tower import Tower

if TYPE_CHECKING:
    import torch
    from PIL.Image import Image

    from mag.models.vision.layers import Layers

Pixels: TypeAlias = npt.NDArray[np.uint8]  # [frames, height, width, RGB]
Encoding: TypeAlias = "Generator[None, None, torch.Tensor]"  # it yields wherever it may be paused


class Size(NamedTuple):
    """Of an image in pixels, or of its grid in tokens."""

    width: int
    height: int


class VisionEncoder(ABC):
    """One model's way from an image to embeddings, and their place in a prompt."""

    placeholder: str  # the special token that stands for an image in the chat template's output
    inline: str  # all that the template writes for an image
    mode = ImageMode()
    axes: tuple[int, ...] = ()  # under M-RoPE, what each pair follows: 0 time, 1 row, 2 column

    def __init__(self, tower: Tower, text: Checkpoint, graph: Graph) -> None:
        """A subclass asks `tower` for all its tensors here, so that a faulty file fails early."""
        assert graph.landmarks
        self.tower, self.width = tower, graph.landmarks.embedding.out.width
        self._special = text.tokenizer.special

    @property
    def token(self) -> int:
        """What the text model gets as the token at an image's positions."""
        return self._token(self.placeholder)

    @abstractmethod
    def grid(self, size: Size) -> Size:
        """The columns and rows of its tokens."""

    @abstractmethod
    def layout(self, size: Size) -> list[str | int]:
        """What `placeholder` becomes: text with special tokens, and runs of so many embeddings."""

    @abstractmethod
    def resized(self, image: Image) -> Pixels: ...

    @abstractmethod
    def working_numbers(self, size: Size) -> int:
        """The activations that `encode` keeps from layer to layer."""

    @abstractmethod
    def encode(self, nn: Layers, pixels: Pixels) -> Encoding:
        """[tokens, width], for all runs of its layout in turn."""

    def _token(self, text: str) -> int:
        if text not in self._special:
            raise MagError(f"its tokenizer lacks the token {text}")
        return self._special[text]

    def _check(self, *tokens: str) -> None:
        """Ends a subclass's `__init__`."""
        for text in (self.placeholder, *tokens):
            self._token(text)
        self.tower.check_all_used()
