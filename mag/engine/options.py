"""The engine's settings."""

from dataclasses import dataclass
from typing import Literal

from mag.kernels.weights import KvType


@dataclass(frozen=True)
class EngineOptions:
    device: str = "auto"
    kv: KvType = "k8v4"
    quantize: Literal["none", "q8", "q4"] = "q8"  # for 16-bit checkpoints
    context: int | None = None  # None: what the model was trained for
    activations: Literal["auto", "f16"] = "auto"  # `quantize="none"` implies f16
    memory: int | None = None  # bytes on the compute device; None: what is free
    ram: int | None = None  # bytes of host memory for prefixes beside a GPU; None: a share of it
    disk: int = 16 << 30  # bytes of saved prefixes; 0 saves and reads none
    idle: float = 900.0  # seconds without a request before a model unloads; 0: never
    tune: bool = True  # tune kernels in idle time
    sessions: int = 16  # requests of one model that run together; the rest queue
    queue: int = 256  # requests accepted and not yet finished
