"""`mag` and `mag serve`."""

import difflib
import gc
import os
import signal
import sys
from pathlib import Path

import typer

from mag.cli.log import log_file, open_log
from mag.cli.options import CLIENT, ENGINE, SERVER, Models, OptionalModel, Url, with_settings
from mag.errors import MagError
from mag.settings import Settings, flag


@with_settings(*ENGINE, *SERVER)
def serve(settings: Settings, models: Models = None) -> None:
    """Serve the API without a screen."""
    _serve(settings, *models or ())


@with_settings(*ENGINE, *SERVER)
def workbench(
    settings: Settings, context_: typer.Context, model: OptionalModel = None, url: Url = None
) -> None:
    """Serve with a screen, or attach to the server (the default)."""
    from mag.cli import running

    if model is not None:
        _refuse_misspelt_command(context_, model)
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
        _show(settings, model)


def _refuse_misspelt_command(context: typer.Context, word: str) -> None:
    commands = getattr(context.find_root().command, "commands", ())
    if not Path(word).exists() and (near := difflib.get_close_matches(word, commands, 1, 0.75)):
        raise MagError(f"{word!r} is no command and no model: did you mean `mag {near[0]}`?")


def _serve(settings: Settings, name: str | None = None, *further: str) -> None:
    from mag.cli import choice, running

    if record := running.find(settings.port):
        raise MagError(
            f"mag is already serving on port {record.port}: "
            "end it with `mag stop`, or choose another --port"
        )
    from mag.cli.service import ServingProcess

    with ServingProcess(settings) as service:
        choice.add_or_starter(service.engine, name)
        for each in further:
            choice.add_named(service.engine, each, default=False)
        service.serve()


def _show(settings: Settings, name: str | None) -> None:
    """All that the first frame does not need comes after it: the server, the model, torch."""
    gc.disable()  # imports make no garbage, and looking for some holds up the first frame
    from mag.cli.service import ServingProcess
    from mag.engine.commands import Load

    def choose() -> Load | None:
        from mag.cli import choice

        if name is None:
            return Load() if choice.add_usual(service.engine) else None
        # The engine downloads what is not here, and the screen shows how far it is.
        here = choice.add_if_here(service.engine, name)
        return Load(here.id if here else name)

    with ServingProcess(settings) as service:
        service.show(choose)


def _attach(settings: Settings, name: str | None, url: str | None, context: typer.Context) -> None:
    from mag.cli import running
    from mag.engine.commands import Load
    from mag.tui.source import HttpSource
    from mag.tui.terminal import TerminalSession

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
    with open_log() as log:
        screen = TerminalSession(HttpSource(client), log)
        for number in (signal.SIGHUP, signal.SIGTERM):
            signal.signal(number, lambda *_: screen.close())
        screen.run()
    if screen.crashed:
        raise MagError(f"the workbench failed, and the server runs on: see {log_file()}")
