"""What the server and a replica's process say to each other.

Beside these, a replica sends its `Snapshot`s, `RequestRecord`s and `LogRecord`s as they are.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from mag.engine import Command, EngineOptions, Event
from mag.errors import MagError
from mag.library import LocalModel
from mag.replicas.rules import PackedRequest
from mag.replicas.sharing import Prefix


class ReplicaSetup(NamedTuple):
    """The first message to a replica."""

    options: EngineOptions
    cpus: frozenset[int]  # to pin it to, if any
    files: LocalModel
    table: str | None  # of config.toml, that the model is served by
    identity: str  # that its checkpoint must have
    handover: Path | None  # as for `SharingEngine`
    log_level: int


class Submit(NamedTuple):
    """Requests to queue together, by their numbers."""

    requests: dict[int, PackedRequest]


class Abort(NamedTuple):
    """Cancel a request."""

    number: int


class Prewarm(NamedTuple):
    """As `Engine.prewarm`."""

    request: PackedRequest


class Adopt(NamedTuple):
    """As `SharingEngine.adopt`."""

    prefix: Prefix


class Export(NamedTuple):
    """As `SharingEngine.export`."""

    number: int
    prefix: Prefix


class Obey(NamedTuple):
    """As `Engine.command`."""

    number: int
    command: Command


class Stop:
    """Save the cached prefixes, and end."""


class Answer(NamedTuple):
    """To an `Export` or an `Obey`."""

    number: int
    error: MagError | None = None


class Events(NamedTuple):
    """Of one request."""

    number: int
    events: Sequence[Event]
