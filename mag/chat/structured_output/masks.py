"""Masks of allowed tokens, as the engine's `Constraint` gives them."""

from collections.abc import Iterable

import numpy as np
import numpy.typing as npt
from llguidance import LLMatcher

from mag.errors import MagError
from mag.formats.tokenizer import Tokenizer

Mask = npt.NDArray[np.int32]


class Masks:
    """Makes masks over one vocabulary."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._size = tokenizer.vocab_size
        self.words = (self._size + 31) // 32

    def only(self, tokens: Iterable[int]) -> Mask:
        words = np.zeros(self.words, np.uint32)
        for token in tokens:
            words[token // 32] |= np.uint32(1 << token % 32)
        return words.view(np.int32)

    def all_but(self, tokens: Iterable[int]) -> Mask:
        return ~self.only([*tokens, *range(self._size, self.words * 32)])


def mask_of(matcher: LLMatcher) -> Mask:
    mask = np.frombuffer(matcher.compute_bitmask(), np.int32).copy()
    require_sound(matcher)
    return mask


def require_sound(matcher: LLMatcher) -> None:
    """A matcher that has failed allows only the stop token, which would pass for a good end."""
    if matcher.is_error():
        raise MagError(matcher.get_error().partition("\n")[0])


def allows(mask: Mask | None, token: int) -> bool:
    return mask is None or (token // 32 < len(mask) and bool(mask[token // 32] >> token % 32 & 1))
