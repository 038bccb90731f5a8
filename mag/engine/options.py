"""The engine's settings."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from mag.errors import MagError
from mag.kernels.ir.weights import DEFAULT_KV, KV_LAYOUTS, KvType

MAX_SESSIONS = 64  # the largest decode step that every backend has


@dataclass(frozen=True)
class EngineOptions:
    """What an engine is started with. `mag.settings` has the ones that users set."""

    device: str = "auto"
    kv: KvType = DEFAULT_KV
    quantize: Literal["none", "q8", "q4"] = "q8"  # for 16-bit checkpoints
    context: int | None = None  # None: what the model was trained for
    activations: Literal["auto", "f16"] = "auto"  # `quantize="none"` implies f16
    draft: str = "auto"  # or off, suffix, or the name of a drafter's weights
    memory: int | None = None  # bytes on the compute device; None: what is free
    ram: int | None = None  # bytes of host memory for prefixes beside a GPU; None: a share of it
    disk: int = 16 << 30  # bytes of saved prefixes, and again of packed weights; 0 for none
    store: Path | None = None  # the folder for them; None: in mag's cache
    limits: Path | None = None  # the file that remembers the governor's limits; None: none does
    idle: float = 900.0  # seconds without a request before a model unloads; 0: never
    tune: bool = True  # tune kernels in idle time
    untuned: bool = False  # start from the default kernels, whatever results are saved or shipped
    sessions: int = MAX_SESSIONS  # requests of one model that run together, if memory lets them
    queue: int = 256  # requests accepted and not yet finished

    def __post_init__(self) -> None:
        if self.kv not in KV_LAYOUTS:
            raise MagError(f"unknown KV type {self.kv!r}: use {', '.join(KV_LAYOUTS)}")
        least = {
            "context": 2,
            "memory": 1,
            "ram": 0,
            "disk": 0,
            "idle": 0,
            "sessions": 1,
            "queue": 1,
        }
        for name, bound in least.items():
            if (value := getattr(self, name)) is not None and not value >= bound:
                raise MagError(f"{name} must be at least {bound}, not {value}")
        if self.sessions > MAX_SESSIONS:
            raise MagError(f"at most {MAX_SESSIONS} sessions can run together, not {self.sessions}")
