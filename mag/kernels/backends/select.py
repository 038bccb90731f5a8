"""The list of backends, and which of them `--device` asks for. Importing it imports no torch."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from importlib import import_module
from itertools import combinations
from typing import TYPE_CHECKING

from mag.errors import MagError
from mag.kernels.backends.spec import BackendSpec

if TYPE_CHECKING:
    from mag.hardware import Machine
    from mag.hardware.gauge import Gauge
    from mag.kernels.runtime.backend import Activations, Backend

FOLDERS = ("cpu", "mlx", "triton", "vulkan")  # `auto` takes the first with a usable device
SPECS: list[BackendSpec] = [import_module(f"{__package__}.{name}.spec").SPEC for name in FOLDERS]
HOST = SPECS[0].device  # what runs anywhere, and can take layers beside GPUs
_BY_WORD = {spec.device: spec for spec in SPECS}


def device_forms() -> list[str]:
    """What `--device` takes beside `auto`, for help and errors: `cpu`, `cuda:N`."""
    return [spec.device + ":N" * spec.numbered for spec in SPECS]


def spec_of(device: str) -> BackendSpec:
    """For one device's name, which is not `auto`."""
    if spec := _find(device):
        return spec
    *others, last = device_forms()
    raise MagError(f"unknown device {device!r}: use auto, {', '.join(others)} or {last}")


def on_host(device: str) -> bool:
    """Whether it names one device whose memory is the host's. Any other text does not."""
    spec = _find(device)
    return spec is not None and not spec.numbered


def is_valid(devices: str) -> bool:
    """Whether it is `auto`, one device, cards with the host first or last, or parts of the host."""
    names = devices.split(",")
    if len(names) == 1:
        return devices == "auto" or _find(devices) is not None
    if set(names) == {HOST}:
        return True
    cards = names[1:] if names[0] == HOST else names[:-1] if names[-1] == HOST else names
    return all(spec and spec.numbered and spec.splits for spec in map(_find, cards))


def labelled(devices: Iterable[str]) -> list[str]:
    """What status and limits call them. Repeats of one device are numbered: `cpu`, `cpu#2`."""
    seen, labels = Counter[str](), []
    for device in devices:
        spec = _find(device)
        name = f"{spec.device}:{_index(device)}" if spec and spec.numbered else device
        seen[name] += 1
        labels.append(f"{name}#{seen[name]}" if seen[name] > 1 else name)
    return labels


def unlabelled(label: str) -> str:
    """The device that one of `labelled` is a part of."""
    return label.partition("#")[0]


def usable_devices() -> list[str]:
    """What `auto` may spread a model over, the best first; or just the host. Without torch."""
    return next(filter(None, (spec.usable() for spec in SPECS)), [HOST])


def default_device() -> str:
    """What `auto` stands for. Where no other device is seen, it asks torch."""
    return next((name for spec in SPECS for name in spec.usable() or spec.undetected()), HOST)


def machine_for(devices: str = "auto", machine: Machine | None = None) -> Machine:
    """This machine, with each card under the name by which `--device` would use it.

    A backend's own driver is started only if it is named, or if `auto` has nothing better.
    """
    from mag import hardware

    machine, names = machine or hardware.describe(), labelled(devices.split(","))
    for spec in SPECS:
        if devices == "auto" and not spec.numbered and spec.usable():
            break
        if not spec.own_driver:
            continue
        if any(_find(name) is spec for name in names):
            machine = spec.added_to(machine, names)
        elif devices == "auto" and not hardware.usable_gpus(machine.gpus):
            machine = spec.added_to(machine)
    return machine


def device_at(index: int) -> str:
    """The name by which mag can use the GPU that CUDA or ROCm gives this number."""
    from mag.hardware import describe

    machine = describe()
    for spec in SPECS:
        if spec.own_driver and (index >= len(machine.gpus) or machine.gpus[index].obstacle):
            machine = spec.added_to(machine)
    return machine.gpus[index].device if index < len(machine.gpus) else f"cuda:{index}"


def offered_like(device: str) -> list[str]:
    """The working devices of the backend that it names, if only that backend knows them."""
    spec = _find(device)
    return [card.device for card in spec.cards() if not card.obstacle] if spec else []


def require_distinct(devices: Sequence[str]) -> None:
    """Two backends on one card would each count its memory, and each hold it to its limits."""
    cards = [name for name in devices if not on_host(name)]
    if len(set(map(_find, cards))) < 2:
        return
    gpus = {name: gpu for name in cards if (gpu := machine_for(name).gpu_of(name))}
    for (name, gpu), (other, twin) in combinations(gpus.items(), 2):
        if _find(name) is not _find(other) and gpu.same_card(twin):
            raise MagError(f"{name} and {other} are the same card, {gpu.name}: name only one")


def open_gauge(device: str) -> Gauge:
    from mag.hardware import gauge, sysfs

    if on_host(device):
        return gauge.host_gauge(sysfs.ROOT)
    gpu = machine_for(device).gpu_of(device)
    return gauge.gauge_of(gpu, sysfs.ROOT) if gpu else gauge.Gauge()


def packages() -> list[str]:
    """Those whose versions belong in a report."""
    return ["torch", *(package for spec in SPECS for package in spec.packages)]


def open_backend(device: str = "auto", activations: Activations = "auto") -> Backend:
    if device == "auto":
        device = default_device()
    return spec_of(device).open(_index(device), activations)


def _index(device: str) -> int:
    return int(device.partition(":")[2] or 0)


def _find(device: str) -> BackendSpec | None:
    match = re.fullmatch(r"(\w+)(:\d{1,3})?", device)
    spec = _BY_WORD.get(match[1]) if match else None
    return spec if spec and match and (spec.numbered or not match[2]) else None
