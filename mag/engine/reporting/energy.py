"""Shares the device's measured energy out among the requests that ran.

Between two readings of the sensor, each request gets a part in proportion to the time for which it
was loading, prefilling or decoding. For the time in which none was, the lowest draw yet seen is
taken off first, so that a brief request does not pay for a second of idling.
"""

import math
import time
from dataclasses import dataclass, replace

from mag.engine.scheduling.timings import Timings
from mag.engine.status.governor import EnergyReading
from mag.history.record import RequestRecord

_PATIENCE = 3.0  # seconds that a record waits for the reading that covers its end


@dataclass
class _Tab:
    worked: float = 0.0  # seconds, up to the last reading
    joules: float | None = None
    record: RequestRecord | None = None  # once it has ended
    ended: float = math.inf


class EnergyShares:
    """Keeps a tab for each request. Without a sensor, records pass straight through."""

    def __init__(self) -> None:
        self._tabs: dict[Timings, _Tab] = {}
        self._reading: EnergyReading | None = None
        self._idle_watts = math.inf

    def open(self, timings: Timings) -> None:
        self._tabs[timings] = _Tab()

    def close(self, timings: Timings, record: RequestRecord) -> None:
        tab = self._tabs.setdefault(timings, _Tab())
        tab.record, tab.ended = record, time.monotonic()

    def settle(self, reading: EnergyReading | None) -> list[RequestRecord]:
        """The records whose energy is now known. `None` is no sensor, and settles every one."""
        if reading and reading != self._reading:
            self._share(self._reading, reading)
        self._reading = reading
        covered = max(reading.time, time.monotonic() - _PATIENCE) if reading else math.inf
        settled = []
        for timings, tab in list(self._tabs.items()):
            if tab.record and tab.ended <= covered:
                settled.append(replace(tab.record, joules=tab.joules))
                del self._tabs[timings]
        return settled

    def _share(self, before: EnergyReading | None, after: EnergyReading) -> None:
        parts = []
        for timings, tab in self._tabs.items():
            split = timings.split()
            worked = split.load + split.prefill + split.decode
            parts.append((tab, worked - tab.worked))
            tab.worked = worked
        if before is None or after.time <= before.time:
            return
        seconds, joules = after.time - before.time, after.joules - before.joules
        self._idle_watts = min(self._idle_watts, joules / seconds)
        busy = sum(part for _, part in parts)
        joules -= self._idle_watts * max(0.0, seconds - busy)
        for tab, part in parts:
            tab.joules = (tab.joules or 0.0) + (joules * part / busy if busy else 0.0)
