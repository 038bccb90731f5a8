"""Solves for the layout over devices that takes the least time per token and fits.

The first device is home: it has the embedding, the head and the sampler. Nothing here needs torch.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from mag.kernels.planning.cost import HOME, ModelCost, Place
from mag.kernels.planning.device import DeviceProfile

PLANNED_TOKENS = 16384  # of context that a layout leaves room for, at the least
_PREFILLED_PER_DECODED = 16  # new prompt tokens for each token of a reply, in an agent's work


@dataclass(frozen=True)
class DeviceLayout:
    """The place of each layer, with the memory that is left and the speed to expect."""

    cost: ModelCost
    context: int  # tokens of the planned session
    devices: Sequence[DeviceProfile]
    places: Sequence[Place]
    spare: Sequence[float]  # bytes on each device, beyond its weights and the planned session
    sessions: Sequence[float]  # bytes on each for that session
    caches: Sequence[float]  # the share of its offloaded experts that each device has room for
    decode_seconds: float
    prefill_seconds: float  # for a token

    @property
    def seconds(self) -> float:
        return self.decode_seconds + _PREFILLED_PER_DECODED * self.prefill_seconds

    @property
    def whole(self) -> bool:
        return all(place == HOME for place in self.places)

    @property
    def resident(self) -> bool:
        """Whether the GPUs hold everything, so that a further one would not help."""
        return not any(p.offloaded or p.experts == len(self.devices) - 1 for p in self.places)

    @property
    def streams(self) -> bool:
        """Whether the first device is a GPU that takes experts from RAM."""
        return len(self.devices) > 1 and Place(0, 0, offloaded=True) in self.places

    def sped_up(self, speedup: float) -> DeviceLayout:
        """Where the CPU lets the first device serve its misses so much faster. 0: it takes none."""
        home, *others = self.devices
        devices = [replace(home, assist=home.link_rate * max(speedup - 1, 0)), *others]
        decode, _ = self.cost.step_times(devices, self.context, self.places, self.caches)
        return replace(self, devices=devices, decode_seconds=decode)

    def lines(self) -> list[str]:
        """For people: a line for each run of layers that are placed alike."""
        lines, first = [], 1
        for place, run in groupby(self._shown()):
            last, home = first + len(list(run)) - 1, self.devices[place.experts]
            words = f"layers {first}-{last}" if last > first else f"layer {first}"
            words += f" on {self.devices[place.device].id}"
            if place.offloaded:
                words += f", experts {'from disk' if home.kind == 'cpu' else 'from RAM'}"
                words += f", some computed on {self.devices[-1].id}" * bool(home.assist)
            if place.experts != place.device:
                words += f" on {home.id}" if place.offloaded else f", experts on {home.id}"
            lines.append(words)
            first = last + 1
        return lines

    def _shown(self) -> Iterator[Place]:
        """A layer without experts goes with its neighbours on the same device."""
        pairs = zip(self.places, self.cost.layers, strict=True)
        for _, run in groupby(pairs, key=lambda pair: pair[0].device):
            own = list(run)
            latest = next((place for place, layer in own if layer.experts), own[0][0])
            for place, layer in own:
                latest = place if layer.experts else latest
                yield latest


def solve(
    cost: ModelCost,
    gpus: Sequence[DeviceProfile],
    host: DeviceProfile,
    context: int,
    *,
    all_gpus: bool = False,
    with_cpu: bool = False,
    from_ram: bool = True,
) -> DeviceLayout | None:
    """`None` if nothing fits. `all_gpus` and `with_cpu` say which devices must get a part.

    `from_ram` says whether a GPU may read experts from the host's memory.
    """
    found = []
    for count in [len(gpus)] if all_gpus or not gpus else range(1, len(gpus) + 1):
        problem = _Problem(cost, [*gpus[:count], host], context)
        wanted = {*range(count if all_gpus else 0), *([count] if with_cpu else [])}
        for places in problem.candidates(with_cpu):
            if not from_ram and any(p.offloaded and p.experts < count for p in places):
                continue
            used = {number for place in places for number in place[:2]}
            if wanted <= used and (layout := problem.judge(places)):
                found.append(layout)
        if whole := next((layout for layout in found if layout.whole), None):
            return whole
    # Of those that are as quick but for rounding, the first: it has the most even room.
    least = min((layout.seconds for layout in found), default=0)
    return next((layout for layout in found if math.isclose(layout.seconds, least)), None)


class _Problem:
    """The last device is the CPU."""

    def __init__(self, cost: ModelCost, devices: Sequence[DeviceProfile], context: int) -> None:
        self._cost, self._layers, self._devices = cost, cost.layers, devices
        self._context, self._cpu = context, len(devices) - 1
        self._rooms: list[float] = [cost.room(device) for device in devices]
        self._home_room = self._rooms[0]
        self._rooms[0] -= cost.rest.size(context)

    def candidates(self, with_cpu: bool) -> Iterator[list[Place]]:
        """Each with the CPU's experts in RAM, and with them on disk."""
        for places in self._arrangements(with_cpu):
            yield places
            pairs = zip(places, self._layers, strict=True)
            yield [
                place._replace(offloaded=True)
                if place.experts == self._cpu and layer.experts
                else place
                for place, layer in pairs
            ]

    def judge(self, places: Sequence[Place]) -> DeviceLayout | None:
        devices, cpu = self._devices, self._cpu
        spare, offloaded = list(self._rooms), [list[float]() for _ in devices]
        sessions = [0.0] * len(devices)
        for place, layer in zip(places, self._layers, strict=True):
            sessions[place.device] += layer.session_bytes(self._context)
            spare[place.device] -= layer.size(self._context) - layer.experts
            if place.offloaded:
                offloaded[place.experts].append(layer.experts)
            if not place.offloaded or place.experts != cpu:
                spare[cpu if place.offloaded else place.experts] -= layer.experts
        if devices[0].unified:
            spare[cpu] -= self._home_room - spare[0]
        # A prefill goes through one layer's experts at a time, and a GPU fetches the next ones too.
        staged = [max(own, default=0) * (1 if n == cpu else 2) for n, own in enumerate(offloaded)]
        if any(left < least for left, least in zip(spare, staged, strict=True)):
            return None
        spare[cpu] -= staged[cpu]
        caches = [
            min(left / sum(own), 1) if own else 0
            for left, own in zip(spare, offloaded, strict=True)
        ]
        times = self._cost.step_times(devices, self._context, places, caches)
        parts = devices, places, spare, sessions, caches
        return DeviceLayout(self._cost, self._context, *parts, *times)

    def _arrangements(self, with_cpu: bool) -> Iterator[list[Place]]:
        layers, cpu = self._layers, self._cpu
        sizes, rooms = [layer.size(self._context) for layer in layers], self._rooms[:cpu]
        alike = with_cpu and self._devices[0].kind == "cpu"  # parts of one CPU take equal shares
        forced = max(len(layers) // (cpu + 1), 1) if alike else int(with_cpu)
        counts = _balanced(sizes[: len(sizes) - forced], rooms)
        numbers = [number for number, count in enumerate(counts) for _ in range(count)]
        yield [Place(n, n) for n in [*numbers, *[cpu] * (len(layers) - len(numbers))]]
        if alike or not (rooms and any(layer.experts for layer in layers)):
            return
        # Other GPUs take whole layers from the end, and home the dense part of all that it can.
        counts = _filled(sizes[:0:-1], rooms[1:])
        tail = [Place(n, n) for n, count in enumerate(counts, 1) for _ in range(count)][::-1]
        dense = [size - layer.experts for size, layer in zip(sizes, layers, strict=True)]
        own = _filled(dense[: len(layers) - len(tail)], rooms[:1])[0]
        others = [Place(cpu, cpu)] * (len(layers) - len(tail) - own) + tail
        experts = [layer.experts for layer in layers[:own]]
        left = 0 if self._devices[0].unified else rooms[0] - sum(dense[:own])
        kept = _filled(experts[: own - forced], [left])[0]
        yield [Place(0, 0 if i < kept or not n else cpu) for i, n in enumerate(experts)] + others
        if not self._devices[0].unified:
            yield [Place(0, 0, bool(size)) for size in experts] + others


def _filled(sizes: Sequence[float], rooms: Sequence[float]) -> list[int]:
    """How many go into each room, in order."""
    counts, done = [], 0
    for room in rooms:
        first = done
        while done < len(sizes) and (room := room - sizes[done]) >= 0:
            done += 1
        counts.append(done - first)
    return counts


def _balanced(sizes: Sequence[float], rooms: Sequence[float]) -> list[int]:
    """`_filled`, but where all fit, each room keeps a like share free for longer contexts."""
    low, high = 0.0, 1.0
    while high - low > 1e-9:
        middle = (low + high) / 2
        fits = sum(_filled(sizes, [room * middle for room in rooms])) == len(sizes)
        low, high = (low, middle) if fits else (middle, high)
    return _filled(sizes, [room * high for room in rooms])
