"""What the cache counts in: tokens, pages, and its two kinds of content."""

from enum import IntEnum

import numpy as np
import numpy.typing as npt

from mag.kernels.ir.control import PAGE_TOKENS

Tokens = npt.NDArray[np.int32]


class CacheKind(IntEnum):
    """What a cached item holds."""

    KV = 0
    STATE = 1  # a snapshot of the recurrent layers


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


def common_length(a: Tokens, b: Tokens) -> int:
    length = min(len(a), len(b))
    differs = a[:length] != b[:length]
    return int(differs.argmax()) if differs.any() else length
