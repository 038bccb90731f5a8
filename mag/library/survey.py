"""Every model of the catalog and of this machine: what fits, how fast, and which to take."""

from __future__ import annotations

import contextlib
import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from mag.errors import MagError
from mag.formats import Quantize
from mag.kernels.ir.weights import DEFAULT_KV, KvType
from mag.kernels.planning.device import DeviceProfile
from mag.kernels.planning.placement import DeviceLayout
from mag.library import cache, catalog
from mag.library.device import Surroundings
from mag.library.elsewhere import found_elsewhere
from mag.library.local import LocalModel, at_path, files_of, problem_with
from mag.library.names import HUB_NAME, hub_name
from mag.library.summary import ModelSummary
from mag.library.summary_cache import catalog_summaries, summary_of
from mag.models.pooling import Task

BRISK = 20.0  # tokens a second for each agent, below which work with one drags
_ALONE = Surroundings()
HUB = "Hugging Face"
_COARSE = re.compile(r"Q[12]_")  # in a variant's name: too few bits for its model's score to hold
_NEAR = 0.25  # of the context: how far off a benchmark's depth may be

Measured = Mapping[tuple[str, str], Mapping[int, float]]  # id, quant -> depth -> an agent's tok/s


@dataclass(frozen=True)
class Plan:
    """The use that models are judged for: how many agents, and how much context each."""

    context: int  # of each agent
    agents: int = 1
    kv: KvType = DEFAULT_KV
    quantize: Quantize = "q8"


@dataclass(frozen=True)
class Listing:
    """One model's row in `mag models`. Its fields are that command's JSON."""

    model: str  # what to give as MODEL
    name: str
    family: str
    quant: str
    parameters: int
    context: int  # that the figures are for: the plan's, or the model's own if that is less
    fits: bool  # whole, on the compute device
    runnable: bool  # so, or by a `layout`
    longest_context: int
    memory_bytes: int
    decode_tok_s: float | None  # for each agent
    decode_source: Literal["estimated", "measured"]
    memory_source: Literal["estimated"] = "estimated"
    layout: tuple[str, ...] = ()
    draws_on: str | None = None  # the slowest thing in the layout: GPUs, RAM, CPU or disk
    in_catalog: bool = False
    rank: int | None = None  # 1 is the ablest
    score: catalog.AgentScore | None = None  # that gives it the rank
    drafter: catalog.CatalogDrafter | None = None
    repository: str | None = None
    revision: str | None = None
    files: tuple[str, ...] = ()  # of the weights, where their names are known
    file_bytes: int | None = None
    found_in: str | None = None
    path: str | None = None
    task: Task = "generate"  # one that embeds or reranks has no speed of decoding


@dataclass(frozen=True)
class OnDisk:
    """One model's row in `mag list`. Its fields are that command's JSON."""

    name: str  # what to give as MODEL
    found_in: str
    path: str
    file_bytes: int
    modified: float  # seconds since the epoch


@dataclass(frozen=True)
class Survey:
    """All that `mag models` reports."""

    listings: list[Listing]
    problems: list[str]  # why each of the other models on this machine cannot run
    recommended: Listing | None


def survey(
    device: DeviceProfile,
    plan: Plan,
    measured: Measured,
    around: Surroundings = _ALONE,
    further: Sequence[LocalModel] = (),
) -> Survey:
    """`further` are models at paths that mag would not look in."""

    def listing(name: str, served_as: str, summary: ModelSummary) -> Listing:
        cost, context = summary.cost_on(device), min(plan.context, summary.context)
        longest = cost.longest_context(device, summary.context)
        rates = measured.get((served_as, summary.quant)) or measured.get((name, summary.quant), {})
        near = [depth for depth in rates if abs(depth - context) <= _NEAR * context]
        depth = min(near, key=lambda depth: abs(depth - context), default=None)
        layout = None if longest >= context else around.lay_out(cost, device, context)
        rate = 1 / layout.decode_seconds if layout else cost.decode_rate(device, context)
        rate = rate if depth is None else rates[depth]
        if summary.task != "generate":  # it is never split
            layout = rate = None
        return Listing(
            model=name,
            name=name,
            family=summary.family,
            quant=summary.quant,
            parameters=summary.parameters,
            context=context,
            fits=longest >= context,
            runnable=longest >= context or layout is not None,
            layout=tuple(layout.lines()) if layout else (),
            draws_on=_slowest(layout) if layout else None,
            longest_context=longest,
            memory_bytes=cost.memory_bytes(device, context),
            decode_tok_s=rate and round(rate, 2),
            decode_source="estimated" if depth is None else "measured",
            task=summary.task,
        )

    here: dict[str, Listing] = {}
    problems = []
    for keeper, local, typed in _on_this_machine(further):
        try:
            if not (summary := summary_of(local.path, plan.agents, plan.kv, plan.quantize)):
                continue
            served_as = local.id if keeper == HUB else at_path(local.path).id
            found = _located(listing(local.id, served_as, summary), keeper, local.path)
            here[typed] = replace(found, model=typed)
        except (MagError, OSError) as error:
            problems.append(str(error))
    listings = []
    for entry in catalog.entries().values():
        summaries = catalog_summaries(entry, plan.agents, plan.kv, plan.quantize)
        for quant, summary in zip(entry.quants, summaries, strict=True):
            name = f"{entry.id}:{quant}" if quant else entry.id
            hub_id = f"{entry.repo}:{quant.upper()}" if quant else entry.repo
            if hub_id in here:
                found = replace(here.pop(hub_id), model=name, name=name)
            else:
                found = _offered(listing(name, hub_id, summary), entry, quant)
            found = replace(found, rank=entry.rank, score=entry.score, drafter=entry.drafter)
            listings.append(replace(found, in_catalog=True))
    return Survey([*listings, *here.values()], problems, recommend(listings))


