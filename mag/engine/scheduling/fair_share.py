"""Shares the device's time and its slots between people, and each one's share between their agents.

So neither more requests nor more agents' names get a person more.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable
from typing import NamedTuple, Protocol, TypeVar

from mag.engine.person import OWNER, Person
from mag.engine.request import Request


class Client(NamedTuple):
    """One agent of one person."""

    person: Person = OWNER
    agent: str = ""


def client_of(request: Request) -> Client:
    return Client(request.person, request.agent)


class Queued(Protocol):
    """As much of a request as fairness sees."""

    arrival: int

    @property
    def client(self) -> Client: ...


Q = TypeVar("Q", bound=Queued)


class _VirtualTime:
    """The service that each of some rivals has had.

    A rival earns no credit while it asks for nothing: it comes back level with the last served.
    """

    def __init__(self) -> None:
        self._ahead: dict[Hashable, float] = {}
        self._now = 0.0  # what the rival served last had had before

    def of(self, rival: Hashable) -> float:
        return self._ahead.get(rival, self._now)

    def charge(self, rival: Hashable, service: float) -> None:
        self._now = self.of(rival)
        self._ahead = {each: had for each, had in self._ahead.items() if had > self._now}
        self._ahead[rival] = self._now + service


class FairShare:
    """Hierarchical start-time fair queueing.

    The person who has had the least service for their weight goes next, with their agent that has.
    """

    def __init__(self) -> None:
        self._people = _VirtualTime()
        self._agents: dict[Person, _VirtualTime] = defaultdict(_VirtualTime)

    def next_client(self, seqs: Iterable[Queued]) -> Client:
        clients = [seq.client for seq in sorted(seqs, key=lambda seq: seq.arrival)]
        person = min((client.person for client in clients), key=self._people.of)
        own = (client for client in clients if client.person == person)
        return min(own, key=lambda client: self._agents[person].of(client.agent))

    def charge(self, client: Client, service: int) -> None:
        """`service` is in any one unit, such as microseconds."""
        person, service = client.person, max(service, 1)
        self._people.charge(person, service / person.weight)
        self._agents[person].charge(client.agent, service)

    def admission_order(self, waiting: Iterable[Q], running: Collection[Queued]) -> list[Q]:
        """People take turns, from the one with the fewest running for their weight.

        A person's agents take that person's turns in the same way. `waiting` is by arrival, and
        those past their person's `max_running` are left out.
        """
        by_client, among_own = Counter(seq.client for seq in running), {}
        for seq in waiting:
            person, agent = client = seq.client
            among_own[seq] = by_client[client], self._agents[person].of(agent)
            by_client[client] += 1
        by_person, places = Counter(seq.client.person for seq in running), {}
        for seq in sorted(among_own, key=among_own.__getitem__):
            person = seq.client.person
            count = by_person[person]
            if person.max_running is None or count < person.max_running:
                places[seq] = count / person.weight, self._people.of(person), seq.arrival
                by_person[person] += 1
        return sorted(places, key=places.__getitem__)


def victim(running: Collection[Q], waiting: Queued | None = None) -> Q | None:
    """The sequence to preempt: the latest of the busiest agent of the busiest person.

    For the sake of one that is `waiting`, only if that would not turn the tables: another person
    must keep at least as many for their weight, or another of its own person's agents as many.
    Whatever the weights, a person with none running gets a slot from one who has several.
    """
    by_client = Counter(seq.client for seq in running)
    by_person = Counter(seq.client.person for seq in running)

    def kept(seq: Queued) -> float:
        return (by_person[seq.client.person] - 1) / seq.client.person.weight

    def rank(seq: Queued) -> tuple[float, int, int]:
        return kept(seq), by_client[seq.client], seq.arrival

    latest = max(running, key=rank, default=None)
    if latest is None or waiting is None:
        return latest
    person = waiting.client.person
    claimed = (by_person[person] + 1) / person.weight if by_person[person] else 0
    if latest.client.person != person and kept(latest) and kept(latest) >= claimed:
        return latest
    own = max((seq for seq in running if seq.client.person == person), key=rank, default=None)
    return own if own and by_client[own.client] >= by_client[waiting.client] + 2 else None
