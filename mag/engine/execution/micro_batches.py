"""Which sessions decode in the next step of a split model, so that all its stages have work."""

from __future__ import annotations

from collections import abc

from mag.engine.execution.batch import PrefixOrder
from mag.engine.scheduling.sequence import Sequence

_LEAST_GROUP = 4  # sessions. A smaller one reads all weights for little, and drafts gain it more


class MicroBatches:
    """A session's next token waits for its last one to pass every stage. So sessions take turns."""

    def __init__(self, stages: int, *, even: bool) -> None:
        """Unless the stages are `even`, the slowest would only read its weights more often."""
        self.stages, self._even, self._turn = stages, even, 0
        self._orders = [PrefixOrder() for _ in range(stages)]
        self.grouped = False  # whether the latest step has only a group of the decoding sessions

    @property
    def order(self) -> PrefixOrder:
        """For the latest step."""
        return self._orders[self._turn * self.grouped]

    def next(self, decoders: list[Sequence], *, beside_chunks: bool) -> abc.Sequence[Sequence]:
        self._turn = (self._turn + 1) % self.stages
        enough = len(decoders) >= _LEAST_GROUP * self.stages
        self.grouped = self.stages > 1 and self._even and enough
        if self.grouped:
            return decoders[self._turn :: self.stages]
        return () if beside_chunks and self._turn else decoders
