"""Chooses a layout for a model about to load, from what the devices have free and can do."""

from __future__ import annotations

import logging
import os
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace

from mag.engine.options import EngineOptions
from mag.engine.placement import probe
from mag.engine.spec import ModelSpec
from mag.errors import MagError, cause_of
from mag.hardware import available_memory, bandwidth, memory_limit
from mag.kernels.backends import select
from mag.kernels.checks.spot_check import spot_check
from mag.kernels.ir import ops
from mag.kernels.ir.graph import Graph
from mag.kernels.ir.ops.ngram_embedding import NgramEmbedding
from mag.kernels.ir.weights import Weight
from mag.kernels.memory.expert_cache import ExpertCache
from mag.kernels.planning import placement
from mag.kernels.planning.cost import ModelCost
from mag.kernels.planning.device import DeviceKind, DeviceProfile
from mag.kernels.planning.layer_cost import cut
from mag.kernels.planning.placement import DeviceLayout
from mag.kernels.runtime.backend import Activations, Backend, Guest, Split, Where
from mag.kernels.runtime.launches.backend import launching

log = logging.getLogger(__name__)

_SHORTEST_PLAN = 1024  # tokens of context, where the usual plan does not fit
_UNEVEN = 1.1  # a stage's layers against the mean, up to which stages count as even
_PROBED_BYTES = 512 << 20
_TRIED_LAYERS = 3
_TABLE_SHARE = 0.25  # of the free RAM, that n-gram tables may pin


@dataclass(frozen=True)
class ModelPlacement:
    """Where a model's parts go. `layout` is `None` for one that is whole on its device."""

    home_bytes: int  # of weights
    scratch_bytes: int  # that it is expected to need there besides
    layout: DeviceLayout | None = None
    split: Split = field(default_factory=Split)
    ram_bytes: int = 0  # that it may take beside a GPU
    key: str = ""  # what the format of its pages and states depends on


