"""The engine's settings."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, Self

from mag.errors import MagError
from mag.kernels.ir.weights import DEFAULT_KV, KV_LAYOUTS, KvType
from mag.settings.models import ModelTable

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
    memory: int | None = None  # bytes on each device; None: what is free
    ram: int | None = None  # bytes of host memory for prefixes beside a GPU; None: a share of it
    disk: int = 16 << 30  # bytes of saved prefixes, and again of packed weights; 0 for none
    store: Path | None = None  # the folder for them; None: in mag's cache
    limits: Path | None = None  # the file that remembers the governor's limits; None: none does
    idle: float = 900.0  # seconds without a request before a model unloads; 0: never
    tune: bool = True  # tune kernels in idle time
    untuned: bool = False  # start from the default kernels, whatever results are saved or shipped
    sessions: int = MAX_SESSIONS  # requests of one model that run together, if memory lets them
    queue: int = 256  # requests accepted and not yet finished
    models: tuple[ModelTable, ...] = ()  # that may be served by their names
    label: str = ""  # of its first device, where replicas share one: `cpu#2`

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

    def for_table(self, table: ModelTable | None) -> Self:
        """With the settings that a model has of its own."""
        return replace(self, **table.settings) if table else self

    def sharing_weights(self, table: ModelTable) -> list[ModelTable]:
        """The tables that are loaded together with one, their leader first."""
        group = [each for each in self.models if each.leader == table.leader]
        return sorted(group, key=lambda each: each.name != table.leader)
