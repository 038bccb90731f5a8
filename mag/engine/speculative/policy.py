"""Chooses drafters and lengths for the most tokens in a given time. It is policy over numbers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

D = TypeVar("D")
LEAST_GAIN = 1.05  # below which the estimates are too rough to act on


@dataclass(frozen=True)
class Offer(Generic[D]):
    """What one drafter could propose for one sequence."""

    drafter: D
    chances: Sequence[float]  # that each token is accepted, together with all before it


class DraftPlan(NamedTuple, Generic[D]):
    """Who drafts how many tokens in the next step."""

    gain: float  # expected speed, against plain steps
    drafts: Sequence[tuple[D, int] | None]  # for each session: who drafts, and how many tokens


def best_plan(
    offers: Sequence[Sequence[Offer[D]]],
    drafting: float,
    verifying: Callable[[int, int], float],
) -> DraftPlan[D]:
    """Each session takes its most promising offer, and the likeliest tokens are verified.

    Costs are in plain steps. `drafting` is paid at any rate, and `verifying` takes the longest
    draft and the number of drafted tokens in all.
    """
    chosen = [max(own, key=lambda offer: sum(offer.chances), default=None) for own in offers]
    tokens = sorted(
        (-chance, place, session)
        for session, offer in enumerate(chosen)
        for place, chance in enumerate(offer.chances if offer else (), 1)
    )
    counts, expected, longest = [0] * len(chosen), float(len(chosen)), 0
    best: tuple[float, list[int]] = 0.0, counts.copy()
    for total, (negated, place, session) in enumerate(tokens, 1):
        counts[session], expected, longest = place, expected - negated, max(longest, place)
        gain = expected / len(chosen) / (drafting + verifying(longest, total))
        if gain > best[0]:
            best = gain, counts.copy()
    pairs = zip(chosen, best[1], strict=True)
    return DraftPlan(best[0], [(offer.drafter, n) if offer and n else None for offer, n in pairs])
