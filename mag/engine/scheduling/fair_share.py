"""Shares the device's time and its slots between clients, however many requests each sends."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable
from typing import Protocol, TypeVar

from mag.engine.request import Request

Client = tuple[str, str]  # an account's cache salt, and an agent's name


def client_of(request: Request) -> Client:
    return request.cache_salt, request.agent


class Queued(Protocol):
    """As much of a sequence as fairness sees."""

    arrival: int

    @property
    def client(self) -> Client: ...


Q = TypeVar("Q", bound=Queued)


class FairShare:
    """Start-time fair queueing: the client that has had the least service goes next.

    A client earns no credit while it asks for nothing: it comes back level with the last served.
    """

    def __init__(self) -> None:
        self._service: dict[Client, int] = {}  # microseconds, of the clients that are ahead
        self._now = 0  # what the client served last had had before

    def next_client(self, seqs: Iterable[Queued]) -> Client:
        return min(seqs, key=lambda seq: (self._of(seq.client), seq.arrival)).client

    def charge(self, client: Client, microseconds: int) -> None:
        self._now = self._of(client)
        self._service = {each: had for each, had in self._service.items() if had > self._now}
        self._service[client] = self._now + max(microseconds, 1)

    def admission_order(self, waiting: Iterable[Q], running: Collection[Queued]) -> list[Q]:
        """Clients take turns, from the one with the fewest running. `waiting` is by arrival."""
        counts, places = Counter(seq.client for seq in running), {}
        for seq in waiting:
            places[seq] = counts[seq.client], self._of(seq.client)
            counts[seq.client] += 1
        return sorted(places, key=places.__getitem__)

    def _of(self, client: Client) -> int:
        return self._service.get(client, self._now)


def victim(running: Collection[Q], waiting: Queued | None = None) -> Q | None:
    """The sequence to preempt: the latest of the client that has the most running.

    For the sake of one that is `waiting`, only if its client would even then have no more.
    """
    counts = Counter(seq.client for seq in running)
    latest = max(running, key=lambda seq: (counts[seq.client], seq.arrival), default=None)
    if latest and waiting and counts[latest.client] < counts[waiting.client] + 2:
        return None
    return latest
