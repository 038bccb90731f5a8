"""How many requests the engine accepts at once: in all, and from each person."""

from collections import Counter

from mag.engine.errors import InvalidRequestError, QueueFullError
from mag.engine.person import Person

TEAM_SHARE = 0.75  # of the places that the others leave, which one person of a team may take


class Quota:
    """Counts the requests that are running or waiting. Its user holds a lock."""

    def __init__(self, places: int) -> None:
        self._places = places
        self._held: Counter[Person] = Counter()

    def take(self, person: Person, count: int) -> None:
        """All or none."""
        own, total = self._held[person], self._held.total()
        if (limit := person.max_requests) is not None and own + count > limit:
            most = f"the limit of {person.name}'s key is {limit} at once"
            if count > limit:
                raise InvalidRequestError(f"this asks for {count} replies, and {most}")
            raise QueueFullError(f"{_yours(own)}, and {most}: try again when one has ended")
        if total + count > self._places:
            raise QueueFullError(f"{total} requests are in the queue: try again soon")
        if person.in_team and own + count > max(1, TEAM_SHARE * (self._places - total + own)):
            rest = "the rest of the queue is kept for other people"
            raise QueueFullError(f"{_yours(own)}, and {rest}: try again soon")
        self._held[person] += count

    def give_back(self, person: Person) -> None:
        self._held -= Counter([person])


def _yours(count: int) -> str:
    return f"{count} of your requests {'is' if count == 1 else 'are'} running or waiting"
