"""What every source of drafts provides."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence

from mag.engine.job import Job
from mag.kernels.control import TENTATIVE_TOKENS
from mag.kernels.graph import Draft

LONGEST_DRAFT = TENTATIVE_TOKENS - 1


class Drafter(ABC):
    """A wrong draft costs time and never changes a reply, so a drafter may guess as it likes.

    It goes by the tokens that the host has seen. Only `draft` may assume that there are no more.
    """

    name: str
    hindsight = False  # whether `follow` grades every guess, so that verifying has nothing to add

    @abstractmethod
    def grades(self, job: Job) -> Sequence[int]:
        """A label for each token that it could draft now. Acceptance is measured by label."""

    @abstractmethod
    def draft(self, jobs: Sequence[Job], counts: Sequence[int]) -> list[list[int]]:
        """For each job, at most so many tokens."""

    def passes(self, count: int) -> int:
        """The forward passes of its own that a draft of this length takes."""
        return 0

    def step(self, count: int) -> Draft | None:
        """The step of the model's own graph that a draft of this length needs built."""
        return None

    def follow(self, job: Job) -> Iterable[tuple[int, bool]]:
        """Take in a job's new tokens, and give the grade and outcome of any guess at them."""
        return ()

    def backlog(self, job: Job) -> int:
        """The tokens that `catch_up` must read before it can draft."""
        return 0

    def catch_up(self, job: Job) -> None:  # noqa: B027
        """Read a part of the backlog."""

    def forget(self, job: Job) -> None:  # noqa: B027
        """The job has ended."""


class Forced(Drafter):
    """Tokens that a reply's grammar leaves no choice about."""

    name = "grammar"

    def grades(self, job: Job) -> Sequence[int]:
        return [0] * len(self._forced(job))

    def draft(self, jobs: Sequence[Job], counts: Sequence[int]) -> list[list[int]]:
        return [self._forced(job)[:count] for job, count in zip(jobs, counts, strict=True)]

    def _forced(self, job: Job) -> list[int]:
        return job.request.constraint.forced() if job.request.constraint else []
