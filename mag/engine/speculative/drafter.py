"""What every source of drafts provides."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import abc
from collections.abc import Iterable

from mag.engine.scheduling.sequence import Sequence
from mag.kernels.ir.control import VERIFY_TOKENS
from mag.kernels.ir.graph import Draft

LONGEST_DRAFT = VERIFY_TOKENS - 1


class Drafter(ABC):
    """A source of guesses at a reply's next tokens.

    A wrong draft costs time and never changes a reply, so a drafter may guess as it likes.
    It goes by the tokens that the host has seen. Only `draft` may assume that there are no more.
    """

    name: str
    hindsight = False  # whether `follow` grades every guess, so that verifying has nothing to add

    @abstractmethod
    def grades(self, seq: Sequence) -> abc.Sequence[int]:
        """A label for each token that it could draft now. Acceptance is measured by label."""

    @abstractmethod
    def draft(self, seqs: abc.Sequence[Sequence], counts: abc.Sequence[int]) -> list[list[int]]:
        """For each sequence, at most so many tokens."""

    def passes(self, count: int) -> int:
        """The forward passes of its own that a draft of this length takes."""
        return 0

    def step(self, count: int) -> Draft | None:
        """The step of the model's own graph that a draft of this length needs built."""
        return None

    def follow(self, seq: Sequence) -> Iterable[tuple[int, bool]]:
        """Take in a sequence's new tokens, and give the grade and outcome of any guess at them."""
        return ()

    def backlog(self, seq: Sequence) -> int:
        """The tokens that `catch_up` must prefill before it can draft."""
        return 0

    def catch_up(self, seq: Sequence) -> None:  # noqa: B027
        """Prefill a part of the backlog."""

    def forget(self, seq: Sequence) -> None:  # noqa: B027
        """The sequence has ended."""


class GrammarDrafter(Drafter):
    """Tokens that a reply's grammar leaves no choice about."""

    name = "grammar"

    def grades(self, seq: Sequence) -> abc.Sequence[int]:
        return [0] * len(self._forced(seq))

    def draft(self, seqs: abc.Sequence[Sequence], counts: abc.Sequence[int]) -> list[list[int]]:
        return [self._forced(seq)[:count] for seq, count in zip(seqs, counts, strict=True)]

    def _forced(self, seq: Sequence) -> list[int]:
        return seq.request.constraint.forced() if seq.request.constraint else []
