"""The limits that a user can set, their ranges, and the file that remembers them."""

import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mag import paths
from mag.engine.errors import InvalidRequestError
from mag.errors import MagError, cause_of, quoted
from mag.settings import parse_size

log = logging.getLogger(__name__)

_VERSION = 1
_UNREADABLE = (OSError, ValueError, RecursionError, MagError)

RANGES = {  # least, most, and the words for it
    "compute": (1, 100, "a percentage from 1 to 100"),
    "temperature": (20, 110, "degrees Celsius from 20 to 110"),
    "power": (1, 5000, "watts from 1 to 5000"),
    "memory": (1 << 20, 2**63, "a size such as 8GiB, at least 1MiB"),
}
_UNITS = {"compute": "%", "temperature": "°cC", "power": "wW"}


def parse(changes: Mapping[str, object]) -> dict[str, Any]:
    """Values for fields of `Limits`, from numbers or text. `None` and "off" lift a limit."""
    if unknown := [name for name in changes if name not in RANGES]:
        raise InvalidRequestError(
            f"there is no limit {quoted(unknown[0])}: the limits are {', '.join(RANGES)}"
        )
    return {name: _value(name, given) for name, given in changes.items()}


def _value(name: str, given: object) -> float | None:
    if given is None or (isinstance(given, str) and given.lower() in ("off", "none", "auto")):
        return 100.0 if name == "compute" else None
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


def recall(path: Path) -> dict[str, Any]:
    """What was remembered. A damaged file must not keep the server from starting."""
    try:
        return _read(path)
    except _UNREADABLE as error:
        log.warning(
            "the limits in %s are ignored (%s): set them again with `mag limit`",
            path,
            cause_of(error),
        )
        return {}


def remember(path: Path, changes: Mapping[str, Any]) -> None:
    """Only what changed is written, so that a `--memory` flag does not outlive its process."""
    try:
        earlier = _read(path)
    except _UNREADABLE as error:
        earlier, kept = {}, path.replace(path.with_suffix(".old.json"))
        log.warning(
            "%s could not be read (%s), and is kept as %s", path, cause_of(error), kept.name
        )
    record = {"version": _VERSION, "limits": {**earlier, **changes}}
    paths.write_atomically(path, json.dumps(record, indent=2).encode())


def _read(path: Path) -> dict[str, Any]:
    try:
        record = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return {}
    match record:
        case {"version": version} if version != _VERSION:
            raise ValueError(f"it has version {quoted(version)}")
        case {"version": _, "limits": dict(limits)}:
            return parse(limits)
    raise ValueError('it lacks "version" or "limits"')
