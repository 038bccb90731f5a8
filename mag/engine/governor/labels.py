"""The devices that a limit can name, and the limits that hold on each."""

from dataclasses import replace

from mag.engine.errors import InvalidRequestError
from mag.engine.governor.limits import LimitTable
from mag.engine.status.governor import Limits
from mag.errors import quoted
from mag.kernels.backends import select


def labels_of(devices: str, first: str = "") -> list[str]:
    """Of the devices that `--device` may compute on, in their order. `first` renames that one."""
    names = select.usable_devices() if devices == "auto" else devices.split(",")
    labels = select.labelled(sorted(names, key=lambda name: name == select.HOST))
    return [first or labels[0], *labels[1:]]


def known_label(name: str, own: list[str]) -> str:
    """The label of one of an engine's `own` devices, or of another in this machine."""
    (label,) = select.labelled([name])
    if label in own:
        return label
    others = [*select.usable_devices(), *select.offered_like(label), select.HOST]
    known = list(dict.fromkeys([*own, *others]))
    if label not in known:
        raise InvalidRequestError(
            f"there is no device {quoted(name)}: the devices are {', '.join(known)}"
        )
    return label


def limits_on(label: str, table: LimitTable, first: str) -> Limits:
    """The common cap on memory leaves out the CPU beside a `first` GPU, for which `--ram` is."""
    limits = table.of(label)
    if select.unlabelled(label) == select.HOST != select.unlabelled(first):
        return replace(limits, memory=table.devices.get(label, {}).get("memory"))
    return limits
