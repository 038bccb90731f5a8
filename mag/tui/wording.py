"""What a snapshot means, in the words that the workbench and the command line both use."""

from collections.abc import Callable

from mag.engine.status.governor import LIMIT_UNITS, GovernorStatus, Limits
from mag.engine.status.snapshot import (
    DeviceStatus,
    LayoutStatus,
    ModelStatus,
    Progress,
    SessionStatus,
    Snapshot,
)
from mag.kernels.tuner.progress import TaskProgress
from mag.tui import text

BUSY_STATES = ("downloading", "waiting", "loading", "compiling", "unloading")


def default_model(snapshot: Snapshot) -> ModelStatus | None:
    return next((m for m in snapshot.models if m.default), next(iter(snapshot.models), None))


def chat_model(snapshot: Snapshot) -> ModelStatus | None:
    """The default, unless all that are served embed or rerank."""
    model = default_model(snapshot)
    return model if model and model.task == "generate" else None


def busy_model(snapshot: Snapshot) -> ModelStatus | None:
    return next((m for m in snapshot.models if m.state in BUSY_STATES), None)


def running(snapshot: Snapshot) -> list[SessionStatus]:
    """Sessions with a request that has not ended."""
    return [session for session in snapshot.sessions if session.state != "resting"]


def faults(snapshot: Snapshot) -> set[str]:
    return {error for error in (snapshot.error, *(m.error for m in snapshot.models)) if error}


def fraction(progress: Progress | None) -> float | None:
    return min(1.0, progress.done / progress.total) if progress and progress.total else None


def progress(model: ModelStatus) -> str:
    """The count and the time left: `312/690 MiB · 12s left`."""
    if model.state == "waiting":
        return "for another model's replies to end"
    if model.progress is None or not model.progress.total:
        return ""
    done, total, seconds = model.progress.done, model.progress.total, model.progress.seconds
    count = f"{done}/{total}" if model.state == "compiling" else text.size_of(done, total)
    telling = done >= total / 50 and seconds >= 1  # an earlier guess is wild
    left = seconds * (total - done) / done if telling else 0
    return text.joined(count, f"{text.duration(left)} left" if left >= 1 else None)


def tuning(model: ModelStatus, snapshot: Snapshot) -> str:
    if model.tuning is None:
        if model.state != "ready" or model.task != "generate":
            return ""
        return "tunes when idle" if model.tuning_enabled else "tuning is off"
    state = model.tuning
    count = f"{state.done}/{state.total} kernels" if state.total else ""
    if state.state == "done":
        return f"tuned {count}".strip()
    if not model.tuning_enabled:
        return text.joined(count and f"tuned {count}", "tuning is stopped")
    if state.state == "waiting" or running(snapshot):
        return text.joined(count and f"tuned {count}", "goes on when idle")
    left = text.duration(state.seconds_budget - state.seconds_used)
    return text.joined(f"tuning {count}".strip(), f"at most {left} left")


def task_cells(task: TaskProgress) -> list[str]:
    """Kernel, step, share, tried, default, best, gain, and share of the bandwidth."""
    return [
        text.one_line(f"{task.device} {task.name}"),
        text.one_line(task.shape),
        text.percent(task.share),
        f"{task.tried}/{task.candidates}",
        text.microseconds(task.default_us),
        text.microseconds(task.best_us),
        f"{task.default_us / task.best_us:.2f}x" if task.default_us and task.best_us else "-",
        "-" if task.limit_share is None else text.percent(task.limit_share),
    ]


def several(snapshot: Snapshot) -> bool:
    """Whether it has more than one device, or is that of a cluster."""
    return len(snapshot.devices) > 1 or any(device.box for device in snapshot.devices)


def place(box: str, device: str) -> str:
    return text.one_line("/".join(filter(None, (box, device))))


def device_counts(snapshot: Snapshot) -> str:
    boxes = len({device.box for device in snapshot.devices} - {""})
    devices = text.counted(len(snapshot.devices), "device")
    return f"{devices} in {boxes} {'box' if boxes == 1 else 'boxes'}" if boxes else devices


def device_cells(part: Snapshot) -> list[str]:
    """Memory held, heat, draw and running requests, of one device or of several together."""
    memory, governor = part.memory, part.governor
    return [
        f"{text.short_size(memory.held)}/{text.short_size(memory.limit)}",
        text.MISSING if governor.celsius is None else f"{governor.celsius:.0f}°C",
        text.MISSING if governor.watts is None else f"{governor.watts:,.0f} W",
        str(len(running(part)) or "-"),
    ]


