"""The launches of ops over packed inputs."""

from mag.kernels.backends.cpu.builder import Builder
from mag.kernels.backends.cpu.records import Record
from mag.kernels.backends.cpu.registry import LOWERINGS
from mag.kernels.ir.ops.mean_pooling import MeanPooling
from mag.kernels.ir.ops.packed_attention import PackedAttention
from mag.kernels.ir.ops.packed_inputs import UnpackInputs
from mag.kernels.ir.ops.packed_rotation import PackedRotation


@LOWERINGS.register(UnpackInputs)
def _unpack(b: Builder, op: UnpackInputs) -> list[Record]:
    own = b.own("out_ids out_types out_positions") | b.tables("tokens")
    return [b.launch("UnpackInputs", **own)]


@LOWERINGS.register(PackedRotation)
def _rotate(b: Builder, op: PackedRotation) -> list[Record]:
    own = b.own("out x frequencies positions")
    return [b.launch("PackedRotation", **own, width=op.x.width, pairs=op.frequencies.size)]


@LOWERINGS.register(PackedAttention)
def _attend(b: Builder, op: PackedAttention) -> list[Record]:
    own = b.own("out q k v positions heads kv_heads head_dim causal scale")
    return [b.launch("PackedAttention", **own)]


@LOWERINGS.register(MeanPooling)
def _pool(b: Builder, op: MeanPooling) -> list[Record]:
    return [b.launch("MeanPooling", **b.own("out x positions"), width=op.x.width)]
