"""The governor's part of a snapshot."""

from dataclasses import dataclass

from mag.engine.governor.limits import Name


@dataclass(frozen=True)
class GovernorStatus:
    share: float = 1.0  # of the time, that the engine may work
    holding: Name | None = None  # the limit that is making it rest now
    unreachable: bool = False  # that limit is exceeded even at the least share
    blind: tuple[Name, ...] = ()  # limits that are set, on a device without their sensor
    celsius: float | None = None  # of the compute device
    watts: float | None = None
    joules_per_token: float | None = None  # the device's whole draw, while tokens are decoded
