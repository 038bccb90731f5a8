"""`mag status` and `mag stop`."""

import contextlib
import time
from typing import TYPE_CHECKING

from mag.cli.console import note, print_json, print_table
from mag.cli.options import CLIENT, Json, with_settings
from mag.errors import MagError
from mag.settings import Settings
from mag.tui import text

if TYPE_CHECKING:
    from mag.engine import Snapshot

_STOP_SECONDS = 30


@with_settings(*CLIENT)
def status(settings: Settings, json: Json = False) -> None:
    """Show the running server's models, memory and sessions."""
    from mag.cli import running

    client = running.connect(settings)
    if json:
        print_json(client.status())
    else:
        _print_status(client.url, client.snapshot())


def _print_status(url: str, snapshot: "Snapshot") -> None:
    from mag.tui import wording

    memory, totals = snapshot.memory, snapshot.totals
    uptime = f"up {text.duration(snapshot.time - snapshot.started)}"
    lines = [("server", text.joined(f"{url}/v1", snapshot.health, uptime, snapshot.device))]
    for model in snapshot.models:
        state = f"{model.state} {wording.progress(model)}"
        details = (model.quant, state, wording.tuning(model, snapshot), model.error)
        lines.append(("model", text.joined(model.id, *details)))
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
    served = (
        text.counted(totals.requests, "request"),
        f"{totals.errors:,} failed" if totals.errors else None,
        f"{totals.prompt_tokens:,} tokens in ({totals.cached_tokens:,} cached)",
        f"{totals.output_tokens:,} out",
    )
    lines += [("served", text.joined(*served)), ("sessions", wording.session_counts(snapshot))]
    if snapshot.error:
        lines.append(("error", snapshot.error))
    for label, line in lines:
        print(f"{label:<9}{text.one_line(line)}")
    if snapshot.sessions:
        print()
        rows = (
            (
                wording.session_name(session)[:40],
                session.state,
                text.tokens(session.context_tokens),
                wording.cached_share(session),
                text.short_size(session.own_bytes),
                text.short_size(session.shared_bytes),
                text.rate(session.tokens_per_second) if session.tokens_per_second else "-",
            )
            for session in snapshot.sessions
        )
        print_table(("AGENT", "STATE", "CONTEXT", "CACHED", "OWN", "SHARED", "TOK/S"), rows, left=2)


@with_settings("port")
def stop(settings: Settings) -> None:
    """Stop the running server, once it has saved its cache."""
    import psutil

    from mag.cli import running

    record = running.find(settings.port)
    if record is None or (process := record.process()) is None:
        if running.listening(settings):
            raise MagError(f"port {settings.port} belongs to another user, MAG_HOME or program")
        raise running.absent(settings.port)
    with contextlib.suppress(psutil.NoSuchProcess):
        process.terminate()
    deadline = time.monotonic() + _STOP_SECONDS
    while record.process():
        if time.monotonic() > deadline:
            raise MagError(
                f"still stopping after {_STOP_SECONDS} s: `kill -9 {record.pid}` ends it"
            )
        time.sleep(0.05)
    note(f"stopped the server on port {record.port}")
