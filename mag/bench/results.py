"""A run's figures with all that it takes to repeat them, and the folder of earlier runs."""

import json
import logging
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from mag import paths
from mag.errors import cause_of
from mag.validation import first_problem

log = logging.getLogger(__name__)

VERSION = 1
_LAST_DATE = 3e10  # seconds since the epoch, which every system can show
_PASSED_OVER = "%s was passed over (%s): fix or delete it"
Row = dict[str, int | float | str | None]  # by `ResultColumn.key`; None: it could not be measured
State = Literal["done", "disturbed", "cancelled", "failed"]
Unit = Literal["text", "count", "tok/s", "seconds", "bytes", "share", "nats", "ratio"]


@dataclass(frozen=True)
class ResultColumn:
    """A figure that a workload reports, with its title and unit."""

    key: str
    title: str
    unit: Unit
    plotted: bool = False  # a headline figure, worth drawing against depth


@dataclass(frozen=True)
class RunSetup:
    """What was measured. Of a server, only what it tells is known."""

    model: str
    url: str | None = None
    device: str = ""  # what the model ran on, in words
    settings: dict[str, Any] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)
    hardware: dict[str, Any] = field(default_factory=dict)  # where the benchmark itself ran


@dataclass(frozen=True)
class Run:
    """A benchmark's setup and figures, as they are stored.

    Names that came from a server or a file are untrusted text.
    """

    id: str  # sorts by time
    workload: str
    started: float  # seconds since the epoch
    seconds: float
    state: State
    parameters: dict[str, Any]
    setup: RunSetup
    columns: tuple[ResultColumn, ...]
    rows: tuple[Row, ...]
    notes: tuple[str, ...] = ()  # what a reader of the figures must know
    other_requests: int = 0  # that ran beside it. With any, it is `disturbed` and never `done`

    @property
    def caveat(self) -> str:
        """Such as `cancelled, disturbed`. Empty for a clean run."""
        words = [self.state, *["disturbed"] * bool(self.other_requests)]
        return ", ".join(word for word in dict.fromkeys(words) if word != "done")

    def to_json(self) -> dict[str, Any]:
        return {"version": VERSION, **asdict(self)}


def save(run: Run) -> None:
    paths.write_atomically(paths.bench_dir() / f"{run.id}.json", json.dumps(run.to_json()).encode())


def _checked(run: Run) -> Run:
    figures = (value for row in run.rows for value in row.values() if isinstance(value, int))
    if not 0 <= run.started < _LAST_DATE or any(abs(value) >> 64 for value in figures):
        raise ValueError("its date or a figure is out of range")
    return run


def history(workload: str | None = None) -> list[Run]:
    """Stored runs, newest first. A file that cannot be read is passed over, and left as it is."""
    from pydantic import TypeAdapter, ValidationError  # slow, and the first frame comes this way

    adapter, runs = TypeAdapter(Run), []
    for path in paths.bench_dir().glob("*.json"):
        try:
            stored = json.loads(path.read_bytes())
            if not isinstance(stored, dict) or stored.get("version") != VERSION:
                raise ValueError(f"its format is not version {VERSION}")
            runs.append(_checked(adapter.validate_python(stored)))
        except ValidationError as error:
            log.warning(_PASSED_OVER, path, first_problem(error, stored))
        except (OSError, ValueError, RecursionError) as error:
            log.warning(_PASSED_OVER, path, cause_of(error))
    runs.sort(key=lambda run: run.started, reverse=True)
    return [run for run in runs if workload in (None, run.workload)]
