"""The machine as a tree of short lines."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from mag.hardware import Cpu, Disk, Gpu, Machine, PassedOver
from mag.tui import text


@dataclass(frozen=True)
class _Node:
    label: str
    detail: str
    children: Sequence["_Node"] = ()


def pcie(gpu: Gpu) -> str | None:
    if gpu.pcie_generation and gpu.pcie_width:
        return f"PCIe {gpu.pcie_generation} x{gpu.pcie_width}"
    return None


def short_name(machine: Machine, devices: str) -> str:
    """`GPU1` for `cuda:1`, as the tree and the sensors call it."""
    gpus = ((name, machine.gpu_of(name)) for name in devices.split(","))
    return ",".join(f"GPU{gpu.index}" if gpu else name for name, gpu in gpus)


def unused_label(card: PassedOver) -> str:
    return "Not at its best" if card.runs_as else "Not used"


def _cpu(cpu: Cpu) -> _Node:
    sockets = [
        _Node(
            f"socket {socket.index}",
            text.joined(text.counted(socket.cores, "core"), text.counted(socket.threads, "thread")),
            [_Node(c.name, f"{c.count} x {text.size(c.size_bytes)}") for c in socket.caches],
        )
        for socket in cpu.sockets
    ]
    usable = text.joined(
        text.counted(cpu.usable_threads, "compute thread"),
        None if cpu.quota is None else f"the cgroup allows {cpu.quota:g} CPUs",
    )
    units = _Node("vector units", " ".join(cpu.vector_units) or "none")
    return _Node("CPU", cpu.name, [_Node("mag uses", usable), units, *sockets])


def _memory(machine: Machine) -> _Node:
    limit = machine.memory_limit_bytes
    detail = text.joined(
        text.size(machine.memory_bytes),
        f"the cgroup allows {text.size(limit)}" if limit < machine.memory_bytes else None,
    )
    nodes = [
        _Node(
            f"NUMA node {node.index}",
            text.joined(text.size(node.memory_bytes), node.cpus and f"CPUs {node.cpus}"),
        )
        for node in machine.cpu.numa_nodes
    ]
    return _Node("RAM", detail, nodes)


def _gpu(gpu: Gpu, machine: Machine) -> _Node:
    memory = "shared with the CPU" if gpu.unified_memory else text.size(gpu.memory_bytes)
    node = None if gpu.numa_node is None else f"NUMA node {gpu.numa_node}"
    power = text.MISSING if gpu.power_limit_watts is None else f"{gpu.power_limit_watts:.0f} W"
    peers = {other.pci_address: f"GPU{other.index}" for other in machine.gpus}
    reach = None if gpu.reach_bytes is None else f"it can address {text.size(gpu.reach_bytes)}"
    children = [
        _Node("memory", text.joined(memory, reach, "a MIG slice" if gpu.mig else None)),
        _Node("power limit", power),
        _Node("driver", (machine.gpu_driver if gpu.through_torch else gpu.driver) or text.MISSING),
        _Node("link", text.joined(pcie(gpu), gpu.pci_address, node) or text.MISSING),
        *(_Node("NVLink", f"x{n.lanes} to {peers.get(n.peer, n.peer)}") for n in gpu.nvlinks),
    ]
    if gpu.drawback and not gpu.obstacle:
        children.append(_Node("only by name", f"since {gpu.drawback}"))
    detail = text.joined(gpu.name, gpu.device, gpu.capability)
    return _Node(f"GPU{gpu.index}", detail, children)


def _unused(card: PassedOver) -> _Node:
    children = [_Node("since", card.obstacle.reason), _Node("fix", card.obstacle.fix)]
    return _Node(unused_label(card), card.name, children)


def _disk(disk: Disk) -> _Node:
    kind = {True: "spinning", False: "solid state", None: None}[disk.rotational]
    kind = kind if disk.model else None  # a virtual disk claims to spin
    room = f"{text.size(disk.free_bytes)} free of {text.size(disk.total_bytes)}"
    children = [_Node("room", room), _Node("models", disk.folder.partition("/models--")[0])]
    detail = text.joined(disk.model, disk.device, kind, disk.filesystem)
    return _Node("Disk", detail or text.MISSING, children)


def _walk(nodes: Sequence[_Node], indent: str) -> Iterator[tuple[str, str, str]]:
    for node in nodes:
        branch, stem = ("└─ ", "   ") if node is nodes[-1] else ("├─ ", "│  ")
        yield indent + branch, node.label, text.one_line(node.detail)
        yield from _walk(node.children, indent + stem)


def tree(machine: Machine) -> list[tuple[str, str, str]]:
    """Each line's guides, label and detail. Labels are padded so that details line up."""
    gpus = [_gpu(gpu, machine) for gpu in machine.gpus] or [_Node("GPU", "none visible")]
    gpus += map(_unused, machine.passed_over)
    disks = [_disk(machine.disk)] if machine.disk else []
    lines = [
        ("", "Machine", text.joined(machine.system, machine.cpu.architecture)),
        *_walk([_cpu(machine.cpu), _memory(machine), *gpus, *disks], ""),
    ]
    width = max(len(guides + label) for guides, label, _ in lines) + 2
    return [(guides, label.ljust(width - len(guides)), detail) for guides, label, detail in lines]