def session_name(session: SessionStatus) -> str:
    return text.one_line(session.agent or session.name) or f"#{text.one_line(session.id)}"


def session_counts(snapshot: Snapshot) -> str:
    states = [session.state for session in snapshot.sessions]
    paused = states.count("paused")
    return text.joined(
        f"{states.count('prefill') + states.count('decode')} running",
        f"{states.count('queued')} queued",
        f"{paused} paused" if paused else None,
        f"{states.count('resting')} resting",
    )


def cached_share(session: SessionStatus) -> str:
    """Rounded down, so that 100% means that nothing was new."""
    return f"{100 * session.cached_tokens // max(1, session.prompt_tokens)}%"


def limit(name: str, value: float | None) -> str:
    if value is None:
        return "off"
    if name == "memory":
        return text.size(int(value))
    return f"{value:g}{LIMIT_UNITS[name]}"


def limits_set(limits: Limits, beyond: Limits | None = None) -> dict[str, str]:
    """By name, those that are set, or that differ from some others."""
    others = vars(beyond or Limits())
    return {name: limit(name, v) for name, v in vars(limits).items() if v != others[name]}


def own_limits(snapshot: Snapshot) -> dict[str, str]:
    """For each box and device that has limits other than those above it, those limits."""
    places = dict.fromkeys((scope.box, scope.device) for scope in snapshot.scoped_limits)
    found = {}
    for box, device in places:
        above = snapshot.limits_of(box=box) if device else snapshot.limits
        if own := limits_set(snapshot.limits_of(device, box), above):
            found[place(box, device)] = text.joined(*(f"{n} {value}" for n, value in own.items()))
    return found


def pacing(snapshot: Snapshot) -> str:
    """The limits that are set and can cost speed."""
    scopes = {"": limits_set(snapshot.limits)}
    for scope in snapshot.scoped_limits:
        scopes[f" on {place(scope.box, scope.device)}"] = limits_set(scope.limits, snapshot.limits)
    return ", ".join(
        f"{name} {value}{where}"
        for where, values in scopes.items()
        for name, value in values.items()
        if name != "memory"
    )


def blind(snapshot: Snapshot) -> str:
    """Which limits can do nothing here."""
    names, where = " or ".join(snapshot.governor.blind), _on(snapshot, lambda d: d.governor.blind)
    return names and f"No {names} sensor can be read{where}, so that limit does nothing."


def holding(snapshot: Snapshot) -> str:
    """Which limit slows the engine now, and by how much."""
    governor = snapshot.governor
    if not (name := governor.holding):
        waiting = any(session.paused_for_memory for session in snapshot.sessions)
        parts: tuple[DeviceStatus | Snapshot, ...] = snapshot.devices or (snapshot,)
        capped = waiting and any(part.memory.limit == part.limits.memory for part in parts)
        return "Held back by the memory limit: a session waits for room." if capped else ""
    resting = f"resting {1 - governor.share:.0%} of the time"
    where = _on(snapshot, lambda device: device.governor.holding == name)
    if governor.unreachable:
        return f"The {name} limit is exceeded{where} even when {resting}."
    return f"Held back by the {name} limit{where}: {resting}."


def _on(snapshot: Snapshot, test: Callable[[DeviceStatus], object]) -> str:
    """The devices of which something is true, unless it is of all."""
    found = list(filter(test, snapshot.devices))
    if len(found) in (0, len(snapshot.devices)):
        return ""
    return f" on {len(found)} devices" if found[1:] else f" on {place(found[0].box, found[0].name)}"


def energy(governor: GovernorStatus) -> str:
    joules = governor.joules_per_token
    return "" if joules is None else f"{joules:.{2 if joules < 9.995 else 0}f} J/token"


def activity(snapshot: Snapshot) -> str:
    """What the engine does besides replying."""
    if busy := busy_model(snapshot):
        return f"{busy.state} {progress(busy)}".strip()
    model = default_model(snapshot)
    return tuning(model, snapshot) if model else ""


def layout(status: LayoutStatus) -> list[str]:
    lines = [*status.lines, f"{text.rate(status.expected_tokens_per_second)} tok/s expected"]
    if status.expert_cache_bytes:
        hits = "" if status.expert_hits is None else f", {text.percent(status.expert_hits)} hits"
        if status.experts_on_cpu is not None:
            hits += f", {text.percent(status.experts_on_cpu)} on the CPU"
        lines.append(f"{text.size(status.expert_cache_bytes)} of experts cached{hits}")
    return lines
