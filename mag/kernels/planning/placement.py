"""Solves for the layout over devices that takes the least time per token and fits.

The first device is home: it has the embedding, the head and the sampler. Nothing here needs torch.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, pairwise
from typing import NamedTuple

from mag.hardware import usable_threads
from mag.kernels.planning.layer_cost import LayerCost

PLANNED_TOKENS = 16384  # of context that a layout leaves room for, at the least
_READ_PER_WRITTEN = 16  # new prompt tokens for each token of a reply, in an agent's work
_CROSSING_SECONDS = 60e-6  # a few copies that each wait for the device, and a replay
# From prefill and decode on an H100; and between the prefills of EPYCs with AVX2 and with AVX-512.
_GPU_FLOPS_A_BYTE, _GPU_LAUNCH_SECONDS, _CPU_THREAD_FLOPS = 100, 3.2e-6, 150e9


@dataclass(frozen=True)
class DeviceProfile:
    name: str  # cuda:N or cpu
    room: float  # bytes for weights, sessions and a cache of experts
    bandwidth: float  # bytes a second, reading its memory
    link: float  # the same from the level below: RAM for a GPU, and the disk for the CPU
    flops: float  # a second, in a prefill
    chunk: int  # tokens in a prefill step
    launch_seconds: float = 0.0
    unified: bool = False  # a GPU whose room is the CPU's too


def gpu(
    name: str, room: float, bandwidth: float | None, link: float | None, *, unified: bool = False
) -> DeviceProfile:
    """A speed that is not known counts as that of a modest card."""
    bandwidth = bandwidth or 400e9
    flops = _GPU_FLOPS_A_BYTE * bandwidth
    return DeviceProfile(
        name, room, bandwidth, link or 12e9, flops, 4096, _GPU_LAUNCH_SECONDS, unified
    )


def cpu(
    room: float, bandwidth: float, disk: float | None, threads: int | None = None
) -> DeviceProfile:
    flops = _CPU_THREAD_FLOPS * (threads or usable_threads())
    return DeviceProfile("cpu", room, bandwidth, disk or 1e9, flops, 256)


def scratch_bytes(weights: float, *, on_gpu: bool) -> float:
    """What to leave for activations, tables and code."""
    return min(weights, 768 << 20) if on_gpu else min(weights / 8, 128 << 20)


class Place(NamedTuple):
    """Of a layer. Devices go by their numbers."""

    device: int
    experts: int
    offloaded: bool = False  # the experts are a level below their device, behind its cache


@dataclass(frozen=True)
class DeviceLayout:
    devices: Sequence[DeviceProfile]
    places: Sequence[Place]
    spare: Sequence[float]  # bytes on each device, beyond its weights and the planned session
    sessions: Sequence[float]  # bytes on each for that session
    caches: Sequence[float]  # the share of its offloaded experts that each device has room for
    decode_seconds: float
    prefill_seconds: float  # for a token

    @property
    def seconds(self) -> float:
        return self.decode_seconds + _READ_PER_WRITTEN * self.prefill_seconds

    @property
    def whole(self) -> bool:
        return all(place == Place(0, 0) for place in self.places)

    @property
    def resident(self) -> bool:
        """Whether the GPUs hold everything, so that a further one would not help."""
        return not any(p.offloaded or p.experts == len(self.devices) - 1 for p in self.places)

    def lines(self) -> list[str]:
        """For people: a line for each run of layers that are placed alike."""
        lines, first = [], 1
        for place, run in groupby(self.places):
            last, home = first + len(list(run)) - 1, self.devices[place.experts].name
            words = f"layers {first}-{last}" if last > first else f"layer {first}"
            words += f" on {self.devices[place.device].name}"
            if place.offloaded:
                words += f", experts {'from disk' if home == 'cpu' else 'from RAM'}"
            if place.experts != place.device:
                words += f" on {home}" if place.offloaded else f", experts on {home}"
            lines.append(words)
            first = last + 1
        return lines


def solve(
    rest: LayerCost,
    layers: Sequence[LayerCost],
    gpus: Sequence[DeviceProfile],
    host: DeviceProfile,
    context: int,
    *,
    all_gpus: bool = False,
    with_cpu: bool = False,
) -> DeviceLayout | None:
    """`None` if nothing fits. `all_gpus` and `with_cpu` say which devices must get a part."""
    found = []
    for count in [len(gpus)] if all_gpus or not gpus else range(1, len(gpus) + 1):
        problem = _Problem(rest, layers, [*gpus[:count], host], context)
        wanted = {*range(count if all_gpus else 0), *([count] if with_cpu else [])}
        for places in problem.candidates(with_cpu):
            used = {number for place in places for number in place[:2]}
            if wanted <= used and (layout := problem.judge(places)):
                found.append(layout)
        if whole := next((layout for layout in found if layout.whole), None):
            return whole
    return min(found, key=lambda layout: layout.seconds, default=None)


class _Problem:
    """The last device is the CPU."""

    def __init__(
        self,
        rest: LayerCost,
        layers: Sequence[LayerCost],
        devices: Sequence[DeviceProfile],
        context: int,
    ) -> None:
        self._rest, self._layers, self._devices = rest, layers, devices
        self._context, self._cpu = context, len(devices) - 1
        self._rooms = [device.room for device in devices]
        self._rooms[0] -= rest.size(context)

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
            sessions[place.device] += layer.session(self._context)
            spare[place.device] -= layer.size(self._context) - layer.experts
            if place.offloaded:
                offloaded[place.experts].append(layer.experts)
            if not place.offloaded or place.experts != cpu:
                spare[cpu if place.offloaded else place.experts] -= layer.experts
        if devices[0].unified:
            spare[cpu] -= devices[0].room - spare[0]
        # A prefill goes through one layer's experts at a time, and a GPU fetches the next ones too.
        staged = [max(own, default=0) * (1 if n == cpu else 2) for n, own in enumerate(offloaded)]
        if any(left < least for left, least in zip(spare, staged, strict=True)):
            return None
        spare[cpu] -= staged[cpu]
        caches = [
            min(left / sum(own), 1) if own else 0
            for left, own in zip(spare, offloaded, strict=True)
        ]
        return DeviceLayout(
            devices, places, spare, sessions, caches, *self._seconds(places, caches)
        )

    def _arrangements(self, with_cpu: bool) -> Iterator[list[Place]]:
        layers, cpu = self._layers, self._cpu
        sizes, rooms = [layer.size(self._context) for layer in layers], self._rooms[:cpu]
        forced = [cpu] * with_cpu
        counts = _balanced(sizes[: len(sizes) - len(forced)], rooms)
        numbers = [number for number, count in enumerate(counts) for _ in range(count)]
        yield [Place(n, n) for n in [*numbers, *[cpu] * (len(layers) - len(numbers))]]
        if not (rooms and any(layer.experts for layer in layers)):
            return
        # Other GPUs take whole layers from the end, and home the dense part of all that it can.
        counts = _filled(sizes[:0:-1], rooms[1:])
        tail = [Place(n, n) for n, count in enumerate(counts, 1) for _ in range(count)][::-1]
        dense = [size - layer.experts for size, layer in zip(sizes, layers, strict=True)]
        own = _filled(dense[: len(layers) - len(tail)], rooms[:1])[0]
        others = [Place(cpu, cpu)] * (len(layers) - len(tail) - own) + tail
        experts = [layer.experts for layer in layers[:own]]
        left = 0 if self._devices[0].unified else rooms[0] - sum(dense[:own])
        kept = _filled(experts[: own - len(forced)], [left])[0]
        yield [Place(0, 0 if i < kept or not n else cpu) for i, n in enumerate(experts)] + others
        if not self._devices[0].unified:
            yield [Place(0, 0, bool(size)) for size in experts] + others

    def _seconds(self, places: Sequence[Place], caches: Sequence[float]) -> tuple[float, float]:
        """Routing is taken to be even. A real model's is not, and then the caches do better."""
        stops = [0, *(n for p in places for n in (p.device, p.experts, p.device)), 0]
        decode = _CROSSING_SECONDS * sum(a != b for a, b in pairwise(stops))
        prefill = 0.0
        rest = replace(self._rest, dense_flops=0)  # the head sees one token of a prompt
        for place, piece in zip([Place(0, 0), *places], [rest, *self._layers], strict=True):
            device, other = self._devices[place.device], self._devices[place.experts]
            missed = 1 - caches[place.experts] if place.offloaded else 0
            decode += (piece.dense_read + self._context * piece.token) / device.bandwidth
            decode += piece.launches * device.launch_seconds
            decode += piece.experts_read * (1 / other.bandwidth + missed / other.link)
            prefill += piece.dense_flops / device.flops + piece.experts_flops / other.flops
            prefill += piece.experts * missed / other.link / self._devices[0].chunk
        return decode, prefill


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
