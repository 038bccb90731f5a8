"""How a model that does not fit its device would be laid out, before it is even downloaded."""

from __future__ import annotations

from mag.kernels.ir.control import PAGE_TOKENS
from mag.kernels.planning import placement
from mag.kernels.planning.layer_cost import LayerCost
from mag.library.device import Device, Surroundings
from mag.library.estimate import Demand


def lay_out(
    demand: Demand, device: Device, around: Surroundings, context: int
) -> placement.DeviceLayout | None:
    """With the layers taken to be alike, and a typical disk."""
    d, count = demand, demand.layers
    dense, dense_read = (
        d.weight_bytes - d.outer_bytes - d.expert_bytes,
        d.step_bytes - d.expert_read,
    )
    flops_a_byte = 2 * d.parameters / d.weight_bytes
    layer = LayerCost(
        dense / count,
        d.expert_bytes / count,
        d.agents * d.state_bytes / count,
        d.agents * d.page_bytes / PAGE_TOKENS / count,
        dense_read / count,
        d.expert_read / count,
        flops_a_byte * dense / count,
        flops_a_byte * d.expert_read / d.agents / count,
        (d.heavy_ops + d.row_ops / 2) / count,
    )

    def room(each: Device) -> float:
        return each.memory_bytes - d.scratch_bytes(each)

    host = around.host or device
    cards = [device, *around.gpus] if device.kind == "gpu" else []
    gpus = [
        placement.gpu(card.id, room(card), card.bandwidth, card.link, unified=card.unified)
        for card in cards
    ]
    cpu = placement.cpu(room(host) if host.kind == "cpu" else 0, host.bandwidth or 20e9, None)
    return placement.solve(LayerCost(d.outer_bytes), [layer] * count, gpus, cpu, context)


def in_short(layout: placement.DeviceLayout) -> str:
    """The slowest thing that it draws on."""
    cpu = len(layout.devices) - 1
    if any(place.offloaded and place.experts == cpu for place in layout.places):
        return "disk"
    if any(place.experts == cpu for place in layout.places):
        return "CPU"
    return "GPUs" if layout.resident else "RAM"
