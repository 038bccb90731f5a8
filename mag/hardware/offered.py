"""Adds to a `Machine` the cards that a backend reaches through a driver of its own."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from mag.hardware import nvml, pci, sysfs
from mag.hardware.amdgpu import AmdGpus
from mag.hardware.gpu import Gpu, address_of, describe_gpu, installed_cards, visible_handles
from mag.hardware.intel_gpu import INTEGRATED_ADDRESS
from mag.hardware.machine import Machine
from mag.hardware.nvml import Nvml
from mag.hardware.passed_over import PassedOver
from mag.hardware.pci import PciGpu
from mag.hardware.usable import USE_CPU, Obstacle, torch_would_do_better
from mag.hardware.vendors import locate

_ONLY_ROCM = ("gfx908", "gfx90a", "gfx942", "gfx950")  # which have no graphics driver


@dataclass(frozen=True)
class OfferedCard:
    """A device as a backend's driver describes it."""

    device: str  # as `--device` names it
    name: str
    pci_address: str | None = None
    memory_bytes: int = 0  # all that it can address
    unified: bool = False
    software: bool = False  # a program on the CPU
    driver: str | None = None
    obstacle: Obstacle | None = None  # why it cannot be used
    drawback: str | None = None  # why `auto` leaves it, though it works


def with_cards(
    machine: Machine,
    cards: Sequence[OfferedCard],
    unseen: Callable[[PciGpu], Obstacle | None],
    root: Path,
    named: Collection[str] = (),
) -> Machine:
    """A physical card stays one `Gpu`, under the name by which mag would use it.

    That is torch's where torch can use it. Where any of `cards` is `named`, they come first, with
    software devices and cards that a variable hides. `unseen` says why a GPU is not among them.
    """
    gpus, unused = list(machine.gpus), list(machine.passed_over)
    hidden = set() if named else _hidden(root)
    kept = {gpu.device for gpu in gpus if gpu.device in named or not (named or gpu.obstacle)}
    seen = {card.pci_address for card in cards}
    for card in cards:
        if card.software and not named:
            continue
        gpu = _describe(card, root)
        seen.add(gpu.pci_address)
        twin = next((each for each in gpus if each.same_card(gpu)), None)
        if gpu.pci_address in hidden or (twin and twin.device in kept):
            continue
        _note_offered(unused, gpu, root, by_name=bool(named))
        if twin is None:
            gpus.append(replace(gpu, index=len(gpus)))
        elif not card.obstacle or card.device in named:
            gpus[twin.index] = replace(gpu, index=twin.index)

    usable = [gpu for gpu in gpus if not (gpu.obstacle or gpu.drawback)]
    if any(gpu.reach_bytes is None for gpu in usable):
        slower = {gpu.index for gpu in usable if gpu.reach_bytes is not None}
        drawback = "a discrete GPU is there"
        gpus = [replace(gpu, drawback=drawback) if gpu.index in slower else gpu for gpu in gpus]
    working = {gpu.pci_address for gpu in gpus if not gpu.obstacle}
    for missed in pci.gpus_on_the_bus(root):
        if missed.address not in seen | hidden | working:
            _note_missed(unused, missed, unseen, root, beside_another=bool(usable))
    return replace(machine, gpus=tuple(gpus), passed_over=tuple(unused))


def _describe(card: OfferedCard, root: Path) -> Gpu:
    """Its vendor's library knows its link and its power limit."""
    found = locate(card.pci_address, card.name, root, integrated=card.unified)
    gpu = describe_gpu(found.library, 0, found.handles, root)
    address = card.pci_address or gpu.pci_address
    folder = root / f"sys/bus/pci/devices/{address}"
    node = sysfs.integer(folder / "numa_node")
    gpu = replace(
        gpu,
        device=card.device,
        name=card.name,
        pci_address=address,
        numa_node=node if node is not None and node >= 0 else None,
        driver=card.driver,
        software=card.software,
        obstacle=card.obstacle,
        drawback=card.drawback,
    )
    if not card.unified:
        return replace(gpu, memory_bytes=card.memory_bytes or None, unified_memory=False)
    return replace(
        gpu,
        reach_bytes=card.memory_bytes,
        set_aside_bytes=sysfs.integer(folder / "mem_info_vram_total") or 0,
        pcie_generation=None,
        pcie_width=None,
    )


