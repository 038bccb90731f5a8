"""`mag load` and `mag unload`."""

from __future__ import annotations

import os
import time
from concurrent.futures import Future, wait
from pathlib import Path
from threading import Thread
from typing import TYPE_CHECKING, Annotated

import typer

from mag.cli.console import note
from mag.cli.meter import Meter
from mag.cli.options import CLIENT, Url, model_argument, with_settings
from mag.errors import MagError
from mag.settings import Settings
from mag.settings.models import find_table

if TYPE_CHECKING:
    from mag.tui.client import ControlClient

_POLL_SECONDS = 0.1
_PATIENCE = 7 * 86400  # seconds; a download may take days
_IN_MEMORY = ("loading", "compiling", "ready", "unloading")


@with_settings(*CLIENT)
def load(
    settings: Settings,
    model: Annotated[str, model_argument("As for `mag serve`, or a served model's name.")],
    default: Annotated[bool, typer.Option("--default", help="Make it the default model.")] = False,
    url: Url = None,
) -> None:
    """Have the running server load a model, and wait. It downloads one that is not there."""
    from mag.cli import running

    loaded = load_on(running.connect(settings, url), model, settings, url, default=default)
    note(f"{loaded} is loaded")


def load_on(
    client: ControlClient, model: str, settings: Settings, url: str | None, *, default: bool = False
) -> str:
    """Wait with a meter, and give the id under which the server has it."""
    answer = Future[str]()
    body = {"model": for_server(model, settings, url), "default": default}

    def ask() -> None:
        try:
            answer.set_result(client.request("POST", "/mag/load", body, _PATIENCE)["model"])
        except Exception as error:
            answer.set_exception(error)

    client.status()
    Thread(target=ask, daemon=True).start()  # so that ^C need not wait for it
    with Meter() as meter:
        while not wait([answer], _POLL_SECONDS).done:
            meter.loading(client.snapshot())
    table = find_table(model, settings.models) if url is None else None
    if table and str(answer.exception()).startswith("there is no model"):
        raise MagError(f"the server started before [models.{table.name}] was written: restart it")
    return answer.result()


@with_settings(*CLIENT)
def unload(
    settings: Settings,
    model: Annotated[str | None, model_argument("A served model. Default: all of them.")] = None,
    forget: Annotated[
        bool, typer.Option("--forget", help="Stop serving it too, so that no request loads it.")
    ] = False,
    url: Url = None,
) -> None:
    """Free a model's memory. It waits until its running replies have ended."""
    from mag.cli import running

    name = model and for_server(model, settings, url)
    gone = unload_from(running.connect(settings, url), name, forget=forget)
    absent = f"{model} was not loaded" if model else "no model was loaded"
    note(f"unloaded {', '.join(gone)}" if gone else absent)


def unload_from(client: ControlClient, name: str | None, *, forget: bool) -> list[str]:
    """Gives the ids of those that were in memory."""
    from mag.engine.commands import Unload

    before = client.snapshot()
    if name is None:
        meant = list(before.models)
    else:  # a download goes by the name that was asked for, and is not served yet
        found = before.model(name) or before.model(_id_of(client, name))
        meant = [found] if found else []
    client.send(Unload(name, forget=forget))
    waiting = held = [each.id for each in meant if each.state in _IN_MEMORY]
    with Meter() as meter:
        while waiting:  # each is seen out, or seen loading again for a request that came since
            time.sleep(_POLL_SECONDS)
            now = {each.id: each for each in client.snapshot().models}
            waiting = [id for id in waiting if id in now and now[id].state in _IN_MEMORY[2:]]
            if waiting:
                meter.show(f"waiting for {', '.join(waiting)} to unload")
    return held


def _id_of(client: ControlClient, name: str) -> str:
    from mag.agents.discovery import ask_server

    return ask_server(client.url, client.api_key, name).model


def for_server(name: str, settings: Settings, url: str | None) -> str:
    """The server has its own working directory."""
    local = url is None and not find_table(name, settings.models)
    return str(Path(name).absolute()) if local and name and os.path.exists(name) else name  # noqa: PTH110
