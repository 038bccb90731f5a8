"""All that a screen may draw, and all that it may ask for. Both are plain data."""

from dataclasses import dataclass, field
from typing import Literal

from mag.bench import BenchProgress, Row, Run
from mag.engine import Command, Snapshot
from mag.hardware import Machine, Reading, Readings
from mag.history.report import Report

Topic = Literal["bench", "models", "agents", "log", "usage"]  # read only while their screen shows


@dataclass(frozen=True)
class Benches:
    """The running benchmark and the earlier runs."""

    running: str | None = None  # the workload's name
    progress: BenchProgress | None = None
    rows: tuple[Row, ...] = ()  # of the running one
    error: str | None = None  # of the latest
    runs: tuple[Run, ...] = ()  # newest first


@dataclass(frozen=True)
class Installed:
    """A model on disk."""

    id: str
    file_bytes: int


@dataclass(frozen=True)
class Fit:
    """A model's cells in `mag models`."""

    fits: str
    memory: str
    speed: str


@dataclass(frozen=True)
class Fits:
    """What would fit the server's machine."""

    premise: str  # what the figures are for, or why there are none
    models: dict[str, Fit] = field(default_factory=dict)


@dataclass(frozen=True)
class AgentStatus:
    """Whether a coding agent is installed, and connected to mag."""

    name: str
    installed: bool
    install: str  # the command that would install it
    least_context: int
    edited: tuple[str, ...] = ()  # files with mag's entries


@dataclass(frozen=True)
class LogEntry:
    """One record of the server's log."""

    time: float
    level: Literal["info", "warning", "error"]
    message: str


@dataclass(frozen=True)
class Page:
    """What the screen of one topic needs beyond the snapshot. The other fields stay `None`."""

    bench: Benches | None = None
    models: tuple[Installed, ...] | None = None
    fits: Fits | None = None  # comes with `models`, once it has been worked out
    agents: tuple[AgentStatus, ...] | None = None
    log: tuple[LogEntry, ...] | None = None
    usage: tuple[Report, ...] | None = None  # for each of `usage_reader.PERIODS`


@dataclass(frozen=True)
class Moment:
    """One point of the history charts."""

    tokens_per_second: float
    device: Reading  # the compute device's


@dataclass(frozen=True)
class Frame:
    """All that the screens show at one moment."""

    snapshot: Snapshot
    machine: Machine
    readings: Readings
    endpoint: str  # the base URL for clients, ending in /v1; empty until the server listens
    api_key: str | None = field(default=None, repr=False)  # that the workbench holds
    problem: str | None = None  # why the rest is stale
    page: Page = field(default_factory=Page)
    history: tuple[Moment, ...] = ()  # one a second since the workbench opened, oldest first
    person: str = ""  # whose key the workbench holds; empty for the server's owner


@dataclass(frozen=True)
class RunBench:
    """The action that starts a benchmark."""

    workload: str
    parameters: dict[str, str] = field(default_factory=dict)  # as typed


@dataclass(frozen=True)
class CancelBench:
    """The action that stops the running benchmark."""


@dataclass(frozen=True)
class Connect:
    """The action that points an agent's settings at mag."""

    agent: str


@dataclass(frozen=True)
class Disconnect:
    """The action that takes mag out of an agent's settings."""

    agent: str


Action = Command | RunBench | CancelBench | Connect | Disconnect
