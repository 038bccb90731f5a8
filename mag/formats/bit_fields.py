"""Fields within a file's blocks, which are uint8 [..., blocks, bytes]."""

import torch
from torch import Tensor


def half_at(blocks: Tensor, at: int) -> Tensor:
    return blocks.view(torch.float16)[..., at // 2 : at // 2 + 1]


def fields(packed: Tensor, bits: int, run: int) -> Tensor:
    """For each `run` of bytes: their lowest `bits`, then their next `bits`, and so on."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=packed.device)[:, None]
    shifted = torch.unflatten(packed, -1, (-1, 1, run)) >> shifts
    return shifted.bitwise_and_(2**bits - 1).flatten(-3)
