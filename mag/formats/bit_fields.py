"""Fields within a file's blocks, which are uint8 [..., blocks, bytes]."""

import torch
from torch import Tensor


def half_at(blocks: Tensor, at: int) -> Tensor:
    return blocks.view(torch.float16)[..., at // 2 : at // 2 + 1]


def fields(packed: Tensor, bits: int, run: int) -> Tensor:
    """For each `run` of bytes: their lowest `bits`, then their next `bits`, and so on.

    Whole words are shifted, each time by one number: on a CPU, torch broadcasts shifts slowly.
    """
    word = torch.uint8 if run % 8 else torch.int64
    mask = int.from_bytes(bytes([2**bits - 1] * word.itemsize))
    words = packed.clone(memory_format=torch.contiguous_format).view(word)
    runs = torch.unflatten(words, -1, (-1, run // word.itemsize))
    parts = [(runs >> shift).bitwise_and_(mask) for shift in range(0, 8, bits)]
    return torch.cat(parts, -1).flatten(-2).view(torch.uint8)
