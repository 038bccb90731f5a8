"""Running measurements of how often drafts are accepted, and of what things cost."""

from __future__ import annotations

from collections.abc import Hashable

_FIRST_CHANCE, _PRIOR_WEIGHT = 0.7, 3.0
_BLEND, _OUTLIER = 0.2, 1.5
_FIRST_TRUST, _MOST_TRUST = 64, 2048  # steps after which a cost's excess counts half
_ALLOWED_SHARE, _FIRST_ALLOWANCE, _MOST_ALLOWANCE = 0.005, 20.0, 2000.0


class Chances:
    """The chance that a token is accepted if those before it were, by label.

    Evidence fades with each token decoded, and the estimate goes back to that of `wider`, or to a
    hopeful guess. So a drafter that has lost is tried again, now and then.
    """

    def __init__(self, half_life: float, wider: Chances | None = None) -> None:
        self._fade, self._wider = 0.5 ** (1 / half_life), wider
        self._now = 0
        self._counts: dict[Hashable, tuple[float, float, int]] = {}  # right, tried, as of when

    def of(self, label: Hashable) -> float:
        right, tried = self._faded(label)
        prior = self._wider.of(label) if self._wider else _FIRST_CHANCE
        return (right + prior * _PRIOR_WEIGHT) / (tried + _PRIOR_WEIGHT)

    def record(self, label: Hashable, accepted: bool) -> None:
        right, tried = self._faded(label)
        self._counts[label] = right + accepted, tried + 1, self._now
        if self._wider:
            self._wider.record(label, accepted)

    def age(self, tokens: int) -> None:
        self._now += tokens
        if self._wider:
            self._wider.age(tokens)

    def _faded(self, label: Hashable) -> tuple[float, float]:
        right, tried, then = self._counts.get(label, (0.0, 0.0, 0))
        kept = self._fade ** (self._now - then)
        return right * kept, tried * kept


class Costs:
    """What a unit of each kind of work costs, in plain steps. Unmeasured work counts as cheap.

    A cost sinks back towards that guess, so that one bad spell does not rule a choice out. Each
    measurement doubles the time that this takes.
    """

    def __init__(self) -> None:
        self._known: dict[Hashable, tuple[float, int, int]] = {}  # cost, as of when, and trust
        self._now = 0

    def of(self, kind: Hashable, guess: float) -> float:
        cost, then, trust = self._known.get(kind, (guess, 0, 1))
        return float(cost - max(cost - guess, 0) * (1 - 0.5 ** ((self._now - then) / trust)))

    def record(self, kind: Hashable, cost: float) -> None:
        old, _, trust = self._known.get(kind, (None, 0, _FIRST_TRUST // 2))
        old = old and min(old, _OUTLIER * cost)  # a stall only ever adds time
        self._known[kind] = max(blend(old, cost), 1e-4), self._now, min(2 * trust, _MOST_TRUST)

    def age(self) -> None:
        self._now += 1


class Allowance:
    """The plain steps that drafters which take time may still lose. It bounds trying them."""

    def __init__(self) -> None:
        self.steps = _FIRST_ALLOWANCE

    def add(self, steps: float) -> None:
        """What drafting has saved, or if negative, lost."""
        self.steps = min(self.steps + steps, _MOST_ALLOWANCE)

    def age(self) -> None:
        self.add(_ALLOWED_SHARE)


def blend(old: float | None, new: float) -> float:
    """A running mean that a stall, such as another program's turn on the core, hardly moves."""
    return old + _BLEND * (min(new, _OUTLIER * old) - old) if old else new
