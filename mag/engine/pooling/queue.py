"""The requests that wait for a pooling model, and which inputs a step holds. No torch."""

from __future__ import annotations

import bisect
import contextlib
import math
from collections import defaultdict, deque
from collections.abc import Sequence
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass, field

import numpy as np
import numpy.typing as npt

from mag.engine.scheduling.fair_share import Client, FairShare
from mag.engine.scheduling.timings import Timings
from mag.engine.spec import ModelSpec

Results = npt.NDArray[np.float32]


@dataclass(eq=False)
class PoolingRequest:
    """One request's inputs. Cancelling its `future` drops those that have not run."""

    model: ModelSpec
    inputs: Sequence[npt.NDArray[np.int32]]  # as `inputs.py` makes them
    arrival: int  # a ticket
    client: Client = field(default_factory=Client)
    future: Future[Results] = field(default_factory=Future)
    taken: int = 0  # inputs that steps have taken
    results: list[Results] = field(default_factory=list)  # a row for each input that has run
    error: Exception | None = None
    timings: Timings = field(default_factory=Timings)

    @property
    def tokens(self) -> int:
        return sum(map(len, self.inputs))

    @property
    def done(self) -> bool:
        return bool(self.error) or len(self.results) == len(self.inputs) or self.future.cancelled()

    def answer(self) -> None:
        with contextlib.suppress(InvalidStateError):  # it may be cancelled at any moment
            if self.error:
                self.future.set_exception(self.error)
            elif not self.future.cancelled():
                self.future.set_result(np.stack(self.results))


Taken = list[tuple[PoolingRequest, npt.NDArray[np.int32]]]


class PoolingQueue:
    """Clients get fair shares of the tokens.

    One client's requests take turns, an input each, so a query does not wait for a repository.
    """

    def __init__(self) -> None:
        self.requests: list[PoolingRequest] = []  # whose turn is next comes first
        self.barrier = math.inf  # those that arrived from this ticket on are held back
        self._fair_share = FairShare()

    @property
    def ticket(self) -> float:
        return min((each.arrival for each in self.requests if not each.done), default=math.inf)

    def take(self, usual: int, sizes: Sequence[int]) -> Taken:
        """A step's inputs: `usual` tokens of them, or up to the size that its first one needs."""
        taken: Taken = []
        room, ready = usual, self._ready()
        while ready:
            client = self._fair_share.next_client(own[0] for own in ready.values())
            request = ready[client].popleft()
            words = request.inputs[request.taken]
            if not taken:
                room = max(usual, sizes[bisect.bisect_left(sizes, len(words))])
            if len(words) <= room:
                taken.append((request, words))
                request.timings.enter("prefill")
                room, request.taken = room - len(words), request.taken + 1
                self.requests.remove(request)
                self.requests.append(request)
                self._fair_share.charge(request.client, len(words))
                if request.taken < len(request.inputs):
                    ready[client].append(request)
            if not ready[client]:
                del ready[client]
        return taken

    def take_done(self) -> list[PoolingRequest]:
        done = [request for request in self.requests if request.done]
        for request in done:
            self.requests.remove(request)
        return done

    def fail(self, error: Exception) -> None:
        for request in self.requests:
            if not request.done:
                request.error = error

    def _ready(self) -> dict[Client, deque[PoolingRequest]]:
        ready: dict[Client, deque[PoolingRequest]] = defaultdict(deque)
        for each in self.requests:
            if not each.done and each.taken < len(each.inputs) and each.arrival < self.barrier:
                ready[each.client].append(each)
        return ready
