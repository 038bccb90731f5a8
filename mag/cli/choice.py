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
from mag.engine.commands import Load
from mag.engine.lifecycle.drafter_choice import DrafterError, named
from mag.errors import MagError
from mag.formats import open_checkpoint
from mag.library import LocalModel
from mag.models.pooling import task_of
from mag.settings.models import find_table

_VERSION = 1


class _NotHereError(Exception):
    """Breaks off a download before its first weights."""


def _record() -> Path:
    return paths.state_dir() / "last-model.json"


def remember(model: ModelSpec) -> None:
    record = {"version": _VERSION, "id": model.source, "path": str(model.path.absolute())}
    with contextlib.suppress(OSError):  # a convenience, and no reason to stop serving
        paths.write_atomically(_record(), json.dumps(record).encode())


def _candidates() -> Iterator[LocalModel]:
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        record = json.loads(_record().read_bytes())
        if record["version"] == _VERSION:
            yield LocalModel(str(record["id"]), Path(record["path"]))
    yield from sorted(library.installed(), key=lambda model: model.id != library.STARTER)


def add_usual(engine: Engine) -> ModelSpec | None:
    """Serve the first chat model that is here: of config.toml, last served, or installed."""
    _fetch_drafter(engine)
    for table in engine.options.models:
        if (model := add_if_here(engine, table.name, default=False)) and not model.pooling:
            return add_if_here(engine, table.name)
    if engine.options.models:
        return None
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
    _fetch_drafter(engine, name)
    with Meter() as meter:
        local = engine.locate(name, partial(meter.downloading, name))
    return engine.add_model(local, name, default=default)


def _drafter_of(engine: Engine, name: str) -> str | None:
    table = find_table(name, engine.options.models)
    return named(engine.options.for_table(table and engine.options.sharing_weights(table)[0]))


def _fetch_drafter(engine: Engine, model: str = "") -> None:
    """The engine would download it too, but with no sign of progress."""
    if name := _drafter_of(engine, model):
        with Meter() as meter:
            library.resolve(name, progress=partial(meter.downloading, name))


def add_if_here(engine: Engine, name: str, *, default: bool = True) -> ModelSpec | None:
    """`None` if the model or its drafter has yet to be downloaded. A wrong name fails here."""

    def give_up(done: int, total: int) -> None:
        raise _NotHereError

    try:
        local = engine.locate(name, give_up)
        if drafter := _drafter_of(engine, name):
            library.resolve(drafter, progress=give_up)
        return engine.add_model(local, name, default=default)
    except _NotHereError:
        return None


def add(engine: Engine, name: str | None) -> ModelSpec:
    model = add_usual(engine) if name is None else add_named(engine, name)
    if model is None and engine.options.models:
        raise MagError("no chat model of config.toml is here yet: name one, and mag fetches it")
    if model is None:
        raise MagError(f"no model is installed: name one, such as {library.STARTER}")
    return model.made_to("generate")


def first_loads(engine: Engine, name: str | None) -> list[Load]:
    """For a workbench. The engine downloads what is not here, and the screen shows that."""
    if name is not None:
        here = add_if_here(engine, name)
        return [Load(here.id if here else name)]
    loads = []
    for table in engine.options.models:
        here = add_if_here(engine, table.name, default=False)
        if not here or here.pinned or here.pooling:
            loads.append(Load(table.name, default=False))
    return [*loads, Load()] if add_usual(engine) else loads


def add_or_starter(engine: Engine, name: str | None) -> ModelSpec:
    """Without a name, it serves all that config.toml names."""
    if name is None and engine.options.models:
        every = [add_named(engine, table.name, default=False) for table in engine.options.models]
        return add_usual(engine) or every[0]
    if name is None and (usual := add_usual(engine)):
        return usual
    if name is None:
        note(f"no model is installed, so mag fetches its starter, {library.STARTER}")
    return add_named(engine, library.STARTER if name is None else name)


def load(engine: Engine, model: ModelSpec) -> None:
    with Meter() as meter:
        engine.load(model.id, meter.loading)
