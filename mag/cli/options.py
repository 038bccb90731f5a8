"""Flags made from `mag.settings`, so that every command spells and checks them alike."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer

from mag import settings
from mag.settings import SPECS, Settings

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

ENGINE = tuple(name for name, spec in SPECS.items() if spec.group == "engine")
SERVER = tuple(name for name, spec in SPECS.items() if spec.group == "server")
CLIENT = ("port", "api_key")  # of commands that talk to a running server


def _known_models(incomplete: str) -> list[str]:
    """None if a file here begins so: a shell completes paths only when it is offered nothing."""
    if incomplete.startswith((".", "/", "~")) or (
        incomplete and any(path.name.startswith(incomplete) for path in Path().iterdir())
    ):
        return []
    from mag.library import cache, catalog  # slow to import

    named: list[str] = []
    with contextlib.suppress(settings.SettingError):
        named = [table.name for table in settings.load().models]
    return [*named, *catalog.entries(), *cache.repositories()]


def model_argument(help: str, metavar: str = "MODEL") -> Any:
    return typer.Argument(
        metavar=metavar, help=help, show_default=False, autocompletion=_known_models
    )


_MODEL_HELP = (
    "A Hugging Face id (repo or repo:quant), a GGUF file, a folder or a name in config.toml."
)
Model = Annotated[str, model_argument(_MODEL_HELP)]
OptionalModel = Annotated[str | None, model_argument(f"{_MODEL_HELP} Default: the last served.")]
Models = Annotated[
    list[str] | None,
    model_argument(
        f"{_MODEL_HELP} Of several, the first chat model is the default. "
        "Default: all that config.toml names, or else the last served.",
        "MODEL...",
    ),
]
Url = Annotated[str | None, typer.Option("--url", metavar="URL", help="A mag on another machine.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]

Command = Callable[..., None]
Options = TypeVar("Options", bound="DataclassInstance")


def _parameter(name: str) -> inspect.Parameter:
    spec, flag = SPECS[name], settings.flag(name)
    annotation: Any
    if spec.metavar:
        option = typer.Option(flag, metavar=spec.metavar, help=spec.help)
        annotation = Annotated[str | None, option]
    else:
        annotation = Annotated[bool | None, typer.Option(f"{flag}/--no-{flag[2:]}", help=spec.help)]
    kind = inspect.Parameter.KEYWORD_ONLY
    return inspect.Parameter(name, kind, default=None, annotation=annotation)


def with_settings(*names: str) -> Callable[[Command], Command]:
    """Give a command the flags of these settings, and pass it `settings: Settings` instead."""

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def wrapper(**arguments: Any) -> None:
            flags = {name: arguments.pop(name) for name in names}
            command(settings=settings.load(flags), **arguments)

        own = inspect.signature(command, eval_str=True).parameters.values()
        parameters = [*(p for p in own if p.name != "settings"), *map(_parameter, names)]
        wrapper.__annotations__ = {p.name: p.annotation for p in parameters}
        wrapper.__dict__["__signature__"] = inspect.Signature(parameters)
        return wrapper

    return decorate


def as_options(kind: type[Options], given: Settings, **changes: object) -> Options:
    """`EngineOptions` or `ServerOptions`, from the settings that have their fields' names."""
    known = {*SPECS, "models"}
    shared = {f.name: getattr(given, f.name) for f in dataclasses.fields(kind) if f.name in known}
    if hasattr(kind, "limits"):
        from mag.engine.governor.limits import usual_file

        shared["limits"] = usual_file()
    return kind(**shared | changes)
