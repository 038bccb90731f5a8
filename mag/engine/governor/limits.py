"""The limits that a user can set, their ranges, and the file that remembers them."""

import json
import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from mag import paths
from mag.engine.errors import InvalidRequestError
from mag.engine.status.governor import Limits, ScopedLimits
from mag.errors import MagError, cause_of, quoted
from mag.settings import parse_size

log = logging.getLogger(__name__)

_VERSION = 1
_LOCK_SECONDS = 5
_UNREADABLE = (OSError, ValueError, RecursionError, MagError)

RANGES = {  # least, most, and the words for it
    "compute": (1, 100, "a percentage from 1 to 100"),
    "temperature": (20, 110, "degrees Celsius from 20 to 110"),
    "power": (1, 5000, "watts from 1 to 5000"),
    "memory": (1 << 20, 2**63, "a size such as 8GiB, at least 1MiB"),
}
_UNITS = {"compute": "%", "temperature": "°cC", "power": "wW"}


@dataclass(frozen=True)
class LimitTable:
    """The limits that are set: the common ones, and over them those that devices have."""

    common: Mapping[str, Any] = field(default_factory=dict)
    devices: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # by label

    def of(self, device: str | None = None) -> Limits:
        return Limits(**{**self.common, **self.devices.get(device or "", {})})

    @property
    def scoped(self) -> tuple[ScopedLimits, ...]:
        return tuple(ScopedLimits(self.of(device), device) for device in sorted(self.devices))

    def changed(self, changes: Mapping[str, Any], device: str | None = None) -> Self:
        """Where a device's own limit is lifted, the common one holds again."""
        before = self.common if device is None else self.devices.get(device, {})
        after = {name: value for name, value in {**before, **changes}.items() if value is not None}
        if device is None:
            return type(self)(after, self.devices)
        devices = {**self.devices, device: after}
        return type(self)(self.common, {name: own for name, own in devices.items() if own})

    def within(self, memory: int) -> Self:
        """With that for the common cap, and no device's own above it."""
        table = self.changed({"memory": memory})
        for device, own in self.devices.items():
            if own.get("memory", 0) > memory:
                table = table.changed({"memory": None}, device)
        return table


def parse(changes: Mapping[str, object]) -> dict[str, Any]:
    """Values for a `LimitTable`, from numbers or text. "off" becomes `None`, which lifts one."""
    if unknown := [name for name in changes if name not in RANGES]:
        raise InvalidRequestError(
            f"there is no limit {quoted(unknown[0])}: the limits are {', '.join(RANGES)}"
        )
    return {name: _value(name, given) for name, given in changes.items()}


def _value(name: str, given: object) -> float | None:
    if given is None or (isinstance(given, str) and given.lower() in ("off", "none", "auto")):
        return None
    least, most, expected = RANGES[name]
    try:
        number = given
        if isinstance(given, str):
            text = given.strip()
            number = parse_size(text) if name == "memory" else float(text.rstrip(_UNITS[name]))
        if type(number) is not bool and isinstance(number, int | float) and least <= number <= most:
            return int(number) if name == "memory" else float(number)
    except ValueError:
        pass
    raise InvalidRequestError(f"the {name} limit must be {expected}, or off, not {quoted(given)}")


def usual_file() -> Path:
    return paths.config_dir() / "limits.json"


def recall(path: Path) -> LimitTable:
    """What was remembered. A damaged file must not keep the server from starting."""
    try:
        return _read(path)
    except _UNREADABLE as error:
        log.warning(
            "the limits in %s are ignored (%s): set them again with `mag limit`",
            path,
            cause_of(error),
        )
        return LimitTable()


def remember(path: Path, changes: Mapping[str, Any], device: str | None = None) -> None:
    """Only what changed is written, so that a `--memory` flag does not outlive its process.

    Other mags may be writing theirs at the same time.
    """
    from filelock import FileLock  # slow to import, and `mag --help` comes this way

    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock"), timeout=_LOCK_SECONDS):
        try:
            earlier = _read(path)
        except _UNREADABLE as error:
            earlier, kept = LimitTable(), path.replace(path.with_suffix(".old.json"))
            log.warning(
                "%s could not be read (%s), and is kept as %s", path, cause_of(error), kept.name
            )
        table = earlier.changed(changes, device)
        record = {"version": _VERSION, "limits": table.common, "devices": table.devices}
        paths.write_atomically(path, json.dumps(record, indent=2).encode())


def _read(path: Path) -> LimitTable:
    try:
        record = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return LimitTable()
    match record:
        case {"version": version} if version != _VERSION:
            raise ValueError(f"it has version {quoted(version)}")
        case {"version": _, "limits": dict(limits)}:
            table, devices = LimitTable().changed(parse(limits)), record.get("devices", {})
            if not (isinstance(devices, dict) and all(type(d) is dict for d in devices.values())):
                raise ValueError('"devices" must hold the limits of each device')
            for device, own in devices.items():
                table = table.changed(parse(own), device)
            return table
    raise ValueError('it lacks "version" or "limits"')
