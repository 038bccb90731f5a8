"""Tuning results on disk: one JSON file for each device, toolchain and kernel source."""

from __future__ import annotations

import codecs
import hashlib
import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from filelock import FileLock
from pydantic import BaseModel, ValidationError

from mag import paths
from mag.errors import MagError

VERSION = 1
_SHIPPED = Path(__file__).with_name("starting_points.json")
_LARGEST = 64 << 20
log = logging.getLogger(__name__)


class Result(BaseModel):
    config: dict[str, int]
    default_us: float
    best_us: float
    tried: int
    limit_share: float | None = None


class Results(BaseModel):
    version: Literal[1] = 1
    fingerprint: str
    tasks: dict[str, Result] = {}
    finished: set[str] = set()  # digests of the task lists whose budget has been spent


class Shared(BaseModel):
    """An exported file."""

    version: Literal[1]
    results: list[Results]


class Store:
    def __init__(self, fingerprint: str) -> None:
        self._fingerprint = fingerprint
        digest = hashlib.sha256(fingerprint.encode()).hexdigest()[:16]
        self.path = _folder() / f"v{VERSION}-{digest}.json"

    def load(self) -> Results:
        """A missing or damaged file only means that tuning runs again."""
        results = _read(self.path)
        if results and results.fingerprint == self._fingerprint:
            return results
        return Results(fingerprint=self._fingerprint)

    def starting_points(self) -> dict[str, Result]:
        """What won on this model of device with another toolchain or release; the newest counts."""
        shipped = Shared.model_validate_json(_SHIPPED.read_bytes()).results
        device = self._fingerprint.partition(",")[0]
        alike = (r for r in (*shipped, *_saved()) if r.fingerprint.partition(",")[0] == device)
        return {key: result for results in alike for key, result in results.tasks.items()}

    def add(self, tasks: dict[str, Result], finished: Iterable[str] = ()) -> None:
        """Merge with what other processes have saved."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(self.path.with_suffix(".lock"), timeout=2):
            results = self.load()
            results.tasks |= tasks
            results.finished.update(finished)
            paths.write_atomically(self.path, results.model_dump_json(indent=1).encode())


def export_to(path: Path) -> int:
    """Write every saved result to one file, and count them."""
    shared = Shared(version=1, results=_saved())
    if not shared.results:
        raise MagError("there are no tuning results to export: run `mag tune MODEL` first")
    try:
        path.write_text(shared.model_dump_json(indent=1) + "\n")
    except OSError as error:
        raise MagError(f"cannot write {path}: {paths.trouble(error)}") from error
    return sum(len(results.tasks) for results in shared.results)


def import_from(path: Path) -> int:
    """A result is only ever a choice among a kernel's own candidates, so a file can do no harm."""
    try:
        if path.stat().st_size > _LARGEST:
            raise MagError(f"{path} is over {_LARGEST >> 20} MiB, so it is no tuning export")
        shared = Shared.model_validate_json(path.read_bytes().removeprefix(codecs.BOM_UTF8))
        for results in shared.results:
            Store(results.fingerprint).add(results.tasks, results.finished)
    except OSError as error:
        where = "" if error.filename in (None, str(path)) else f"{error.filename}: "
        raise MagError(f"cannot import {path}: {where}{paths.trouble(error)}") from error
    except ValidationError as error:
        first = error.errors()[0]
        cause = " ".join([*map(str, first["loc"]), first["msg"]])
        raise MagError(f"{path} is not a file from `mag tune --export`: {cause}") from error
    return sum(len(results.tasks) for results in shared.results)


def _folder() -> Path:
    return paths.data_dir() / "tuning"


def _saved() -> list[Results]:
    files = sorted(_folder().glob(f"v{VERSION}-*.json"), key=lambda path: path.stat().st_mtime)
    return [results for path in files if (results := _read(path))]


def _read(path: Path) -> Results | None:
    try:
        return Results.model_validate_json(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValidationError):
        log.warning("%s cannot be read, so its kernels will be tuned again", path)
        return None
