"""Bounds the agents' names that are kept apart, since clients choose them."""

from collections import defaultdict

MOST_AGENTS = 32  # of one person
OTHER = "(other)"


class AgentNames:
    """A person's first names stay as they are, and the further ones become one."""

    def __init__(self) -> None:
        self._seen: dict[str, set[str]] = defaultdict(set)

    def of(self, person_id: str, agent: str) -> str:
        seen = self._seen[person_id]
        if len(seen) < MOST_AGENTS:
            seen.add(agent)
        return agent if agent in seen else OTHER