class Placer:
    """Opens the devices' backends, measures them, and solves for a model's `ModelPlacement`."""

    def __init__(self, options: EngineOptions, activations: Activations) -> None:
        self._options, self._activations = options, activations
        self._names = options.device.split(",")
        self._asked = len(self._names) > 1  # for each of these devices to get a part
        if options.device == "auto":
            usable, best = select.usable_devices(), select.default_device()
            self._names = usable if best in usable else [best]
            for card in select.machine_for().passed_over:
                log.warning("%s", card)
        select.require_distinct(self._names)
        self._names.sort(key=lambda name: name == select.HOST)
        self._with_cpu = self._asked and self._names[-1] == select.HOST
        self._names = self._names[: len(self._names) - self._with_cpu]
        self._labels = select.labelled([*self._names, select.HOST])
        self._labels[0] = options.label or self._labels[0]
        self._backends: dict[int, Backend] = {}  # by place in `_names`; the CPU's is at -1
        self.home = self._backend(0)

    def place(
        self,
        model: ModelSpec,
        graph: Graph,
        room_on: Callable[[Backend], float],
        cap_of: Callable[[str], int | None],
    ) -> ModelPlacement:
        """`room_on` gives the bytes that it may have there. What fits nowhere is left whole."""
        room = room_on(self.home)
        cost, home = ModelCost.of(graph, model.options.kv), _profile(self._names[0], room)
        whole = ModelPlacement(graph.weight_bytes, cost.scratch_bytes(home))
        context = min(model.max_context, placement.PLANNED_TOKENS)
        alone = home.kind == "cpu" and not self._asked
        can_offload = select.spec_of(home.id).splits and cost.total.experts
        fits = cost.memory_bytes(home, context) <= room
        if fits and not self._asked:
            return self._with_tables(model, graph, whole, cap_of(self._labels[-1]))
        if alone and not can_offload:
            return whole

        host = self._host(model, room if alone else self._free_ram(cap_of(self._labels[-1])))
        gpus = list[DeviceProfile]()
        if not alone:
            host = replace(host, id=self._labels[-1])
        layout = self._solved(cost, [], host, context) if alone else None
        for number in range(0 if alone else len(self._names)):
            gpus.append(self._measured(number, room_on))
            layout = self._solved(cost, gpus, host, context)
            if layout and layout.resident and not self._asked:
                break
        if layout and not alone and (fault := self._offload_fault(graph, layout)):
            log.warning("%s: the GPU cannot read its experts from RAM, since %s", model.id, fault)
            layout = self._solved(cost, gpus, host, context, from_ram=False)
        elif layout and not (alone or layout.resident or layout.streams or self._with_cpu):
            layout = self._assisted(model, graph, layout) or layout
        if layout is None and self._asked:
            raise MagError(
                f"{model.id} cannot be split over {self._options.device}: each needs a layer, and "
                "all must fit; name other devices, or use --device auto"
            )
        if layout is None or layout.whole:
            return whole
        lines = "; ".join(layout.lines())
        if layout.resident or self._asked:
            log.info("%s: %s", model.id, lines)
        else:
            log.warning("%s does not fit in the free memory, and is slower: %s", model.id, lines)
        return self._realised(model, graph, cost, layout)

    def idle(self) -> None:
        for backend in self._backends.values():
            backend.idle()

    def close(self) -> None:
        for backend in self._backends.values():
            backend.close()

    def _backend(self, number: int) -> Backend:
        if number not in self._backends:
            name = self._names[number] if number >= 0 else select.HOST
            backend = select.open_backend(name, self._activations)
            if backend.unproven:
                spot_check(backend)
            self._backends[number] = backend
            self._backends[number].label = self._labels[number]
            hosts = [select.HOST] * (self._with_cpu or number < 0)  # a layout may add it unasked
            backend.share([*self._names, *hosts].count(name))
        return self._backends[number]

    def _with_tables(
        self, model: ModelSpec, graph: Graph, whole: ModelPlacement, cap: int | None
    ) -> ModelPlacement:
        """Where RAM is ample, a GPU reads n-grams from it, and no step waits for the host."""
        lookups = (op for op in graph.ops if isinstance(op, NgramEmbedding))
        sizes = list(map(self.home.pinned_table_bytes, lookups))
        if not (sizes and all(sizes)):
            return whole
        if sum(sizes) > min(self._free_ram(cap), _TABLE_SHARE * available_memory()):
            log.info("%s: its n-grams stay on disk, for want of RAM", model.id)
            return whole
        log.info("%s: its n-grams take %.1f GiB of RAM", model.id, sum(sizes) / (1 << 30))
        return replace(whole, split=Split(pins_tables=True), ram_bytes=sum(sizes))

    def _solved(
        self,
        cost: ModelCost,
        gpus: Sequence[DeviceProfile],
        host: DeviceProfile,
        context: int,
        from_ram: bool = True,
    ) -> DeviceLayout | None:
        wanted = {"all_gpus": self._asked, "with_cpu": self._with_cpu, "from_ram": from_ram}
        plans = (context, min(context, _SHORTEST_PLAN))
        found = (placement.solve(cost, gpus, host, n, **wanted) for n in plans)
        return next(filter(None, found), None)

    def _offload_fault(self, graph: Graph, layout: DeviceLayout) -> str:
        layers = _offloaded_at_home(graph, layout)
        return launching(self.home).offload_fault(layers) if layers else ""

    def _assisted(self, model: ModelSpec, graph: Graph, plain: DeviceLayout) -> DeviceLayout | None:
        """Experts from RAM, if they beat `plain` once the CPU computes some of their misses.

        No layout counts on that before a few of its layers have shown it.
        """
        home, *others, host = plain.devices

        def solved(gpu: DeviceProfile) -> DeviceLayout | None:
            found = self._solved(plain.cost, [gpu, *others], host, plain.context)
            return found if found and found.streams and found.seconds < plain.seconds else None

        hoped = solved(home.assisted_by(host))
        if home.kind != "gpu" or not hoped or self._offload_fault(graph, hoped):
            return None
        layers = _offloaded_at_home(graph, hoped)[:_TRIED_LAYERS]
        try:
            with closing(launching(self.home).expert_cache(layers, model.id)) as trial:
                if _offer_cpu(trial, hoped):
                    trial.load(lambda done: None)
        except (MagError, RuntimeError) as error:  # such as a card that other models fill
            log.warning("%s: experts from RAM were not tried, since %s", model.id, cause_of(error))
            return None
        return solved(hoped.sped_up(trial.cpu_speedup).devices[0])

    def _free_ram(self, cap: int | None) -> float:
        """Within `--ram`, and the CPU's memory limit."""
        limits = available_memory() - 0.1 * memory_limit(), self._options.ram, cap
        return min(limit for limit in limits if limit is not None)

    def _host(self, model: ModelSpec, room: float) -> DeviceProfile:
        probed = int(min(room / 2, _PROBED_BYTES))
        return _profile(select.HOST, room, bandwidth.of_ram(probed), probe.on_disk(model.path))

    def _measured(self, number: int, room_on: Callable[[Backend], float]) -> DeviceProfile:
        """One that cannot be opened has no room."""
        try:
            backend = self._backend(number)
        except (MagError, RuntimeError) as error:
            if self._asked:
                raise
            log.warning("%s is left out: %s", self._names[number], str(error).partition("\n")[0])
            return _profile(self._names[number], 0)
        speeds = probe.on_gpu(backend)
        backend.idle()
        profile = _profile(backend.device_name, room_on(backend), *speeds)
        return replace(profile, id=backend.label, unified=backend.unified)

    def _realised(
        self, model: ModelSpec, graph: Graph, cost: ModelCost, layout: DeviceLayout
    ) -> ModelPlacement:
        """The devices that got nothing get no stage."""
        cpu = len(layout.devices) - 1
        used = sorted({0, *(number for place in layout.places for number in place[:2])})
        backends = [self._backend(-1 if 0 < number == cpu else number) for number in used]
        owners, offloaded = _owners(graph, layout, used)
        identity = model.checkpoint.identity
        expert_caches = {
            stage: launching(backends[stage]).expert_cache(own, identity)
            for stage, own in offloaded.items()
        }
        for stage, expert_cache in expert_caches.items():
            expert_cache.look_ahead(graph.ops, 1 - layout.caches[used[stage]])
        if 0 in expert_caches:
            _offer_cpu(expert_caches[0], layout)
        where = _where(owners)
        away = {
            weight for expert_cache in expert_caches.values() for weight in expert_cache.weights
        }

        def weight_bytes(stage: int) -> int:
            own = (w.nbytes for w in graph.weights if where.get(w, 0) == stage and w not in away)
            return sum(own) + (expert_caches[stage].least_bytes if stage in expert_caches else 0)

        guests = [
            Guest(backends[stage], weight_bytes(stage), cost.scratch_bytes(layout.devices[number]))
            for stage, number in list(enumerate(used))[1:]
        ]
        for_prefixes = layout.spare[cpu]
        if guests and used[-1] == cpu:  # its stage and the prefixes in RAM share out what is spare
            for_prefixes = 0 if len(guests) in expert_caches else for_prefixes / 2
            if self._options.ram is not None or not select.on_host(self._names[0]):
                room = layout.sessions[cpu] + layout.spare[cpu] - for_prefixes
                guests[-1] = guests[-1]._replace(room=room)
        stages = [used.index(place.device) for place in layout.places]
        most = max(map(stages.count, stages)) - _UNEVEN * len(stages) / len(used)
        alike = len({backend.fingerprint for backend in backends}) == 1
        even = bool(guests) and alike and most < 1
        return ModelPlacement(
            weight_bytes(0),
            cost.scratch_bytes(layout.devices[0]),
            layout,
            Split(guests, where, expert_caches, even),
            int(cost.room(layout.devices[cpu]) - for_prefixes) if cpu else 0,
            f"{stages} {[backend.fingerprint for backend in backends]}" if any(stages) else "",
        )


