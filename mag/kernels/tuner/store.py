"""Tuning results on disk: one JSON file for each device, toolchain and kernel source."""

from __future__ import annotations

import hashlib
import logging

from filelock import FileLock
from pydantic import BaseModel, ValidationError

from mag import paths

VERSION = 1
log = logging.getLogger(__name__)


class Result(BaseModel):
    config: dict[str, int]
    default_us: float
    best_us: float
    tried: int
    limit_share: float | None = None


class Results(BaseModel):
    version: int = VERSION
    fingerprint: str
    tasks: dict[str, Result] = {}
    finished: set[str] = set()  # digests of the task lists whose budget has been spent


class Store:
    def __init__(self, fingerprint: str) -> None:
        self._fingerprint = fingerprint
        digest = hashlib.sha256(fingerprint.encode()).hexdigest()[:16]
        self.path = paths.data_dir() / "tuning" / f"v{VERSION}-{digest}.json"

    def load(self) -> Results:
        """A missing or damaged file only means that tuning runs again."""
        try:
            results = Results.model_validate_json(self.path.read_bytes())
            if (results.version, results.fingerprint) == (VERSION, self._fingerprint):
                return results
        except FileNotFoundError:
            pass
        except (OSError, ValidationError):
            log.warning("%s cannot be read, so tuning starts afresh", self.path)
        return Results(fingerprint=self._fingerprint)

    def add(self, tasks: dict[str, Result], finished: str | None = None) -> None:
        """Merge with what other processes have saved. A failure costs only the next start's time."""
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(self.path.with_suffix(".lock"), timeout=2):
                results = self.load()
                results.tasks |= tasks
                results.finished |= {finished} if finished else set()
                paths.write_atomically(self.path, results.model_dump_json(indent=1).encode())
        except OSError as error:
            log.warning("tuning results were not saved to %s: %s", self.path, error)
