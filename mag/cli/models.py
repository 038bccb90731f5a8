"""`mag models`."""

import gc
import shutil
import sys
from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from mag.cli.console import print_json, print_table
from mag.cli.options import Json, with_settings
from mag.kernels.backends import select
from mag.settings import Settings
from mag.tui import fit, text

if TYPE_CHECKING:
    from mag.hardware import PassedOver
    from mag.kernels.planning.device import DeviceProfile
    from mag.library.survey import Listing, Plan, Survey

_DEVICE_FIELDS = (
    "kind",
    "name",
    "memory_bytes",
    "bandwidth",
    "bandwidth_source",
    "id",
    "link",
    "unified",
)
_CONTEXT_HELP = f"Tokens that each agent holds. Default: the setting, or {fit.USUAL_CONTEXT}."

Context = Annotated[
    int | None, typer.Option("--context", metavar="N", min=2, max=1 << 24, help=_CONTEXT_HELP)
]
Agents = Annotated[
    int, typer.Option("--agents", metavar="N", min=1, max=1024, help="Agents at once.")
]


@with_settings("device", "kv", "quantize", "memory", "ram")
def models(
    settings: Settings, context: Context = None, agents: Agents = 1, json: Json = False
) -> None:
    """Show what fits this machine, and how fast it will run. The catalog is included."""
    gc.disable()  # the process ends with the answer, and tracing makes many objects to look at
    device, plan, found = fit.assess(settings, context, agents)
    unused = select.machine_for().passed_over if settings.device == "auto" else ()
    gc.freeze()  # or the interpreter looks at them all as it exits
    if not json:
        return _print(device, plan, found, unused)
    print_json(
        {
            "version": 1,
            "device": {name: getattr(device, name) for name in _DEVICE_FIELDS},
            "passed_over": [asdict(card) for card in unused],
            **asdict(plan),
            "recommended": found.recommended and found.recommended.model,
            "models": [asdict(listing) for listing in found.listings],
            "problems": found.problems,
        }
    )


def _print(
    device: "DeviceProfile", plan: "Plan", found: "Survey", unused: Sequence["PassedOver"]
) -> None:
    def say(line: str = "") -> None:
        print(text.one_line(line))

    speed = device.bandwidth and f"{text.bandwidth(device.bandwidth)} ({device.bandwidth_source})"
    say(text.joined(device.name, f"{text.size(device.memory_bytes)} for mag", speed or None))
    say(f"For {fit.premise(plan)}. ~ marks an estimate.")
    say()
    _print_listings(found.listings, plan)
    say()
    for listing in found.listings:
        if listing.model != listing.name:
            say(f"{listing.name} is {listing.model}")
    if any(listing.layout for listing in found.listings):
        say('A model that fits "with" something is split to run; --json gives each layout.')
    if score := next((listing.score for listing in found.listings if listing.score), None):
        say(f"SCORE is {score.benchmark}, by {score.measured_by}; --json gives each source.")
    for problem in found.problems:
        say(f"Cannot run: {problem}")
    for card in unused:
        say(f"GPU: {card}")
    if best := found.recommended:
        say(f"Recommended: mag {best.model}")
    else:
        say("Nothing in the catalog fits: try a smaller --context or fewer --agents.")


def _print_listings(listings: Sequence["Listing"], plan: "Plan") -> None:
    """Names are there to be copied. So on a narrow terminal the other columns give way first."""
    speed = "TOK/S EACH" if plan.agents > 1 else "TOK/S"
    titles = ["MODEL", "HERE", "FITS", "FILES", "MEMORY", speed, "SCORE"]
    rows = [_row(listing, plan) for listing in listings]
    width = sum(max(map(len, column)) + 2 for column in zip(titles, *rows, strict=True)) - 2
    if sys.stdout.isatty() and width > shutil.get_terminal_size().columns:
        titles.remove("FILES")
        rows = [_narrow_row(listing, plan) for listing in listings]
    print_table(titles, rows, left=3)


def _narrow_row(listing: "Listing", plan: "Plan") -> tuple[str, ...]:
    name, _, fits, _, _, speed, score = _row(listing, plan)
    here = "yes" if listing.found_in else "-"
    return name, here, fits, f"~{text.short_size(listing.memory_bytes)}", speed, score


def _row(listing: "Listing", plan: "Plan") -> tuple[str, ...]:
    return (
        listing.name,
        listing.found_in or "-",
        fit.fits(listing, plan),
        text.size(listing.file_bytes),
        fit.memory(listing),
        fit.speed(listing),
        f"{listing.score.percent:.0f}%" if listing.score else "-",
    )
