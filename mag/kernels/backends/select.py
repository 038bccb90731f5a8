"""The list of backends, and which of them `--device` asks for. Importing it imports no torch."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable
from importlib import import_module
from typing import TYPE_CHECKING

from mag.errors import MagError
from mag.kernels.backends.spec import BackendSpec

if TYPE_CHECKING:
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
    if (best := usable_devices()[0]) != HOST:
        return best
    return next((device for spec in SPECS for device in spec.undetected()), HOST)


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
