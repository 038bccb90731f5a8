"""Everything that the engine shows of itself, as immutable data that survives JSON.

Times are seconds since the epoch, and sizes are bytes. Names and output are untrusted text.
"""

from dataclasses import dataclass, field
from functools import cache
from typing import TYPE_CHECKING, Any, Literal

from mag.engine.status.governor import GovernorStatus, Limits, ScopedLimits
from mag.engine.status.preview import OutputSpan
from mag.kernels.tuner.progress import TuningProgress

if TYPE_CHECKING:
    from pydantic import TypeAdapter

Health = Literal["starting", "ok", "failed", "stopped"]
ModelState = Literal[
    "unloaded", "downloading", "waiting", "loading", "compiling", "ready", "unloading", "failed"
]  # `waiting`: for another model's replies to end and make room
SessionState = Literal["queued", "prefill", "decode", "paused", "resting"]


@dataclass(frozen=True)
class Progress:
    """Bytes while downloading or loading, and kernels or programs while compiling."""

    done: int
    total: int
    seconds: float = 0.0  # since this stage began


@dataclass(frozen=True)
class LayoutStatus:
    """Of a model that is not whole on one device."""

    lines: tuple[str, ...]
    expected_tokens_per_second: float  # for one session, if experts were chosen evenly
    expert_cache_bytes: int = 0
    expert_hits: float | None = None  # the share that the cache has served, while decoding
    experts_on_cpu: float | None = None  # and the share that the CPU has computed for a GPU


@dataclass(frozen=True)
class ModelStatus:
    """A served model, or one that is on its way."""

    id: str
    state: ModelState = "unloaded"
    default: bool = False
    family: str = ""
    quant: str = ""
    context: int = 0
    weight_bytes: int = 0
    progress: Progress | None = None
    tuning: TuningProgress | None = None  # None until loaded, or with tuning off
    tuning_enabled: bool = False  # False once stopped, and while a benchmark runs
    error: str | None = None
    layout: LayoutStatus | None = None
    task: Literal["generate", "embed", "rerank"] = (
        "generate"  # only one that generates is a default
    )
    pinned: bool = False  # it unloads only when told to
    adapters: tuple[str, ...] = ()  # further names over its weights, most with a LoRA adapter
    source: str = ""  # the id that its files have in the library


@dataclass(frozen=True)
class MemoryStatus:
    """The kinds up to `overhead` are on the compute device, and add up to `held`."""

    weights: int = 0
    own: int = 0  # KV and state that one running session uses
    shared: int = 0  # KV that several running sessions use, counted once
    evictable: int = 0  # cached prefixes that no running session uses, and cached experts
    scratch: int = 0
    overhead: int = 0  # the driver's context, and compiled code
    held: int = 0
    limit: int = 0  # the most that mag may hold now: `--memory`, or less if others have taken it
    ram: int = 0  # prefixes and state snapshots waiting in host memory
    ram_checkpoints: int = 0  # state snapshots' part of `ram`
    disk: int = 0


@dataclass(frozen=True)
class DeviceStatus:
    """A device that a replica, or a stage of a split model, computes on."""

    name: str  # as `--device` has it, with `#2` and so on for repeats
    box: str = ""  # its machine, in a cluster
    memory: MemoryStatus = MemoryStatus()
    limits: Limits = field(default_factory=Limits)  # its own, and else the common ones
    governor: GovernorStatus = field(default_factory=GovernorStatus)
    reach: int = 0  # the bytes that mag could hold there without a cap


