"""`mag limit`."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from mag.cli.console import note, print_json
from mag.cli.options import CLIENT, Json, Url, with_settings
from mag.errors import MagError
from mag.settings import Settings

if TYPE_CHECKING:
    from mag.engine import Snapshot
    from mag.engine.commands import Limit


@with_settings(*CLIENT)
def limit(
    settings: Settings,
    compute: Annotated[
        str | None, typer.Option(metavar="PERCENT", help="Work this share of the time, or off.")
    ] = None,
    temperature: Annotated[
        str | None, typer.Option(metavar="C", help="Hold each device at this heat, or off.")
    ] = None,
    power: Annotated[
        str | None, typer.Option(metavar="W", help="Hold each device at this draw, or off.")
    ] = None,
    cap: Annotated[
        str | None,
        typer.Option("--memory", metavar="SIZE", help="Hold no more on each device, or off."),
    ] = None,
    device: Annotated[
        str | None, typer.Option(metavar="NAME", help="Only for this device, such as cuda:1.")
    ] = None,
    box: Annotated[
        str | None, typer.Option(metavar="NAME", help="Only on this box of a cluster.")
    ] = None,
    url: Url = None,
    json: Json = False,
) -> None:
    """Show or set limits on compute, heat, power and memory. They are remembered."""
    from mag.cli import running
    from mag.engine.commands import Limit
    from mag.engine.governor import limits
    from mag.tui import wording
    from mag.tui.scopes import Scope

    given = {"compute": compute, "temperature": temperature, "power": power, "memory": cap}
    changes = {name: value for name, value in given.items() if value is not None}
    command = Limit.of({**changes, "device": device, "box": box})
    scope = Scope(command.box or "", command.device or "")
    if url is not None or running.listening(settings):
        client = running.connect(settings, url)
        if command != Limit():  # one that changes nothing still has its names checked
            client.send(command)
        part = scope.of(client.snapshot())
        effect = wording.blind(part) or ("" if changes else wording.holding(part))
        if scope.device and not part.devices:
            effect = f"no model is on {scope.name} now: these hold once one is"
    else:
        part = scope.of(_remembered(command, settings))
        effect = f"no server is running on port {settings.port}: these hold from the next start"
    if json:
        print_json(asdict(part.limits))
    else:
        for name in limits.RANGES:
            print(f"{name:<13}{wording.limit(name, getattr(part.limits, name))}")
        for place, own in wording.own_limits(part).items() if scope == Scope() else ():
            print(f"{place:<12} {own}")
    if effect:
        note(effect)


def _remembered(command: "Limit", settings: Settings) -> "Snapshot":
    """Make the change in the file, and give the limits that a server would start with."""
    from mag.engine import Snapshot
    from mag.engine.governor import labels, limits

    if command.box is not None:
        raise MagError(f"--box is for a running cluster, and none is on port {settings.port}")
    file, device = limits.usual_file(), command.device
    if device is not None:
        labels.known_label(
            device, [*labels.labels_of(settings.device), *limits.recall(file).devices]
        )
    if changes := command.changes():
        limits.remember(file, changes, device)
    table = limits.recall(file)
    return Snapshot(limits=table.of(), scoped_limits=table.scoped)
