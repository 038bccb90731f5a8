"""How far tuning has come, as plain data for snapshots."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class TaskProgress:
    """One op at one size of step."""

    name: str
    shape: str  # sessions x tokens
    share: float  # of that step's time
    tried: int
    candidates: int
    default_us: float | None = None
    best_us: float | None = None
    limit_share: float | None = None  # the best's bytes a second, of the most that was measured
    device: str = ""  # where it is measured, if the model is split


@dataclass(frozen=True)
class TuningProgress:
    """How far the tuner has got with a model."""

    state: Literal["waiting", "running", "done"] = "waiting"
    done: int = 0
    total: int = 0
    seconds_used: float = 0.0
    seconds_budget: float = 0.0
    tasks: tuple[TaskProgress, ...] = ()
