"""`mag limit`."""

from dataclasses import asdict
from typing import Annotated

import typer

from mag.cli.console import note, print_json
from mag.cli.options import CLIENT, Json, Url, with_settings
from mag.settings import Settings


@with_settings(*CLIENT)
def limit(
    settings: Settings,
    compute: Annotated[
        str | None, typer.Option(metavar="PERCENT", help="Work this share of the time, or off.")
    ] = None,
    temperature: Annotated[
        str | None, typer.Option(metavar="C", help="Hold the device at this heat, or off.")
    ] = None,
    power: Annotated[
        str | None, typer.Option(metavar="W", help="Hold the device at this draw, or off.")
    ] = None,
    cap: Annotated[
        str | None,
        typer.Option("--memory", metavar="SIZE", help="Hold no more on the device, or off."),
    ] = None,
    url: Url = None,
    json: Json = False,
) -> None:
    """Show or set the limits on compute, temperature, power and memory. They are remembered."""
    from mag.cli import running
    from mag.engine.commands import Limit
    from mag.engine.governor import limits
    from mag.tui import wording

    given = {"compute": compute, "temperature": temperature, "power": power, "memory": cap}
    changes = limits.parse({name: value for name, value in given.items() if value is not None})
    if url is not None or running.listening(settings):
        client = running.connect(settings, url)
        if changes:
            client.send(Limit.of(changes))
        snapshot = client.snapshot()
        current, effect = snapshot.limits, wording.holding(snapshot) if not changes else ""
        effect = wording.blind(snapshot) or effect
    else:
        if changes:
            limits.remember(limits.usual_file(), changes)
        current = limits.recall(limits.usual_file()).of()
        effect = f"no server is running on port {settings.port}: these hold from the next start"
    if json:
        print_json(asdict(current))
    else:
        for name in limits.RANGES:
            print(f"{name:<13}{wording.limit(name, getattr(current, name))}")
    if effect:
        note(effect)
