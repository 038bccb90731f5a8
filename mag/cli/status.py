"""`mag status` and `mag stop`."""

import contextlib
import shutil
import sys
import time
from typing import TYPE_CHECKING

from mag.cli.console import note, print_json, print_table
from mag.cli.options import CLIENT, Json, Url, with_settings
from mag.errors import MagError
from mag.settings import Settings
from mag.tui import text

if TYPE_CHECKING:
    from mag.engine import Snapshot
    from mag.engine.status.snapshot import SessionStatus
    from mag.hardware import Machine, Reading, Readings

_STOP_SECONDS = 30
_LABEL, _LONGEST_MODEL = 9, 24  # columns
_MOST_TIMED = 10  # requests, beyond those that are running


@with_settings(*CLIENT)
def status(settings: Settings, url: Url = None, json: Json = False) -> None:
    """Show the server's models, memory, limits and sessions."""
    from mag.cli import running

    client = running.connect(settings, url)
    data = client.status()
    if json:
        print_json(data)
    else:
        from mag.engine import Snapshot
        from mag.hardware import Machine, Readings

        readings = client.parse(Readings, data.get("readings", {}))
        machine = client.parse(Machine, data.get("machine"))
        _print_status(client.url, client.parse(Snapshot, data), machine, readings)


def _sensors(reading: "Reading") -> str:
    return text.joined(
        f"busy {text.percent(reading.busy)}",
        f"mem {text.size_of(reading.memory_used_bytes, reading.memory_total_bytes)}",
        "temp n/a" if reading.celsius is None else f"{reading.celsius:.0f}°C",
        "power n/a" if reading.watts is None else f"{reading.watts:.0f} W",
    )


def _folded(line: str) -> list[str]:
    """On a terminal, a line that is too long goes on below, between two of its figures."""
    if not sys.stdout.isatty():
        return [line]
    room, (first, *rest) = shutil.get_terminal_size().columns - _LABEL, line.split(" · ")
    lines = [first]
    for part in rest:
        longer = text.joined(lines[-1], part)
        lines[-1:] = [longer] if len(longer) <= room else [lines[-1], part]
    return lines


def _print_status(url: str, snapshot: "Snapshot", machine: "Machine", readings: "Readings") -> None:
    from mag.tui import wording
    from mag.tui.scopes import Scope
    from mag.tui.sorting import Order

    several, totals = wording.several(snapshot), snapshot.totals
    memory = Scope().of(snapshot).memory
    where = wording.device_counts(snapshot) if several else snapshot.device
    uptime = f"up {text.duration(snapshot.time - snapshot.started)}"
    lines = [("server", text.joined(f"{url}/v1", snapshot.health, uptime, where))]
    for model in snapshot.models:
        state = f"{model.state} {wording.progress(model)}"
        task = None if model.task == "generate" else f"{model.task}s"
        pinned = "pinned" if model.pinned else None
        details = (model.quant, task, state, pinned, wording.tuning(model, snapshot), model.error)
        lines.append(("model", text.joined(model.id, *details)))
        lines += [("", f"also as {', '.join(model.adapters)}")] * bool(model.adapters)
        lines += [("", words) for words in (wording.layout(model.layout) if model.layout else ())]
    if memory.held:
        held = f"{text.size(memory.held)} of {text.size(memory.limit)}"
        kinds = {
            "weights": memory.weights,
            "sessions": memory.own + memory.shared,
            "evictable": memory.evictable,
            "on disk": memory.disk,
        }
        parts = (f"{kind} {text.size(size)}" for kind, size in kinds.items() if size)
        lines.append(("memory", text.joined(held, *parts)))
    lines += [(f"GPU{index}", _sensors(reading)) for index, reading in enumerate(readings.gpus)]
    lines += [("warning", str(card)) for card in machine.passed_over]
    lines.append(("CPU", _sensors(readings.cpu)))
    limits = (f"{name} {wording.limit(name, v)}" for name, v in vars(snapshot.limits).items())
    lines.append(("limits", text.joined(*limits)))
    lines += [("", f"{place}: {own}") for place, own in wording.own_limits(snapshot).items()]
    lines += [
        ("", words) for words in (wording.holding(snapshot), wording.blind(snapshot)) if words
    ]
    if speed := snapshot.tokens_per_second:
        energy = wording.energy(snapshot.governor)
        lines.append(("speed", text.joined(f"{text.rate(speed)} tok/s", energy)))
    served = (
        text.counted(totals.requests, "request"),
        f"{totals.errors:,} failed" if totals.errors else None,
        f"{totals.refused:,} refused" if totals.refused else None,
        f"{totals.prompt_tokens:,} tokens in ({totals.cached_tokens:,} cached)",
        f"{totals.output_tokens:,} out",
    )
    lines += [("served", text.joined(*served)), ("sessions", wording.session_counts(snapshot))]
    if snapshot.error:
        lines.append(("error", snapshot.error))
    for label, line in lines:
        print(f"{label:<{_LABEL}}" + f"\n{'':<{_LABEL}}".join(_folded(text.one_line(line))))
    if several:
        print()
        _print_devices(snapshot)
    if sessions := Order().apply(snapshot.sessions):
        print()
        rows = (
            (
                _name(session),
                *[wording.place(session.box, session.device)] * several,
                session.state,
                text.tokens(session.context_tokens),
                wording.cached_share(session),
                text.short_size(session.own_bytes),
                text.short_size(session.shared_bytes),
                text.rate(session.tokens_per_second) if session.tokens_per_second else "-",
            )
            for session in sessions
        )
        words = ("AGENT", *["DEVICE"] * several, "STATE")
        print_table((*words, "CONTEXT", "CACHED", "OWN", "SHARED", "TOK/S"), rows, left=len(words))
        print()
        _print_times(sessions)


