"""The requests that wait for a pooling model, and which inputs a step holds. No torch."""

from __future__ import annotations

import bisect
import contextlib
import math
from collections.abc import Sequence
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass, field

import numpy as np
import numpy.typing as npt

from mag.engine.spec import ModelSpec

Results = npt.NDArray[np.float32]


@dataclass(eq=False)
class PoolingRequest:
    """One request's inputs. Cancelling its `future` drops those that have not run."""

    model: ModelSpec
    inputs: Sequence[npt.NDArray[np.int32]]  # as `inputs.py` makes them
    arrival: int  # a ticket
    future: Future[Results] = field(default_factory=Future)
    taken: int = 0  # inputs that steps have taken
    results: list[Results] = field(default_factory=list)  # a row for each input that has run
    error: Exception | None = None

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
    """Requests take turns, an input each, so a query does not wait for a whole repository."""

    def __init__(self) -> None:
        self.requests: list[PoolingRequest] = []  # whose turn is next comes first
        self.barrier = math.inf  # those that arrived from this ticket on are held back

    @property
    def ticket(self) -> float:
        return min((each.arrival for each in self.requests if not each.done), default=math.inf)

    def take(self, usual: int, sizes: Sequence[int]) -> Taken:
        """A step's inputs: `usual` tokens of them, or up to the size that its first one needs."""
        taken: Taken = []
        room, ready = usual, self._ready()
        while ready:
            request = ready.pop(0)
            words = request.inputs[request.taken]
            if not taken:
                room = max(usual, sizes[bisect.bisect_left(sizes, len(words))])
            if len(words) <= room:
                taken.append((request, words))
                room, request.taken = room - len(words), request.taken + 1
                self.requests.remove(request)
                self.requests.append(request)
                ready += [request] * (request.taken < len(request.inputs))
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

    def _ready(self) -> list[PoolingRequest]:
        unfinished = (r for r in self.requests if not r.done and r.taken < len(r.inputs))
        return [request for request in unfinished if request.arrival < self.barrier]