def _note_offered(unused: list[PassedOver], gpu: Gpu, root: Path, *, by_name: bool) -> None:
    """Torch's obstacle is dropped for a card that works, unless to mend it would be better."""
    earlier = next((each for each in unused if gpu.pci_address in each.pci_addresses), None)
    if own := PassedOver.of(gpu):
        _note(unused, earlier, own)
    elif earlier and earlier.obstacle.broken_setup and gpu.drawback and not by_name:
        why = Obstacle(f"as {gpu.device} {gpu.drawback}", "update the graphics driver", False)
        _note(unused, earlier, PassedOver(gpu.name, why))
    elif earlier:
        unused.remove(earlier)
        if others := tuple(each for each in earlier.pci_addresses if each != gpu.pci_address):
            unused.append(replace(earlier, pci_addresses=others))
        if earlier.obstacle.broken_setup and _suits_torch(gpu, root):
            unused.append(PassedOver(gpu.name, earlier.obstacle, runs_as=gpu.device))


def _suits_torch(gpu: Gpu, root: Path) -> bool:
    """Without NVIDIA's driver, only the bus says whose the card is."""
    if gpu.capability:
        return torch_would_do_better(gpu.capability)
    on_bus = pci.gpus_on_the_bus(root)
    return any((each.vendor, each.address) == (pci.NVIDIA, gpu.pci_address) for each in on_bus)


def _hidden(root: Path) -> set[str]:
    """The addresses of the cards that variables such as CUDA_VISIBLE_DEVICES keep from mag."""

    def addresses(library: Nvml, every: bool) -> Iterator[str]:
        handles = installed_cards(library) if every else visible_handles(library)
        return filter(None, (address_of(library, each) for each in handles))

    nvidia, amd = nvml.nvidia_nvml(), AmdGpus(root)
    installed = {*addresses(nvidia, True), *(card.address for card in amd.installed)}
    return installed - {*addresses(nvidia, False), *addresses(Nvml(amd), False)}


def _note_missed(
    unused: list[PassedOver],
    gpu: PciGpu,
    unseen: Callable[[PciGpu], Obstacle | None],
    root: Path,
    *,
    beside_another: bool,
) -> None:
    """Built-in graphics may only drive a screen, so it is no fault that it is not used."""
    earlier = next((each for each in unused if gpu.address in each.pci_addresses), None)
    built_in = gpu.vendor == pci.INTEL and gpu.address == INTEGRATED_ADDRESS
    if gpu.vendor == pci.AMD:
        card = AmdGpus(root).card_at(gpu.folder)
        if card.gfx in _ONLY_ROCM:
            return
        built_in = card.integrated
    if built_in and beside_another:
        unused[:] = [each for each in unused if each is not earlier]
    elif gpu.vendor == pci.NVIDIA:
        if earlier and earlier.obstacle.fix == USE_CPU and (why := unseen(gpu)):  # too old for CUDA
            _note(unused, earlier, PassedOver(earlier.name, why))
    elif why := gpu.out_of_reach(root) or unseen(gpu):
        why = replace(why, broken_setup=why.broken_setup and not built_in)
        _note(unused, earlier, PassedOver(f"the {gpu.vendor} GPU at {gpu.address}", why))


def _note(unused: list[PassedOver], earlier: PassedOver | None, card: PassedOver) -> None:
    """One line for a card: `earlier` says why torch cannot use it, and `card` why the other."""
    if earlier is None:
        unused.append(card)
        return
    first, second = earlier.obstacle, card.obstacle
    mendable = first.broken_setup and not first.fix.startswith(second.fix)
    both = Obstacle(
        f"{first.reason}, and {second.reason}",
        f"{second.fix}; or {first.fix}" if mendable else second.fix,
        first.broken_setup or second.broken_setup,
    )
    unused[unused.index(earlier)] = replace(earlier, obstacle=both)