def _print_devices(snapshot: "Snapshot") -> None:
    from mag.tui import wording
    from mag.tui.scopes import Scope

    def cells(scope: Scope) -> tuple[str, ...]:
        part = scope.of(snapshot)
        weights, held_by = text.short_size(part.memory.weights), part.governor.holding or "-"
        return scope.name, weights, *wording.device_cells(part), held_by

    scopes = dict.fromkeys(Scope(device.box, device.name) for device in snapshot.devices)
    rows = map(cells, sorted(scopes, key=lambda scope: scope.box))
    print_table(("DEVICE", "WEIGHTS", "HOLDS", "TEMP", "POWER", "RUN", "HELD BY"), rows)


def _name(session: "SessionStatus") -> str:
    from mag.tui import wording

    person = session.person and f"{text.one_line(session.person)}/"
    return (person + wording.session_name(session))[:40]


def _print_times(sessions: "list[SessionStatus]") -> None:
    """Of the requests that are running, and then of the latest, as `sessions` has them."""
    several = len({session.model for session in sessions}) > 1
    running = sum(session.state != "resting" for session in sessions)
    sessions = sessions[: max(running, _MOST_TIMED)]
    columns = [["REQUEST", *map(_name, sessions)]]
    if several:
        models = (text.one_line(s.model).rpartition("/")[2][:_LONGEST_MODEL] for s in sessions)
        columns.append(["MODEL", *models])
    padded = ([cell.ljust(max(map(len, column))) for cell in column] for column in columns)
    titles, *names = map("  ".join, zip(*padded, strict=True))
    print(titles, *(f"{title:>7}" for title in ("QUEUE", "LOAD", "PREFILL", "DECODE")))
    for name, s in zip(names, sessions, strict=True):
        times = (s.queue_seconds, s.load_seconds, s.prefill_seconds, s.decode_seconds)
        print(name, *(f"{text.seconds(each):>7}" for each in times))
        if s.cache_miss:
            print(f"  cache miss: {text.one_line(s.cache_miss)}")


@with_settings("port")
def stop(settings: Settings) -> None:
    """Stop the running server, once it has saved its cache."""
    import psutil

    from mag.cli import running
    from mag.system import signals

    record = running.find(settings.port)
    if record is None or (process := record.process()) is None:
        if running.listening(settings):
            raise MagError(
                f"port {settings.port} belongs to another user, MAG_HOME or program, "
                f"or its record is lost: end that process with `{signals.KILL}`"
            )
        raise running.absent(settings.port)
    with contextlib.suppress(psutil.NoSuchProcess):
        signals.ask_to_stop(process)
    deadline = time.monotonic() + _STOP_SECONDS
    while record.process():
        if time.monotonic() > deadline:
            raise MagError(
                f"still stopping after {_STOP_SECONDS} s: "
                f"`{signals.FORCE_KILL} {record.pid}` ends it"
            )
        time.sleep(0.05)
    note(f"stopped the server on port {record.port}")
