"""Records that hold weights of fewer than 4 bits, and the codebooks that they index."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch
    from torch import Tensor

NIBBLES = (0, 2, 4, 6, 1, 3, 5, 7)  # the place in a run's word of each of its eight codes


@dataclass(frozen=True)
class Compact:
    """How fewer than 4 bits a weight hold 32 codes of 4 bits, and their lower scales, in a record.

    A record is `size` bytes, and a field `..._at` counts its bits. No field crosses a 32-bit word.
    It expands to four *runs*: words of eight codes, whose byte i has codes i and 4 + i.

    A code's low bits come from a codebook, with an entry for a run or for half of one. The record
    starts with each index's low byte. With no `grid`, each of its first words is two runs of 2-bit
    codes, the second 2 bits up.

    A code's top bit is its sign. With 32 `sign_bits`, run r has bit r of each nibble of that word.
    With 28, the last nibble is the parity of the others. With 4 or 1, a run has one sign.
    """

    size: int
    scales_at: int  # and after them the minimums
    scale_bits: int = 4
    times: int = 2  # a lower scale is (field * times + plus) * factor
    plus: int = 1
    factor: float = 1.0
    grid: str = ""  # the type in the `gguf` package that has the codebook
    indices: int = 0
    high_at: int = 0  # of the indices' further bits
    high_bits: int = 0
    signs_at: int = 0
    sign_bits: int = 0

    def expanded(self, packed: Tensor, numbers: int) -> tuple[Tensor, Tensor]:
        """Rows of records as uint8 codes, and each record's so many fields from `scales_at` on."""
        import torch

        records = torch.unflatten(packed, -1, (-1, self.size))
        words = torch.nn.functional.pad(records, (0, -self.size % 4)).contiguous().view(torch.int32)

        def fields(at: int, bits: int, count: int) -> Tensor:
            places = at + bits * torch.arange(count, device=words.device)
            return (words[..., places // 32] >> (places % 32).int()) & (1 << bits) - 1

        run = torch.arange(4, dtype=torch.int32, device=words.device)
        if self.grid:
            low, high = (
                fields(0, 8, self.indices),
                fields(self.high_at, self.high_bits, self.indices),
            )
            runs = codebook(self.grid, words.device)[low | high << 8]
            runs = runs if self.indices == 4 else runs[..., ::2] | runs[..., 1::2] << 4
        else:
            runs = words[..., run // 2] >> run % 2 * 2 & 0x33333333
        shifts = 4 * torch.tensor(NIBBLES, dtype=torch.int32, device=words.device)
        codes = (runs[..., None] >> shifts & 7).to(torch.uint8)
        if self.sign_bits >= 28:
            signs = (words[..., self.signs_at // 32, None, None] >> shifts + run[:, None] & 1).to(
                torch.uint8
            )
            if self.sign_bits == 28:
                signs[..., 7] = signs[..., :7].sum(-1) & 1
            codes |= signs << 3
        elif self.sign_bits:
            codes |= fields(self.signs_at, 1, self.sign_bits)[..., None].to(torch.uint8) << 3
        return codes.flatten(-3), fields(self.scales_at, self.scale_bits, numbers).to(torch.int8)


@cache
def codebook(grid: str, device: torch.device) -> Tensor:
    """int32, with an entry's codes in their `NIBBLES`. A code counts through the grid's values."""
    import numpy as np
    import torch
    from gguf import quants  # slow to import

    kind = getattr(quants, grid)
    kind.init_grid()
    codes = np.searchsorted(kind.grid_map, kind.grid.reshape(kind.grid_shape))
    words = (codes << 4 * np.array(NIBBLES[: codes.shape[1]])).sum(1)
    return torch.from_numpy(words.astype(np.int32)).to(device)
