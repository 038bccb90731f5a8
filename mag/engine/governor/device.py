"""One device's loops, and what its sensors last said."""

from dataclasses import replace

from mag.engine.governor.loops import LEAST_SHARE, Controller, SensorSample, smoothed
from mag.engine.status.governor import GovernorStatus, Limits, Name

SHOWN_SMOOTHING = 1.5  # seconds


class GovernedDevice:
    """Says what share of the time its limits let the engine work."""

    def __init__(self) -> None:
        self.controller = Controller()
        self._measured = GovernorStatus()
        self._missing: tuple[Name, ...] = ()  # sensors, once it has been read

    def update(
        self, limits: Limits, sample: SensorSample, token_rate: float | None, counted: bool = True
    ) -> None:
        """A draw that is part of another device's is not `counted`, though its limit holds."""
        self.controller.update(limits, sample)
        readings: dict[Name, float | None] = {"temperature": sample.heat(0), "power": sample.watts}
        self._missing = tuple(name for name, reading in readings.items() if reading is None)
        watts = joules = None
        if counted and sample.watts is not None:
            watts = smoothed(self._measured.watts, sample.watts, sample.seconds, SHOWN_SMOOTHING)
            joules = watts / token_rate if token_rate else None
        self._measured = GovernorStatus(
            celsius=sample.celsius, watts=watts, joules_per_token=joules
        )

    def status(self, limits: Limits, held_to: float | None) -> GovernorStatus:
        """`held_to`: the engine's share, if it has had to rest of late."""
        name, share = self.controller.least(limits)
        held = held_to is not None and share <= held_to < 1
        return replace(
            self._measured,
            share=share,
            holding=name if held else None,
            unreachable=held and name != "compute" and share <= LEAST_SHARE,
            blind=tuple(name for name in self._missing if getattr(limits, name)),
        )
