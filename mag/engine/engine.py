"""The engine as other threads see it. Every method may be called from any thread."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Protocol, Self

from mag.engine.commands import Command
from mag.engine.options import EngineOptions
from mag.engine.request import Request, Sink
from mag.engine.served import ServedModel
from mag.engine.snapshot import Snapshot

if TYPE_CHECKING:
    from mag.library import LocalModel


class Handle(Protocol):
    def cancel(self) -> None:
        """The request ends within a step, with `Finished("cancelled")`. Harmless once it has."""


class Engine:
    snapshot: Snapshot  # replaced about ten times a second, and at each change of state

    def __init__(self, options: EngineOptions | None = None) -> None:
        self.options = options or EngineOptions()

    def start(self) -> None:
        """Returns at once. `with Engine(options) as engine` starts and stops."""
        raise NotImplementedError

    def stop(self) -> None:
        """Cancel requests, save live prefixes, unload, and wait for the thread."""
        raise NotImplementedError

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def add_model(self, local: LocalModel, *, default: bool = True) -> ServedModel:
        """Read a model's headers and serve it. It loads at its first request, or at `Load`."""
        raise NotImplementedError

    def models(self) -> list[ServedModel]:
        """The default comes first."""
        raise NotImplementedError

    def model(self, name: str | None = None) -> ServedModel | None:
        """An unknown name means the default model. `None` only if there is no model at all."""
        raise NotImplementedError

    def submit(self, request: Request, sink: Sink) -> Handle:
        """Queue a request, or raise one of `errors.py` at once."""
        raise NotImplementedError

    def prewarm(self, request: Request) -> None:
        """Prefill all of `request.prompt` into the cache in idle time, if its model is loaded."""
        raise NotImplementedError

    def command(self, command: Command) -> None:
        """Returns at once, and the outcome shows in the snapshot. Raises on an unknown name."""
        raise NotImplementedError

    def load(
        self, model_id: str | None = None, watch: Callable[[Snapshot], None] | None = None
    ) -> None:
        """Load a served model and wait, calling `watch` about ten times a second, or raise."""
        raise NotImplementedError

    def tuning_held(self) -> AbstractContextManager[None]:
        """No tuning runs inside this context."""
        raise NotImplementedError
