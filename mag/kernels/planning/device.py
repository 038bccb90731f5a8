"""A device as the cost model sees it, and all of that model's fitted constants."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple

from mag.hardware import usable_threads

DeviceKind = Literal["cpu", "gpu"]

CROSSING_SECONDS = 60e-6  # from one device to another: a few copies that each wait, and a replay
# On an H100, this and a GPU's `workspace_bytes` come to a measured 1,040 MiB.
_DRIVER_BYTES = 560 << 20
_THREAD_FLOPS = 150e9  # between the prefills of EPYCs with AVX2 and with AVX-512
_THREAD_BYTES = 8e9  # a second, of missed experts: a little under an EPYC's with AVX2
ASSISTING_OPS = 5  # launches that a layer gains if the CPU computes some of its misses


def assisting_threads(usable: int) -> int:
    """Those that compute a GPU's missed experts. The engine's and the server's keep a core each."""
    return max(usable - 2, 1)


class KindConstants(NamedTuple):
    """What the cost model takes to be true of every device of one kind."""

    weight_share: float  # of the bandwidth, at which a decode step reads weights
    cache_share: float  # and the KV cache
    attention_flops_a_byte: float  # that take as long as a byte at the full bandwidth
    heavy_op_seconds: float  # beyond its bytes, for an op that reads matrices or a cache
    light_op_seconds: float
    flops_a_byte: float  # in a prefill, on a typical device
    chunk: int  # tokens in a prefill step
    activation_width: int  # in units of 16 bits
    workspace_bytes: int  # for kernels' code and workspaces
    bandwidth: float  # of a modest device, for one whose own is not known
    link: float  # likewise


CONSTANTS: dict[DeviceKind, KindConstants] = {
    "gpu": KindConstants(  # fitted to four models' shapes on an H100
        weight_share=0.83,
        cache_share=0.98,
        attention_flops_a_byte=float("inf"),
        heavy_op_seconds=1.2e-6,
        light_op_seconds=4.2e-6,  # more, since no weights load meanwhile
        flops_a_byte=100,
        chunk=4096,
        activation_width=1,
        workspace_bytes=480 << 20,
        bandwidth=400e9,
        link=12e9,
    ),
    "cpu": KindConstants(  # fitted to SmolLM2 and Granite with AVX2
        weight_share=0.75,
        cache_share=1,
        attention_flops_a_byte=3,
        heavy_op_seconds=0,
        light_op_seconds=0,
        flops_a_byte=20,
        chunk=256,
        activation_width=2,
        workspace_bytes=0,
        bandwidth=20e9,
        link=1e9,
    ),
}


@dataclass(frozen=True)
class DeviceProfile:
    """A device's memory and speeds, whether they were measured or are only its ratings."""

    kind: DeviceKind
    name: str  # as a stored benchmark gives it
    memory_bytes: int  # that mag may hold
    bandwidth: float | None  # bytes a second, reading its memory
    bandwidth_source: Literal["measured", "estimated"]
    id: str  # as `--device` names it
    link: float | None = None  # bytes a second from below: RAM for a GPU, the disk for a CPU
    unified: bool = False  # a GPU whose memory is the CPU's too
    threads: int | None = None  # of a CPU. None: all that mag may use
    opened: bool = False  # its driver's memory has already been taken out of `memory_bytes`
    assist: float = 0  # of a GPU: bytes a second of missed experts that the CPU takes off its link

    @property
    def constants(self) -> KindConstants:
        return CONSTANTS[self.kind]

    @property
    def driver_bytes(self) -> int:
        """What opening it will take."""
        return _DRIVER_BYTES if self.kind == "gpu" and not self.opened else 0

    @cached_property
    def read_rate(self) -> float:
        return self.bandwidth or self.constants.bandwidth

    @cached_property
    def link_rate(self) -> float:
        return self.link or self.constants.link

    def assisted_by(self, host: DeviceProfile) -> DeviceProfile:
        """With the `assist` to hope for. The link and the CPU read the same RAM."""
        computed = _THREAD_BYTES * assisting_threads(host.threads or usable_threads())
        spare = host.constants.weight_share * host.read_rate - self.link_rate
        return replace(self, assist=max(min(computed, spare), 0))

    @cached_property
    def flops(self) -> float:
        """A second, in a prefill."""
        if self.kind == "gpu":
            return self.constants.flops_a_byte * self.read_rate
        return _THREAD_FLOPS * (self.threads or usable_threads())
