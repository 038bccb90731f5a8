"""Where a request's time goes."""

import time
from typing import Literal, NamedTuple

Activity = Literal["queue", "load", "prefill", "decode"]


class TimeSplit(NamedTuple):
    """Seconds, which add up to a request's whole time."""

    queue: float  # waiting for a slot, for memory or for its turn, preempted, or paused
    load: float  # its model was not loaded: waiting for room, loading and compiling
    prefill: float  # with restoring a prefix, encoding images, and catching up after preemption
    decode: float


class Timings:
    """A request's stopwatch. It runs for one activity at a time, from submission to the end."""

    def __init__(self) -> None:
        self.submitted = self._since = time.monotonic()
        self.admitted: float | None = None  # the first time
        self.first_token: float | None = None
        self.last_token = 0.0
        self.activity: Activity | None = "queue"  # None once it has ended
        self._seconds = dict.fromkeys(TimeSplit._fields, 0.0)

    @property
    def time_to_first_token(self) -> float | None:
        return None if self.first_token is None else self.first_token - self.submitted

    def enter(self, activity: Activity | None, at: float | None = None) -> None:
        """From now on, or from an earlier moment, the time goes to this. `None` ends it."""
        if self.activity not in (activity, None):
            at = max(self._since, time.monotonic() if at is None else at)
            self._seconds[self.activity] += at - self._since
            self.activity, self._since = activity, at

    def sampled(self, now: float) -> None:
        self.first_token, self.last_token = self.first_token or now, now
        self.enter("decode", now)

    def split(self) -> TimeSplit:
        """So far."""
        seconds = dict(self._seconds)
        if self.activity:
            seconds[self.activity] += time.monotonic() - self._since
        return TimeSplit(**seconds)