@dataclass(frozen=True)
class SessionStatus:
    """A conversation: its running request, or else its last one."""

    id: str  # unique, and steady from turn to turn
    agent: str = ""
    person: str = ""  # the name of the key that sent it
    person_id: str = ""  # `Person.id`, which says whose it is
    name: str = ""  # `Request.session`
    model: str = ""
    device: str = ""  # its replica's first
    box: str = ""  # in a cluster
    state: SessionState = "queued"
    since: float = 0.0  # when it entered this state
    turn: int = 1
    context_tokens: int = 0  # prompt and output
    prompt_tokens: int = 0
    cached_tokens: int = 0
    prefilled_tokens: int = 0  # of the prompt, the cached ones included
    output_tokens: int = 0
    own_bytes: int = 0  # on the compute device
    shared_bytes: int = 0  # there too, and used by other listed sessions as well
    tokens_per_second: float = 0.0  # decoding now; 0 in any other state
    prefill_tokens_per_second: float = 0.0
    time_to_first_token: float | None = None  # from submission
    queue_seconds: float = 0.0  # these four add up to the request's whole time, so far
    load_seconds: float = 0.0
    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0
    speeds: tuple[float, ...] = ()  # tokens decoded in each recent second, oldest first
    output: str = ""  # the tail of the reply
    parts: tuple[OutputSpan, ...] = ()  # of `output`
    finish_reason: str | None = None
    cache_miss: str = ""  # why less was cached than could be, such as "evicted 3 minutes ago"
    diverged_token: int | None = None  # where this prompt left the previous turn's prompt
    diverged_message: int | None = None  # the same, as an index into `Request.message_starts`
    paused_for_memory: bool = False
    drafter: str = ""  # the latest in this reply
    drafted_tokens: int = 0
    accepted_tokens: int = 0  # of those
    draft_gain: float | None = None  # this reply's decode speed, against that without drafts


@dataclass(frozen=True)
class Totals:
    """Since the start."""

    requests: int = 0
    errors: int = 0  # with those that the server failed at outside the engine
    refused: int = 0  # by the server, and so not among `requests`
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0


@dataclass(frozen=True)
class Bandwidths:
    """Measured bytes a second, reading. `None`: there is no such thing, or no way to measure it."""

    ram: float | None = None
    disk: float | None = None  # the default model's
    gpu: float | None = None
    link: float | None = None  # from RAM to the GPU


@dataclass(frozen=True)
class Snapshot:
    """The whole engine at one moment."""

    time: float = 0.0
    started: float = 0.0
    health: Health = "starting"  # `failed`: the engine cannot go on, and `error` says why
    error: str | None = None  # also the latest fault that the engine outlived
    backend: str = ""  # empty until the first load
    device: str = ""
    kv: str = ""
    models: tuple[ModelStatus, ...] = ()
    sessions: tuple[SessionStatus, ...] = ()  # oldest first
    memory: MemoryStatus = MemoryStatus()
    tokens_per_second: float = 0.0  # decoding, in all
    totals: Totals = Totals()
    limits: Limits = field(default_factory=Limits)
    governor: GovernorStatus = field(default_factory=GovernorStatus)
    bandwidths: Bandwidths | None = None  # None until a `Measure` has ended
    devices: tuple[DeviceStatus, ...] = ()  # that are in use, `device` first
    scoped_limits: tuple[ScopedLimits, ...] = ()  # also of devices that are not in use

    def limits_of(self, device: str = "", box: str = "") -> Limits:
        """Those that hold on a device, or the common ones of a box, or of all."""
        scopes = [*(ScopedLimits(d.limits, d.name, d.box) for d in self.devices)]
        scopes += self.scoped_limits
        found = (
            scope.limits
            for name in (device, "")
            for scope in scopes
            if scope.device == name and (scope.box == box or (name and not box))
        )
        return next(found, self.limits)

    def model(self, id: str) -> ModelStatus | None:
        """By its own id, or by a further name over its weights."""
        return next((model for model in self.models if id in (model.id, *model.adapters)), None)

    def to_json(self) -> dict[str, Any]:
        return dict(_adapter().dump_python(self, mode="json"))

    @staticmethod
    def from_json(data: object) -> "Snapshot":
        """`data` is parsed JSON. Unknown keys are ignored."""
        return _adapter().validate_python(data)


@cache
def _adapter() -> "TypeAdapter[Snapshot]":
    from pydantic import TypeAdapter  # slow to import, and `mag --help` comes this way

    return TypeAdapter(Snapshot)
