"""Which sessions of a step read a common prefix together."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple


class PrefixGroup(NamedTuple):
    """Adjacent rows of a step, and the tokens at their start that are in the same pages."""

    first: int
    members: int
    tokens: int

    @property
    def saving(self) -> int:
        return (self.members - 1) * self.tokens


@lru_cache(maxsize=16)  # a batch stays the same for many steps
def prefix_groups(shared: tuple[int, ...], least_saving: int) -> tuple[PrefixGroup, ...]:
    """The groups that save the most reading. Row i has `shared[i]` tokens in common with i - 1.

    A row is in one group at most. So forks of one session read their long prefix together, and
    with it the system prompt that all others read together too.
    """
    best: list[tuple[int, tuple[PrefixGroup, ...]]] = [(0, ())]  # for the first so many rows
    for end in range(1, len(shared) + 1):
        choice, tokens = best[-1], shared[end - 1]
        for first in reversed(range(end - 1)):
            if not (tokens := min(tokens, shared[first + 1])):
                break
            group = PrefixGroup(first, end - first, tokens)
            if best[first][0] + group.saving > choice[0]:
                choice = best[first][0] + group.saving, (*best[first][1], group)
        best.append(choice)
    saving, groups = best[-1]
    return groups if saving >= least_saving else ()
