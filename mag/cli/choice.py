"""Which model a command means."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from mag import library, paths
from mag.cli.console import note
from mag.cli.meter import Meter
from mag.engine import Engine, ModelSpec
from mag.engine.lifecycle.drafter_choice import DrafterError, named
from mag.errors import MagError
from mag.formats import open_checkpoint
from mag.library import LocalModel
from mag.models.pooling import task_of

_VERSION = 1


class _NotHereError(Exception):
    """Breaks off a download before its first weights."""


def _record() -> Path:
    return paths.state_dir() / "last-model.json"


def remember(model: ModelSpec) -> None:
    record = {"version": _VERSION, "id": model.id, "path": str(model.path.absolute())}
    with contextlib.suppress(OSError):  # a convenience, and no reason to stop serving
        paths.write_atomically(_record(), json.dumps(record).encode())


def _candidates() -> Iterator[LocalModel]:
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        record = json.loads(_record().read_bytes())
        if record["version"] == _VERSION:
            yield LocalModel(str(record["id"]), Path(record["path"]))
    yield from sorted(library.installed(), key=lambda model: model.id != library.STARTER)


def add_usual(engine: Engine) -> ModelSpec | None:
    """Serve the last model served, or else the first installed chat model that mag can read."""
    _fetch_drafter(engine)
    for local in _candidates():
        try:
            if task_of(open_checkpoint(local.path)) == "generate":
                return engine.add_model(local)
        except DrafterError:
            raise
        except (MagError, OSError):
            continue
    return None


def add_named(engine: Engine, name: str, *, default: bool = True) -> ModelSpec:
    _fetch_drafter(engine)
    return engine.add_model(_fetched(name), default=default)


def _fetch_drafter(engine: Engine) -> None:
    """The engine would download it too, but with no sign of progress."""
    if name := named(engine.options):
        _fetched(name)


def _fetched(name: str) -> LocalModel:
    with Meter() as meter:
        return library.resolve(name, progress=partial(meter.downloading, name))


def add_if_here(engine: Engine, name: str) -> ModelSpec | None:
    """`None` if the model or its drafter has yet to be downloaded. A wrong name fails here."""

    def give_up(done: int, total: int) -> None:
        raise _NotHereError

    try:
        local = library.resolve(name, progress=give_up)
        if drafter := named(engine.options):
            library.resolve(drafter, progress=give_up)
        return engine.add_model(local)
    except _NotHereError:
        return None


def add(engine: Engine, name: str | None) -> ModelSpec:
    model = add_usual(engine) if name is None else add_named(engine, name)
    if model is None:
        raise MagError(f"no model is installed: name one, such as {library.STARTER}")
    return model.made_to("generate")


def add_or_starter(engine: Engine, name: str | None) -> ModelSpec:
    if name is None and (usual := add_usual(engine)):
        return usual
    if name is None:
        note(f"no model is installed, so mag fetches its starter, {library.STARTER}")
    return add_named(engine, library.STARTER if name is None else name)


def load(engine: Engine, model: ModelSpec) -> None:
    with Meter() as meter:
        engine.load(model.id, meter.loading)
