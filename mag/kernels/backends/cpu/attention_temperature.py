"""Queries scaled by their position."""

from mag.kernels.backends.cpu.builder import Builder
from mag.kernels.backends.cpu.records import Record
from mag.kernels.backends.cpu.registry import LOWERINGS
from mag.kernels.ir.ops.attention_temperature import AttentionTemperature


@LOWERINGS.register(AttentionTemperature)
def lower(b: Builder, op: AttentionTemperature) -> list[Record]:
    return [b.launch("AttentionTemperature", **b.own("out x beta period"), width=op.x.width)]
