"""What fits this machine and how fast it runs, for `mag models` and the Models screen alike."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from mag import paths
from mag.tui import text

if TYPE_CHECKING:
    from mag.engine import EngineOptions
    from mag.kernels.planning.device import DeviceProfile
    from mag.library import LocalModel
    from mag.library.survey import Listing, Measured, Plan, Survey
    from mag.settings import Settings

USUAL_CONTEXT = 32768


def assess(
    given: Settings | EngineOptions,
    context: int | None = None,
    agents: int = 1,
    further: Sequence[LocalModel] = (),
) -> tuple[DeviceProfile, Plan, Survey]:
    """`further` are models at paths that mag would not look in."""
    from mag.library.device import find_device, find_surroundings
    from mag.library.survey import Plan, survey

    tokens = context or given.context or USUAL_CONTEXT
    plan = Plan(tokens, agents, given.kv, given.quantize)  # type: ignore[arg-type]
    device = find_device(given.device, given.memory)
    around = find_surroundings(given.device, given.memory, given.ram)
    return device, plan, survey(device, plan, measured(device, plan), around, further)


def measured(device: DeviceProfile, plan: Plan) -> Measured:
    """The newest undisturbed figures of `mag bench` here, with these settings and no limit."""
    if not paths.bench_dir().is_dir():
        return {}
    from mag.bench import results  # which imports the engine

    rates: dict[tuple[str, str], dict[int, float]] = {}
    for run in results.history("speed"):
        setup, used = run.setup, run.setup.settings
        slowed = run.other_requests or any(key.endswith("_limit") for key in used)
        if setup.url or setup.device != device.name or used.get("kv") != plan.kv or slowed:
            continue
        if device.kind == "gpu" and _backend(used.get("device", device.id)) != _backend(device.id):
            continue
        for row in run.rows:
            depth, rate = row.get("depth"), row.get("decode_tok_s")
            figures = isinstance(depth, int) and isinstance(rate, int | float)
            if figures and row.get("sessions") == plan.agents:
                by_depth = rates.setdefault((setup.model, str(used.get("weights"))), {})
                by_depth.setdefault(int(depth or 0), float(rate or 0) / plan.agents)
    return rates


def _backend(device: object) -> str:
    """A card has the same name through any backend, and not the same speed."""
    return str(device).partition(",")[0].partition(":")[0]


def premise(plan: Plan) -> str:
    return f"{text.counted(plan.agents, 'agent')} at {plan.context:,} tokens"


def fits(listing: Listing, plan: Plan) -> str:
    if listing.task != "generate":
        return "yes" if listing.fits else "no"
    if listing.draws_on:
        return f"with {listing.draws_on}"
    longest = listing.longest_context
    return "yes" if longest >= plan.context else f"to {text.tokens(longest)}" if longest else "no"


def memory(listing: Listing) -> str:
    return f"~{text.size(listing.memory_bytes)}"


def speed(listing: Listing) -> str:
    if listing.task != "generate":
        return f"{listing.task}s"
    if not (listing.decode_tok_s and (listing.longest_context or listing.runnable)):
        return "-"
    return "~" * (listing.decode_source == "estimated") + text.rate(listing.decode_tok_s)
