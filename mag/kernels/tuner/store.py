"""Tuning results on disk: one JSON file for each device, toolchain and kernel source."""

from __future__ import annotations

import codecs
import hashlib
import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Literal, Self

from filelock import FileLock
from pydantic import BaseModel, ValidationError, model_validator

from mag import paths
from mag.errors import MagError
from mag.kernels.tuner.migration import from_v1
from mag.validation import first_problem

VERSION = 2
_LARGEST = 64 << 20
log = logging.getLogger(__name__)


class TuningResult(BaseModel):
    """The config that won one task, and how fast it was."""

    config: dict[str, int]
    default_us: float
    best_us: float
    tried: int
    limit_share: float | None = None


class TuningResults(BaseModel):
    """The results for one fingerprint. Those of version 1 are migrated as they are read."""

    version: Literal[1, 2] = 1  # as in files that leave it out
    fingerprint: str
    tasks: dict[str, TuningResult] = {}
    finished: set[str] = set()  # digests of the task lists whose budget has been spent

    @model_validator(mode="after")
    def _migrate(self) -> Self:
        if self.version == 1:
            self.version = 2
            self.tasks = {from_v1(key): result for key, result in self.tasks.items()}
        return self


class TuningExport(BaseModel):
    """An exported file."""

    version: Literal[1, 2]
    results: list[TuningResults]


class TuningStore:
    """One fingerprint's file. It starts from that of version 1, which is never changed."""

    def __init__(self, fingerprint: str) -> None:
        self._fingerprint = fingerprint
        digest = hashlib.sha256(fingerprint.encode()).hexdigest()[:16]
        self.path = _folder() / f"v{VERSION}-{digest}.json"
        self._older = _folder() / f"v1-{digest}.json"

    def load(self) -> TuningResults:
        """A missing or damaged file only means that tuning runs again."""
        results = _read(self.path) or _read(self._older)
        if results and results.fingerprint == self._fingerprint:
            return results
        return TuningResults(fingerprint=self._fingerprint)

    def starting_points(self) -> dict[str, TuningResult]:
        """What won on this model of device with another toolchain or release; the newest counts."""
        device = self._fingerprint.partition(",")[0]
        alike = (r for r in _saved() if r.fingerprint.partition(",")[0] == device)
        return {key: result for results in alike for key, result in results.tasks.items()}

    def add(self, tasks: dict[str, TuningResult], finished: Iterable[str] = ()) -> None:
        """Merge with what other processes have saved."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(self.path.with_suffix(".lock"), timeout=2):
            results = self.load()
            results.tasks |= tasks
            results.finished.update(finished)
            paths.write_atomically(self.path, results.model_dump_json(indent=1).encode())


def export_to(path: Path) -> int:
    """Write every saved result to one file, and count them."""
    shared = TuningExport(version=2, results=_saved())
    if not shared.results:
        raise MagError("there are no tuning results to export: run `mag tune MODEL` first")
    try:
        path.write_text(shared.model_dump_json(indent=1) + "\n", "utf-8")
    except OSError as error:
        raise MagError(f"cannot write {path}: {paths.trouble(error)}") from error
    return sum(len(results.tasks) for results in shared.results)


def import_from(path: Path) -> int:
    """A result is only ever a choice among a kernel's own candidates, so a file can do no harm."""
    try:
        if path.stat().st_size > _LARGEST:
            raise MagError(f"{path} is over {_LARGEST >> 20} MiB, so it is no tuning export")
        content = path.read_bytes().removeprefix(codecs.BOM_UTF8)
        shared = TuningExport.model_validate_json(content)
        for results in shared.results:
            TuningStore(results.fingerprint).add(results.tasks, results.finished)
    except OSError as error:
        where = "" if error.filename in (None, str(path)) else f"{error.filename}: "
        raise MagError(f"cannot import {path}: {where}{paths.trouble(error)}") from error
    except ValidationError as error:
        cause = first_problem(error, content)
        raise MagError(f"{path} is not a file from `mag tune --export`: {cause}") from error
    return sum(len(results.tasks) for results in shared.results)


def _folder() -> Path:
    return paths.data_dir() / "tuning"


def _saved() -> list[TuningResults]:
    """Oldest first, and for each fingerprint only its latest version that can be read."""
    files = sorted(_folder().glob("v[12]-*.json"), key=lambda p: (p.name[:2], p.stat().st_mtime))
    latest: dict[str, TuningResults] = {}
    for results in filter(None, map(_read, files)):
        latest.pop(results.fingerprint, None)
        latest[results.fingerprint] = results
    return list(latest.values())


def _read(path: Path) -> TuningResults | None:
    try:
        return TuningResults.model_validate_json(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValidationError):
        log.warning("%s cannot be read, so its kernels will be tuned again", path)
        return None
