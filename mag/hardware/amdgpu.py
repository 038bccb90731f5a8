"""AMD GPUs from sysfs, behind the calls that `Nvml` makes, so that all cards are read alike."""

import os
from dataclasses import dataclass, replace
from itertools import takewhile
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from mag.hardware import sysfs
from mag.hardware.pci import link_generation
from mag.hardware.sysfs import ROOT

_INTEGRATED = {
    *("gfx902", "gfx909", "gfx90c", "gfx1033", "gfx1035", "gfx1036"),
    *("gfx1103", "gfx1150", "gfx1151", "gfx1152", "gfx1153"),
}


class UnsupportedError(Exception):
    """A query that a card in sysfs cannot answer."""


@dataclass(frozen=True)
class _Card:
    folder: Path
    gfx: str | None  # `None` for a card that ROCm's kernel driver does not list
    uuid: str | None
    integrated: bool

    @property
    def address(self) -> str:
        return self.folder.resolve().name

    def number(self, *patterns: str) -> int:
        """From the first of these files that has one."""
        if (value := sysfs.first(self.folder, *patterns)) is None:
            raise UnsupportedError
        return value

    def memory(self) -> SimpleNamespace:
        """An integrated GPU has none of its own, unless the firmware has set most aside for it."""
        total = self.number("mem_info_vram_total")
        if self.integrated and total < self.number("mem_info_gtt_total"):
            raise UnsupportedError
        return SimpleNamespace(total=total, used=self.number("mem_info_vram_used"))


_ANSWERS: dict[str, Any] = {  # in NVML's units
    "Name": lambda card: sysfs.text(card.folder / "product_name") or f"AMD {card.gfx}",
    "UUID": lambda card: card.uuid,
    "GfxTarget": lambda card: card.gfx,
    "PciInfo": lambda card: SimpleNamespace(busId=card.address),
    "MemoryInfo": _Card.memory,
    "UtilizationRates": lambda card: SimpleNamespace(gpu=card.number("gpu_busy_percent")),
    "Temperature": lambda card, _: card.number("hwmon/*/temp[12]_input") / 1000,  # edge, junction
    "PowerUsage": lambda card: card.number("hwmon/*/power1_input", "hwmon/*/power1_average") / 1000,
    "EnforcedPowerLimit": lambda card: card.number("hwmon/*/power1_cap") / 1000,
    "MaxPcieLinkGeneration": lambda card: link_generation(card.folder),
    "MaxPcieLinkWidth": lambda card: card.number("max_link_width"),
}


class AmdGpus:
    """A stand-in for the pynvml module that answers for AMD cards.

    Cards are in ROCm's order, and only those that its variables leave visible.
    """

    NVMLError = UnsupportedError

    def __init__(self, root: Path = ROOT) -> None:
        cards = []
        for node in sysfs.numbered(root / "sys/class/kfd/kfd/topology/nodes", "").values():
            facts = sysfs.counters(node / "properties")
            folder = root / f"sys/class/drm/renderD{facts.get('drm_render_minor')}/device"
            if version := facts.get("gfx_target_version"):  # a CPU's node has none
                gfx = f"gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}"
                serial = facts.get("unique_id")
                uuid = f"GPU-{serial:016x}" if serial else None
                cards.append(_Card(folder, gfx, uuid, gfx in _INTEGRATED))
        self.installed, cards = cards, _chosen(cards, "ROCR_VISIBLE_DEVICES")
        # Where its own variable is empty, HIP obeys CUDA's, which is applied to all cards later.
        if os.environ.get("HIP_VISIBLE_DEVICES") or "CUDA_VISIBLE_DEVICES" not in os.environ:
            cards = _chosen(cards, "HIP_VISIBLE_DEVICES")
        driver = sysfs.text(root / "sys/module/amdgpu/version")
        self._calls: dict[str, Any] = {
            "nvmlInit": lambda: None,
            "nvmlSystemGetInstalledCount": self.installed.__len__,
            "nvmlDeviceGetCount": cards.__len__,
            "nvmlDeviceGetHandleByIndex": cards.__getitem__,
            "nvmlSystemGetDriverVersion": lambda: (
                f"amdgpu {driver or ''}".strip() if cards else None
            ),
            **{f"nvmlDeviceGet{name}": answer for name, answer in _ANSWERS.items()},
        }

    def card_at(self, folder: Path, *, integrated: bool = False) -> _Card:
        """The handle for a folder on the PCI bus, whether or not ROCm would see that card."""
        listed = (card for card in self.installed if card.address == folder.name)
        card = next(listed, _Card(folder, None, None, integrated))
        return replace(card, integrated=integrated or card.integrated)

    def __getattr__(self, name: str) -> Any:
        return self._calls.get(name)


def free_set_aside(address: str | None, root: Path = ROOT) -> int:
    """What is free of the RAM that firmware keeps for an integrated GPU, unseen by the system."""
    folder = root / f"sys/bus/pci/devices/{address}"
    total, used = (sysfs.integer(folder / f"mem_info_vram_{name}") for name in ("total", "used"))
    return max(total - used, 0) if total and used is not None else 0


def _chosen(cards: list[_Card], variable: str) -> list[_Card]:
    if variable not in os.environ:
        return cards
    named = {str(i): card for i, card in enumerate(cards)} | {c.uuid or "-": c for c in cards}
    entries = [entry.strip() for entry in os.environ[variable].split(",")]
    return [named[entry] for entry in takewhile(named.__contains__, entries)]
