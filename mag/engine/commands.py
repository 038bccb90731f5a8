"""What the workbench and the control routes can ask of the engine.

A `model` of `None` means the default model, except in `Unload`.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Annotated, Any, Literal

from mag.engine.errors import InvalidRequestError
from mag.engine.governor import limits
from mag.errors import quoted
from mag.kernels.backends import select
from mag.validation import first_problem

if TYPE_CHECKING:
    from pydantic import TypeAdapter


@dataclass(frozen=True)
class Load:
    """Load a served model, or else find it by path or hub id, downloading it if need be."""

    model: str | None = None
    default: bool = True  # make it the default model
    kind: Literal["load"] = "load"


@dataclass(frozen=True)
class Unload:
    """Unload once running replies have ended, or give up a download or a load."""

    model: str | None = None  # None: all of them
    kind: Literal["unload"] = "unload"
    forget: bool = False  # stop serving it, and its variants


@dataclass(frozen=True)
class Pause:
    """Hold a session, now and in its later turns."""

    session: str  # a `SessionStatus.id`
    kind: Literal["pause"] = "pause"


@dataclass(frozen=True)
class Resume:
    """Let a paused session go on."""

    session: str
    kind: Literal["resume"] = "resume"


@dataclass(frozen=True)
class Cancel:
    """End a session's running request."""

    session: str
    kind: Literal["cancel"] = "cancel"


@dataclass(frozen=True)
class Tune:
    """`start` loads the model if need be; `redo` begins again with a fresh budget."""

    action: Literal["start", "stop", "redo"] = "start"
    model: str | None = None
    seconds: float | None = None  # None: the usual budget
    kind: Literal["tune"] = "tune"


@dataclass(frozen=True)
class Release:
    """Move every cached prefix that no request is using off the compute device."""

    kind: Literal["release"] = "release"


@dataclass(frozen=True)
class Limit:
    """Change the governor's limits. `None` leaves one as it is, and "off" lifts it."""

    compute: float | str | None = None  # percent
    temperature: float | str | None = None  # °C
    power: float | str | None = None  # W
    memory: int | str | None = None  # bytes, or a size with its unit
    kind: Literal["limit"] = "limit"
    device: str | None = None  # only for this one; None: for each that has no limit of its own
    box: str | None = None  # in a cluster, only on this machine

    @staticmethod
    def of(changes: Mapping[str, object]) -> "Limit":
        """Here, a `None` lifts its limit. The keys `device` and `box` say where."""
        given = dict(changes)
        values: dict[str, Any] = {key: given.pop(key, None) for key in ("device", "box")}
        for key, name in values.items():
            if not (name is None or isinstance(name, str)):
                raise InvalidRequestError(f"the {key} must be a name, not {quoted(name)}")
        if values["device"]:
            (values["device"],) = select.labelled([values["device"]])
        values |= {name: new or "off" for name, new in limits.parse(given).items()}
        return Limit(**values)

    def changes(self) -> dict[str, Any]:
        given = {name: getattr(self, name) for name in limits.RANGES}
        return limits.parse({name: value for name, value in given.items() if value is not None})


@dataclass(frozen=True)
class Measure:
    """Measure bandwidths. Running replies stand still for a moment, and lower the figures."""

    kind: Literal["measure"] = "measure"


Command = Load | Unload | Pause | Resume | Cancel | Tune | Release | Limit | Measure


def command_to_json(command: Command) -> dict[str, Any]:
    return dict(_adapter().dump_python(command, mode="json"))


def command_from_json(data: object) -> Command:
    """`data` is parsed JSON, such as `{"kind": "pause", "session": "3"}`."""
    from pydantic import ValidationError

    try:
        return _adapter().validate_python(data)
    except ValidationError as error:
        raise InvalidRequestError(f"bad command: {first_problem(error, data)}") from None


@cache
def _adapter() -> "TypeAdapter[Command]":
    from pydantic import Field, TypeAdapter  # slow to import, and `mag --help` comes this way

    return TypeAdapter(Annotated[Command, Field(discriminator="kind")])
