"""`mag` and `mag serve`."""

import gc
import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from mag.cli.options import CLIENT, ENGINE, SERVER, Models, OptionalModel, Url, with_settings
from mag.errors import MagError
from mag.settings import Settings, flag


@with_settings(*ENGINE, *SERVER)
def serve(
    settings: Settings,
    models: Models = None,
    behind_workbench: Annotated[bool, typer.Option("--behind-workbench", hidden=True)] = False,
) -> None:
    """Serve the API without a screen."""
    if behind_workbench:
        _serve_behind_workbench(settings, models[0] if models else None)
    else:
        _serve(settings, *models or ())


@with_settings(*ENGINE, *SERVER)
def workbench(
    settings: Settings, context_: typer.Context, model: OptionalModel = None, url: Url = None
) -> None:
    """Show the server, or start one (the default)."""
    from mag.cli import running

    if (
        not (sys.stdin and sys.stdin.isatty() and sys.stdout.isatty())
        or os.environ.get("TERM") == "dumb"
    ):
        if url is not None:
            raise MagError("the workbench needs a terminal: use `mag status --url`, or `ssh -t`")
        _serve(settings, model)
    elif url is not None or running.listening(settings):
        _attach(settings, model, url, context_)
    else:
        _show(settings, model, context_)


def _serve(settings: Settings, name: str | None = None, *further: str) -> None:
    from mag.cli import choice, running

    if record := running.find(settings.port):
        raise MagError(
            f"mag is already serving on port {record.port}: "
            "end it with `mag stop`, or choose another --port"
        )
    if settings.cluster:
        return _serve_cluster(settings, settings.cluster, name, *further)
    from mag.cli.service import ServingProcess

    with ServingProcess(settings) as service:
        choice.add_or_starter(service.engine, name)
        for each in further:
            choice.add_named(service.engine, each, default=False)
        service.serve()


def _serve_behind_workbench(settings: Settings, name: str | None) -> None:
    if settings.cluster:
        return _serve_cluster(settings, settings.cluster, name, unseen=True)
    from mag.cli import choice
    from mag.cli.service import ServingProcess

    with ServingProcess(settings) as service:
        service.serve_behind_workbench(choice.first_loads(service.engine, name))


def _serve_cluster(
    settings: Settings, address: str, *names: str | None, unseen: bool = False
) -> None:
    from mag.cli import cluster

    cluster.serve(settings, address, [name for name in names if name is not None], unseen=unseen)


def _show(settings: Settings, name: str | None, context: typer.Context) -> None:
    gc.disable()  # imports make no garbage, and looking for some holds up the first frame
    from mag.cli import screen

    given = {each: context.params[each] for each in (*ENGINE, *SERVER)}
    screen.start_and_show(settings, name, {k: v for k, v in given.items() if v is not None})


def _attach(settings: Settings, name: str | None, url: str | None, context: typer.Context) -> None:
    from mag.cli import running, screen
    from mag.engine.commands import Load

    client = running.connect(settings, url)
    client.status()
    for setting in (*ENGINE, *SERVER):
        if setting not in (*CLIENT, "host") and context.params[setting] is not None:
            raise MagError(
                f"{flag(setting)} cannot change the server that is running at "
                f"{client.url}: end it with `mag stop`, or choose another --port"
            )
    if name is not None:  # the server has its own working directory
        path = Path(name).expanduser()
        client.send(Load(str(path.absolute()) if path.exists() and url is None else name))
    screen.attach(client)
