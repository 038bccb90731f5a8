"""What a benchmark measures: an engine in this process, or a server."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from mag.bench.watch import POLL_SECONDS, Watch
from mag.engine import Engine, EngineOptions, EngineStoppedError, ModelSpec
from mag.engine.commands import Load, Unload
from mag.errors import MagError

if TYPE_CHECKING:
    from mag.engine import Snapshot


@dataclass(frozen=True)
class Local:
    """A model on an engine in this process."""

    engine: Engine
    model: str | None = None  # None: the default one

    @property
    def served(self) -> ModelSpec:
        if (served := self.engine.model(self.model)) is None:
            raise MagError("there is no model to measure: load one first")
        return served

    @property
    def options(self) -> EngineOptions:
        """With the model's own settings, for an engine that serves its files and no table."""
        leader = next(iter(self.served.tables), None)
        return replace(self.engine.options.for_table(leader), models=())

    def without_adapter(self, workload: str) -> ModelSpec:
        if (served := self.served).adapter:
            raise MagError(f"the {workload} workload takes no adapter: name {served.host.id}")
        return served

    def load(self, watch: Watch) -> None:
        served = self.served

        def show(snapshot: Snapshot) -> None:
            status = snapshot.model(served.id)
            compiling = status and status.state == "compiling"
            watch.stage(f"{'compiling' if compiling else 'loading'} {served.id}")

        self.engine.load(served.id, show)

    @contextlib.contextmanager
    def set_aside(self, watch: Watch) -> Iterator[None]:
        """Frees the device once running replies have ended, and loads the models again after."""
        engine = self.engine

        def resident() -> list[str]:
            return [m.id for m in engine.snapshot.models if m.state not in ("unloaded", "failed")]

        loaded = [served.id for served in engine.models() if served.id in resident()]
        try:
            for name in loaded:
                engine.command(Unload(name))
            while set(loaded) & set(resident()):
                watch.stage("waiting for the engine to unload")
                watch.cancelled.wait(POLL_SECONDS)
            yield
        finally:
            with contextlib.suppress(EngineStoppedError):
                for name in loaded:
                    engine.command(Load(name, default=False))


@dataclass(frozen=True)
class Remote:
    """A server that speaks OpenAI's Chat Completions."""

    url: str  # with or without `/v1`
    model: str | None = None  # None: the first that it lists
    api_key: str | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        try:
            parts = urlsplit(self.url)
            sound = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            sound = False
        if not sound or not self.url.isprintable() or " " in self.url:
            raise MagError("--url must be an address such as http://127.0.0.1:8080/v1")
        if parts.username is not None or parts.query or parts.fragment:  # results store the URL
            raise MagError("--url takes no user, password or query: give a key with --api-key")
        if self.api_key and not (self.api_key.isascii() and self.api_key.isprintable()):
            raise MagError("--api-key must be printable ASCII")

    @property
    def root(self) -> str:
        return self.url.rstrip("/").removesuffix("/v1")


Target = Local | Remote
