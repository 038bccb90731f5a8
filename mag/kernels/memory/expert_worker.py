"""The CPU's part in a GPU's offloaded experts: it computes some misses from the GPU's own copy.

The two meet in a *mailbox* of int64 words in pinned RAM. Each layer of a decode step has a
*ticket*, one more than the last. A word is its ticket above 32 bits of content, and is written
whole. A reader takes no word with another ticket. So neither side depends on the order in which
writes arrive, and what is late is never taken for a later request's.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from enum import IntEnum
from typing import TYPE_CHECKING, NamedTuple

from mag.kernels.ir import ops

if TYPE_CHECKING:
    import torch

MOST_ROWS, MOST_PAIRS = 16, 512  # of a step whose experts are shared out


class MailField(IntEnum):
    """Where each part of a mailbox begins. No cache line has two writers."""

    ASKED = 0  # layer << 16 | the step's rows, or 0 rows if there is nothing to do
    ANSWERED = 16
    EXPERTS = 32  # for each (row, rank) pair: the expert that the CPU is to compute, or -1
    WEIGHTS = EXPERTS + MOST_PAIRS  # likewise its routing weight, in float32
    ROWS = WEIGHTS + MOST_PAIRS  # float32 [2, MOST_ROWS, width]: inputs, and then weighted sums


def mailbox_words(width: int) -> int:
    return MailField.ROWS + 2 * MOST_ROWS * width


class TiledStack(NamedTuple):
    """A quantised stack in the tiles of `backends/triton/core/packing.py`, with its offsets."""

    address: int  # of its first expert
    stride: int
    high_at: int
    scales_at: int
    super_at: int


class TiledLayer(NamedTuple):
    """A layer's experts in RAM, as the GPU reads them."""

    op: ops.Experts
    memory: torch.Tensor  # [experts, bytes]
    stacks: Sequence[TiledStack]  # as `op.stacks`


class ExpertWorker(ABC):
    """Threads on the host that answer a mailbox. Their sums leave out the experts' `bias`."""

    @abstractmethod
    def suits(self, op: ops.Experts) -> bool: ...

    @abstractmethod
    def start(self, layers: Sequence[TiledLayer], mailbox: torch.Tensor) -> None:
        """The mailbox is all zeros, and `ASKED` numbers these layers. The threads sleep."""

    @abstractmethod
    def expect(self, ticket: int) -> None:
        """Poll until this ticket has been dealt with, and then sleep. It returns at once."""

    @abstractmethod
    def stop(self) -> None:
        """End the threads, and let go of the memory. It may `start` again."""
