"""Turns a share of the time into bursts of work and rests. It reads no clock of its own."""

_PERIOD = 0.08  # seconds of one burst and its rest: far shorter than a die takes to warm
_SHORTEST_BURST = 0.02  # each burst fills and drains the device's queue, which costs a little
_MOST_CREDIT = 0.02  # makes up for a rest that ran long, and lets no idle time be saved up


class Pacer:
    """Time earns credit at the rate `share`, and work spends it at the rate 1.

    The debt is in seconds of work, so a new share shortens or lengthens a rest that has begun.
    """

    def __init__(self, now: float) -> None:
        self.share = 1.0  # any thread may set it
        self.resting = False
        self.worked = self.rested = 0.0  # seconds in all; the remainder was idle
        self._credit = self._burst = 0.0
        self._counted = now

    @property
    def tired(self) -> bool:
        """A rest is due, once the device has finished what is queued."""
        return self._credit < 0 and self._burst >= max(_SHORTEST_BURST, self.share * _PERIOD)

    @property
    def rest_left(self) -> float:
        return -self._credit / self.share

    def count(self, now: float, *, busy: bool) -> None:
        """Book the time since the last call."""
        seconds, self._counted, share = now - self._counted, now, self.share
        if self.resting:
            self.rested += seconds
        elif busy:
            self.worked += seconds
            self._burst += seconds
            self._credit -= seconds
        self._credit = 0.0 if share >= 1 else min(_MOST_CREDIT, self._credit + share * seconds)
        self.resting &= self._credit < 0

    def rest(self) -> None:
        self.resting, self._burst = self._credit < 0, 0.0