def recommend(listings: Sequence[Listing]) -> Listing | None:
    """Of those that hold the most context: the ablest that is brisk, else the fastest that fits.

    Among a model's variants, one that fits whole wins, then one that is here, then the first.
    """

    def merit(one: Listing) -> tuple[float, ...]:
        coarse = bool(_COARSE.search(one.name))
        return coarse, one.rank or math.inf, -one.parameters, not one.fits, not one.path

    usable = [one for one in listings if one.fits or _brisk_when_split(one)]
    longest = max((one.context for one in usable), default=0)
    able = [one for one in usable if one.context == longest]
    if brisk := [one for one in able if (one.decode_tok_s or BRISK) >= BRISK]:
        return min(brisk, key=merit)
    return max(able, key=lambda one: one.decode_tok_s or 0, default=None)


def _brisk_when_split(one: Listing) -> bool:
    return one.runnable and one.draws_on != "disk" and (one.decode_tok_s or 0) >= BRISK


def _slowest(layout: DeviceLayout) -> str:
    """The slowest thing that it uses."""
    cpu = len(layout.devices) - 1
    if any(place.offloaded and place.experts == cpu for place in layout.places):
        return "disk"
    if any(place.experts == cpu for place in layout.places):
        return "CPU"
    return "GPUs" if layout.resident else "RAM"


def on_disk() -> list[OnDisk]:
    """The models on this machine that mag can run, going by their headers alone."""
    found = []
    for keeper, local, typed in _on_this_machine():
        with contextlib.suppress(MagError, OSError):
            if not problem_with(local.path):
                files = [file.stat() for file in files_of(local.path)]
                size, modified = sum(f.st_size for f in files), max(f.st_mtime for f in files)
                found.append(OnDisk(typed, keeper, str(local.path), size, modified))
    return found


def _on_this_machine(further: Sequence[LocalModel] = ()) -> Iterator[tuple[str, LocalModel, str]]:
    """Each file once, however many folders link to it, with its keeper and what to type for it."""
    in_hub = ((HUB, model) for repo in cache.repositories() for model in cache.models(repo))
    seen, names = set(), set()
    for keeper, local in (*in_hub, *found_elsewhere(), *(("a path", model) for model in further)):
        real = os.path.realpath(local.path)
        if keeper == HUB or real not in seen:
            named = keeper == HUB or (local.id not in names and _stands_alone(local.id))
            seen.add(real)
            names.add(local.id)
            yield keeper, local, local.id if named else str(local.path)


def _stands_alone(name: str) -> bool:
    """Whether `resolve` takes it for another program's model, and for nothing else."""
    return not (HUB_NAME.fullmatch(hub_name(name)) or os.path.lexists(name))


def _located(listing: Listing, keeper: str, path: Path) -> Listing:
    files = files_of(path)
    size = sum(file.stat().st_size for file in files)
    listing = replace(listing, found_in=keeper, path=str(path), file_bytes=size)
    if keeper != HUB:
        return replace(listing, files=tuple(file.name for file in files))
    repo = listing.name.partition(":")[0]
    names = [file.relative_to(cache.folder_of(repo) / "snapshots").parts for file in files]
    inside = tuple("/".join(parts[1:]) for parts in names)
    return replace(listing, repository=repo, revision=names[0][0], files=inside)


def _offered(listing: Listing, entry: catalog.CatalogEntry, quant: str | None) -> Listing:
    return replace(
        listing,
        repository=entry.repo,
        revision=entry.revision,
        files=tuple(entry.file_names(quant)) if quant else (),
        file_bytes=entry.files[quant] if quant else entry.bytes,
    )
