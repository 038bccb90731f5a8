"""Where a prompt's images lie: their keys in the prefix cache, their positions and their steps."""

from __future__ import annotations

import hashlib
from bisect import bisect_right
from itertools import accumulate

import numpy as np
import numpy.typing as npt

from mag.engine.cache.units import Tokens
from mag.engine.errors import InvalidRequestError
from mag.engine.request import PromptImage, PromptImages
from mag.kernels.ir.graph import Graph


class ImageSpans:
    """The images of one sequence. Steps that hold their tokens are of a kind of their own."""

    def __init__(self, given: PromptImages, prompt_tokens: int, graph: Graph) -> None:
        self.encoder, self.images = given
        # So many tokens share a pooled key, which is rotated as the first of them.
        self.block = max((cache.pooled for cache in graph.kv_caches), default=0)
        self._tail = max(self.block - 1, 0)  # text after an image whose block may begin within it
        self._ends = [image.end for image in self.images]
        bounds = [n for i in self.images for at, count in i.runs for n in (at, at + count)]
        if bounds != sorted(bounds) or bounds[0] < 1 or bounds[-1] + self._tail > prompt_tokens:
            raise InvalidRequestError("images must lie in order, within the prompt's text")
        # Under M-RoPE, an image takes as many positions as its longer side has tokens.
        saved = (max(self.encoder.grid(i.size)) - (i.end - i.start) for i in self.images)
        self._shifts = [n * bool(self.encoder.axes) for n in accumulate(saved, initial=0)]

    def keyed(self, tokens: Tokens) -> Tokens:
        """With negative numbers that follow from each image's content in place of its tokens.

        The token before an image gets one too, so two images agree on 62 bits before they share KV.
        """
        keys, identity = tokens.copy(), self.encoder.tower.checkpoint.identity.encode()
        for image in self.images:
            own = keys[image.start - 1 : image.end]
            content = hashlib.shake_256(identity + image.digest + own.tobytes())
            own[:] = np.frombuffer(content.digest(own.nbytes), np.int32) | np.int32(-(2**31))
        return keys

    def shift(self, position: int) -> int:
        """Of the text from a position on, as `SessionField.SHIFT`."""
        return self._shifts[bisect_right(self._ends, position)]

    def at(self, position: int) -> PromptImage | None:
        """The image whose embeddings a chunk from this position needs."""
        image = self._next(position)
        return image if image and image.start <= position else None

    def chunk(self, start: int, count: int) -> tuple[int, bool]:
        """How many tokens one step takes of those that it is offered, and whether as images."""
        if image := self.at(start):
            if self.encoder.mode.bidirectional:
                return image.end - start, True
            end: int | None = image.end + self._tail
        else:
            passed = bisect_right(self._ends, start)
            end = self._ends[passed - 1] + self._tail if passed else None
        following = self._next(image.end if image else start)
        count = min(count, following.start - start) if following else count
        return (min(count, end - start), True) if end and start < end else (count, False)

    def may_pause(self, position: int) -> bool:
        """An image whose tokens see each other is read in one step."""
        image = self.at(position)
        return not (image and image.start < position and self.encoder.mode.bidirectional)

    def positions(self, tokens: npt.NDArray[np.intp]) -> npt.NDArray[np.float32]:
        """For the tokens at these places, [tokens, rotated pairs]."""
        passed = np.searchsorted(self._ends, tokens, "right")
        three = np.repeat((tokens + np.take(self._shifts, passed))[:, None], 3, 1)
        for number in set(passed.tolist()) - {len(self.images)}:
            image = self.images[number]
            inside = (passed == number) & (tokens >= image.start)
            row, column = np.divmod(
                tokens[inside] - image.start, self.encoder.grid(image.size).width
            )
            three[inside] = np.stack([0 * row, row, column], 1) + image.start + self._shifts[number]
        return np.ascontiguousarray(three[:, self.encoder.axes], np.float32)

    def _next(self, position: int) -> PromptImage | None:
        """The first that ends after it."""
        number = bisect_right(self._ends, position)
        return self.images[number] if number < len(self.images) else None
