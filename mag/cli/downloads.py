"""`mag pull` and `mag rm`."""

import sys
from functools import partial
from typing import Annotated

import typer

from mag.cli.console import note
from mag.cli.meter import Meter
from mag.cli.options import model_argument, with_settings
from mag.errors import MagError
from mag.settings import Settings
from mag.settings.models import find_table
from mag.tui import text

Name = Annotated[
    str,
    model_argument(
        "A catalog id, a Hugging Face id or link (:quant may follow), or a name in config.toml."
    ),
]


@with_settings()
def pull(settings: Settings, model: Name) -> None:
    """Download a model, and print its path.

    Its vision encoder and the catalog's drafter come with it.
    """
    from mag import formats, library, models
    from mag.models.vision import expects_mmproj

    table, names = find_table(model, settings.models), [each.name for each in settings.models]
    with Meter() as meter:
        progress = partial(meter.downloading, model)
        local = library.resolve(table.model if table else model, progress=progress, tables=names)
    checkpoint = formats.open_checkpoint(local.path)
    if not models.drafters.kind_of(checkpoint):
        models.trace(checkpoint)  # what cannot run is better known now
        _pull_drafter(local.id)
    if expects_mmproj(checkpoint):
        try:
            with Meter() as meter:
                library.complete(local, partial(meter.downloading, "its vision encoder"))
        except MagError as error:
            note(f"{local.id} can run without its vision encoder, which was not fetched: {error}")
    note(f"{local.id} is ready")
    print(text.one_line(str(local.path)))


def _pull_drafter(model: str) -> None:
    from mag.library import catalog, resolve_drafter

    if not (entry := catalog.of_repository(model)) or not (drafter := entry.drafter):
        return
    try:
        with Meter() as meter:
            name = drafter.file or drafter.repo
            resolve_drafter(drafter, progress=partial(meter.downloading, name))
    except MagError as error:
        note(f"{model} can run without its drafter, which was not fetched: {error}")


@with_settings("api_key")
def rm(
    settings: Settings,
    model: Name,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask if it is served.")] = False,
) -> None:
    """Delete a model that mag downloaded. Other programs' files are never touched."""
    from mag import library

    if table := find_table(model, settings.models):
        if table.adapter:
            raise MagError(
                f"{table.name} is an adapter, which mag did not download: "
                f"`mag rm {table.model}` removes its base"
            )
        model = table.model
    removed, freed = library.remove(model, partial(_stop_serving, settings, yes))
    print(text.one_line(f"removed {removed}, which freed {text.size(freed)}"))


def _stop_serving(settings: Settings, yes: bool, model: str) -> None:
    """Ask before a download goes that one of this account's servers has."""
    from mag.cli import loading, running
    from mag.tui.client import ControlClient

    users, unknown = list[tuple[ControlClient, str]](), list[str]()
    for record in running.records():
        client = ControlClient(record.url, settings.api_key)
        try:
            served = client.snapshot().models
            users += [(client, each.id) for each in served if each.source == model]
        except MagError as error:
            unknown.append(f"{model} may be served: {error}")
    facts = [f"{model} is served at {client.url} as {id}" for client, id in users] + unknown
    if facts and not yes:
        if not (sys.stdin and sys.stdin.isatty()):
            raise MagError(f"{facts[0]}; to remove it all the same, add --yes")
        for fact in facts:
            note(fact)
        typer.confirm("Remove it?", abort=True, err=True)
    for client, id in users:
        loading.unload_from(client, id, forget=True)
