"""The governor's part of a snapshot."""

from dataclasses import dataclass
from typing import Literal

Name = Literal["compute", "temperature", "power"]  # the limits that pace

LIMIT_UNITS = {"compute": "%", "temperature": "°C", "power": " W"}  # as written after a number


@dataclass(frozen=True)
class Limits:
    """What the user has allowed."""

    compute: float = 100.0  # percent of the time
    temperature: float | None = None  # °C
    power: float | None = None  # W
    memory: int | None = None  # bytes on a device


@dataclass(frozen=True)
class ScopedLimits:
    """The limits of a device that has some of its own, or the common ones of a box."""

    limits: Limits
    device: str = ""
    box: str = ""


@dataclass(frozen=True)
class EnergyReading:
    """What the devices have drawn, as a count that only rises."""

    time: float  # monotonic seconds
    joules: float


@dataclass(frozen=True)
class GovernorStatus:
    """What one device's limits, or those of all, are doing to the engine now."""

    share: float = 1.0  # of the time, that the engine may work
    holding: Name | None = None  # the limit that is making it rest now
    unreachable: bool = False  # that limit is exceeded even at the least share
    blind: tuple[Name, ...] = ()  # limits that are set, on a device without their sensor
    celsius: float | None = None  # the highest
    watts: float | None = None
    joules_per_token: float | None = None  # the whole draw, while tokens are decoded
