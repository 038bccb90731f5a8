"""The orders of the sessions table."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from mag.engine.status.snapshot import SessionStatus
from mag.tui import wording

# Prefill and decode rank alike, or every turn would move its row.
_RANKS = {"decode": 0, "prefill": 0, "queued": 1, "paused": 2, "resting": 3}


def _activity(session: SessionStatus) -> tuple[int, float]:
    return _RANKS[session.state], -session.since if session.state == "resting" else 0.0


_KEYS: dict[str, Callable[[SessionStatus], Any]] = {  # by the column's title
    "AGENT": lambda session: wording.session_name(session).casefold(),
    "PERSON": lambda session: session.person.casefold(),
    "DEVICE": lambda session: (session.box, session.device),
    "STATE": _activity,
    "CONTEXT": lambda session: session.context_tokens,
    "CACHED": lambda session: session.cached_tokens / max(1, session.prompt_tokens),
    "OWN": lambda session: session.own_bytes,
    "SHARED": lambda session: session.shared_bytes,
    "TTFT": lambda session: session.time_to_first_token or 0.0,
    "TOK/S": lambda session: session.tokens_per_second,
    "DRAFT": lambda session: session.draft_gain or 0.0,
}
_WORDS = ("AGENT", "PERSON", "DEVICE", "STATE")  # which rise at first; figures fall


def sortable(title: str) -> bool:
    return title in _KEYS


@dataclass(frozen=True)
class Order:
    """A column and a direction. By default, running sessions come first."""

    title: str = "STATE"
    falling: bool = False

    def by(self, title: str) -> "Order":
        """The same column again turns the order round."""
        return Order(title, not self.falling if title == self.title else title not in _WORDS)

    def apply(self, sessions: Iterable[SessionStatus]) -> list[SessionStatus]:
        """Among equals, running sessions come first."""
        return sorted(sorted(sessions, key=_activity), key=_KEYS[self.title], reverse=self.falling)
