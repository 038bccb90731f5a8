"""`mag models`."""

import gc
from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from mag import paths
from mag.cli.console import print_json, print_table
from mag.cli.options import Json, with_settings
from mag.settings import Settings
from mag.tui import text

if TYPE_CHECKING:
    from mag.hardware import PassedOver
    from mag.kernels.planning.device import DeviceProfile
    from mag.library.survey import Listing, Measured, Plan, Survey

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
_USUAL_CONTEXT = 32768
_CONTEXT_HELP = f"Tokens that each agent holds. Default: the setting, or {_USUAL_CONTEXT}."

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
    """List the catalog and this machine's models: what fits, and how fast it will run."""
    gc.disable()  # the process ends with the answer, and tracing makes many objects to look at
    from mag.hardware import describe
    from mag.library.device import find_device, find_surroundings
    from mag.library.survey import Plan, survey

    tokens = context or settings.context or _USUAL_CONTEXT
    plan = Plan(tokens, agents, settings.kv, settings.quantize)  # type: ignore[arg-type]
    device = find_device(settings.device, settings.memory)
    around = find_surroundings(settings.device, settings.memory, settings.ram)
    found = survey(device, plan, _measured(device, plan), around)
    unused = describe().passed_over if settings.device == "auto" else ()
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


def _measured(device: "DeviceProfile", plan: "Plan") -> "Measured":
    """The newest figures of `mag bench` on this device, with these settings and no limit."""
    if not paths.bench_dir().is_dir():
        return {}
    from mag.bench import results  # which imports the engine

    rates: dict[tuple[str, str], dict[int, float]] = {}
    for run in results.history("speed"):
        setup, used = run.setup, run.setup.settings
        limited = any(key.endswith("_limit") for key in used)
        if setup.url or setup.device != device.name or used.get("kv") != plan.kv or limited:
            continue
        for row in run.rows:
            depth, rate = row.get("depth"), row.get("decode_tok_s")
            figures = isinstance(depth, int) and isinstance(rate, int | float)
            if figures and row.get("sessions") == plan.agents:
                by_depth = rates.setdefault((setup.model, str(used.get("weights"))), {})
                by_depth.setdefault(int(depth or 0), float(rate or 0) / plan.agents)
    return rates


def _print(
    device: "DeviceProfile", plan: "Plan", found: "Survey", unused: Sequence["PassedOver"]
) -> None:
    def say(line: str = "") -> None:
        print(text.one_line(line))

    speed = device.bandwidth and f"{text.bandwidth(device.bandwidth)} ({device.bandwidth_source})"
    say(text.joined(device.name, f"{text.size(device.memory_bytes)} for mag", speed or None))
    say(
        f"For {text.counted(plan.agents, 'agent')} at {plan.context:,} tokens. ~ marks an estimate."
    )
    say()
    titles = (
        "MODEL",
        "HERE",
        "FITS",
        "FILES",
        "MEMORY",
        "TOK/S EACH" if plan.agents > 1 else "TOK/S",
        "SCORE",
    )
    print_table(titles, (_row(listing, plan) for listing in found.listings), left=3)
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


def _row(listing: "Listing", plan: "Plan") -> tuple[str, ...]:
    longest, rate = listing.longest_context, listing.decode_tok_s
    fits = "yes" if longest >= plan.context else f"to {text.tokens(longest)}" if longest else "no"
    fits = f"with {listing.draws_on}" if listing.draws_on else fits
    mark = "~" if listing.decode_source == "estimated" else ""
    speed = mark + text.rate(rate) if rate and (longest or listing.runnable) else "-"
    if listing.task != "generate":
        fits, speed = "yes" if listing.fits else "no", f"{listing.task}s"
    return (
        listing.name,
        listing.found_in or "-",
        fits,
        text.size(listing.file_bytes),
        f"~{text.size(listing.memory_bytes)}",
        speed,
        f"{listing.score.percent:.0f}%" if listing.score else "-",
    )