def _profile(
    name: str, room: float, speed: float | None = None, link: float | None = None
) -> DeviceProfile:
    """Of a device that is open."""
    kind: DeviceKind = "cpu" if select.on_host(name) else "gpu"
    return DeviceProfile(kind, name, int(room), speed, "measured", name, link, opened=True)


def _offer_cpu(cache: ExpertCache, layout: DeviceLayout) -> bool:
    """To the first device's cache. Its load decides whether to use the CPU."""
    if not cache.takes_worker or os.environ.get("MAG_CPU_SHARE", "").strip() == "0":
        return False
    try:
        worker = select.spec_of(select.HOST).expert_worker()
    except MagError as error:
        log.warning("the CPU computes no missed experts, since %s", error)
        return False
    if worker:
        cache.share_with(worker, 1 - layout.caches[0])
    return bool(worker)


def _offloaded_at_home(graph: Graph, layout: DeviceLayout) -> list[ops.Experts]:
    """Of the GPUs, only the first offloads experts."""
    return _owners(graph, layout, range(len(layout.devices)))[1].get(0, [])


def _owners(
    graph: Graph, layout: DeviceLayout, used: Sequence[int]
) -> tuple[dict[ops.Op, int], dict[int, list[ops.Experts]]]:
    """Each op's stage, and each stage's offloaded experts. `used` has the stages' devices."""
    outside, inside = cut(graph)
    outside += [op for draft in graph.drafts for op in draft.ops]
    owners, offloaded = dict.fromkeys(outside, 0), defaultdict(list)
    for place, steps in zip(layout.places, inside, strict=True):
        for op in steps:
            owners[op] = used.index(place.experts if isinstance(op, ops.Experts) else place.device)
            if place.offloaded and isinstance(op, ops.Experts):
                offloaded[owners[op]].append(op)
    return owners, offloaded


def _where(owners: Mapping[ops.Op, int]) -> Where:
    """A store is where it is written. A small weight that stages share is on all of them."""
    stages: dict[Weight | ops.KVCache, set[int]] = defaultdict(set)
    for op, stage in owners.items():
        for weight in op.find(Weight):
            stages[weight].add(stage)
        for kv_cache in op.find(ops.KVCache) if op.appends_to else ():
            stages[kv_cache].add(stage)
    return {part: min(own) for part, own in stages.items() if len(own) == 1}
