"""The closed loops: from readings to the share of the time that the engine may work."""

import math
from dataclasses import dataclass

from mag.engine.status.governor import Limits, Name

LEAST_SHARE = 0.05  # a target that cannot be met slows replies, and never stops them

_POWER_RATE = 1.0  # e-folds of the share a second, for an error as large as the target
_HEAT_GAIN = 0.04  # share per °C
_HEAT_RATE = 0.03  # share per °C and second
_PRESSURE_DEGREES = 1.0  # for a level; small, since a level takes many seconds to change
_HEAT_SMOOTHING = 0.4  # seconds; thermometers give whole degrees, and ripple with each burst


@dataclass(frozen=True)
class SensorSample:
    """One reading of a device."""

    seconds: float  # since the last
    celsius: float | None
    watts: float | None  # the mean over that time
    demand: float  # the part of that time in which the engine had work, resting or not
    pressure: int | None = None  # as `Gauge.pressure` gives it

    def heat(self, target: float) -> float | None:
        """Without a thermometer, any thermal pressure counts as being above the target."""
        if self.celsius is not None or self.pressure is None:
            return self.celsius
        return target + _PRESSURE_DEGREES * (self.pressure - 0.5)


def smoothed(old: float | None, new: float, seconds: float, memory: float) -> float:
    return new if old is None else new + (old - new) * math.exp(-seconds / memory)


def _clamp(share: float) -> float:
    return min(1.0, max(LEAST_SHARE, share))


class PowerLoop:
    """Integrates the relative error into the share's logarithm.

    The mean draw then equals the target however the readings ripple, and since draw grows at
    most in proportion to the share, one rate is stable for a 15 W laptop and a 700 W card.
    """

    def __init__(self, share: float) -> None:
        self.share = _clamp(share)

    def update(self, target: float, watts: float, sample: SensorSample) -> float:
        step = _POWER_RATE * min(sample.seconds, 0.5) * (target - watts) / target
        if step > 0:
            step *= sample.demand  # an idle device says nothing of what a busy one would draw
        self.share = _clamp(self.share * math.exp(max(step, -1.0)))
        return self.share


class HeatLoop:
    """Proportional and integral. A die follows its load within seconds, and its cooler slowly."""

    def __init__(self, share: float) -> None:
        self._base = _clamp(share)
        self._celsius: float | None = None

    def update(self, target: float, celsius: float, sample: SensorSample) -> float:
        self._celsius = smoothed(self._celsius, celsius, sample.seconds, _HEAT_SMOOTHING)
        error = target - self._celsius
        step = _HEAT_RATE * min(sample.seconds, 0.5) * error
        self._base = _clamp(self._base + (step * sample.demand if step > 0 else step))
        return _clamp(self._base + _HEAT_GAIN * error)


class Controller:
    """Each limit allows a share, and the least of them holds."""

    def __init__(self) -> None:
        self.allowed: dict[Name, float] = {}  # by the loops that have a target and a reading
        self._power: PowerLoop | None = None
        self._heat: HeatLoop | None = None

    def least(self, limits: Limits) -> tuple[Name, float]:
        shares: dict[Name, float] = {"compute": limits.compute / 100}
        shares |= {name: s for name, s in self.allowed.items() if getattr(limits, name) is not None}
        return min(shares.items(), key=lambda item: item[1])

    def update(self, limits: Limits, sample: SensorSample) -> None:
        share = self.least(limits)[1]
        allowed: dict[Name, float] = {}
        if limits.power is None or sample.watts is None:
            self._power = None
        else:
            # A first guess that is never too low, since some of the draw is there at rest too.
            self._power = self._power or PowerLoop(share * limits.power / max(sample.watts, 1e-3))
            allowed["power"] = self._power.update(limits.power, sample.watts, sample)
        if limits.temperature is None or (heat := sample.heat(limits.temperature)) is None:
            self._heat = None
        else:
            self._heat = self._heat or HeatLoop(share if heat > limits.temperature else 1)
            allowed["temperature"] = self._heat.update(limits.temperature, heat, sample)
        self.allowed = allowed
