"""A server in a session of its own, which outlives the command and the terminal that start it.

The workbench and `mag launch` start one where none is running.
"""

import os
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from typing import IO, Any

from mag.cli.console import note
from mag.cli.log import last_failure, open_log
from mag.errors import MagError
from mag.settings import Settings, flag
from mag.system.processes import DETACHED

LISTENING = "listening on "  # opens the line in which a server names its endpoint


def _spawn(
    settings: Settings, model: str | None, options: Sequence[str], output: IO[Any] | int
) -> "subprocess.Popen[str]":
    command = [sys.executable, "-P", "-m", "mag", "serve", f"--port={settings.port}", *options]
    key = {"MAG_API_KEY": settings.api_key} if settings.api_key else {}  # others can see flags
    return subprocess.Popen(
        command + ([] if model is None else ["--", model]),
        env=os.environ | key | {"PYTHONIOENCODING": "utf-8"},
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
        **DETACHED,
    )


def _as_options(flags: Mapping[str, object]) -> list[str]:
    def option(name: str, value: object) -> str:
        if isinstance(value, bool):
            return flag(name if value else f"no_{name}")
        return f"{flag(name)}={value}"

    return [option(name, value) for name, value in flags.items() if name not in ("port", "api_key")]


class WorkbenchServer:
    """The server behind a workbench. It listens at once, and the screen shows its model load."""

    def __init__(self, settings: Settings, model: str | None, flags: Mapping[str, object]) -> None:
        options = ["--behind-workbench", *_as_options(flags)]
        self.process = _spawn(settings, model, options, subprocess.PIPE)
        self.warnings: list[str] = []  # what it said before it listened
        self._listened = False

    def wait_for_url(self) -> str | None:
        """Without `/v1`. `None` if the server ended first."""
        assert self.process.stdout is not None
        with self.process.stdout as lines:
            for line in map(str.strip, lines):
                if line.startswith(LISTENING):
                    self._listened = True
                    return line.removeprefix(LISTENING).removesuffix("/v1")
                self.warnings.append(line)
        return None

    def failure(self) -> MagError:
        """Why it ended with a status other than 0."""
        if (status := self.process.returncode) < 0:
            return MagError(f"the server was ended by signal {-status}")
        said = last_failure() if self._listened else "".join(self.warnings[-1:])
        return MagError(said.removeprefix("mag: ") or "the server failed: `mag serve` shows why")


def start_server(settings: Settings, model: str | None, flags: Mapping[str, object]) -> None:
    """Return once its model is ready. Other agents and the next launch find its cache."""
    from mag.cli import choice, running
    from mag.cli.meter import Meter
    from mag.cli.options import as_options
    from mag.engine import Engine, EngineOptions

    # Here a download shows its progress, and a wrong name its error.
    choice.add_or_starter(Engine(as_options(EngineOptions, settings)), model).made_to("generate")
    with open_log() as log:
        server = _spawn(settings, model, _as_options(flags), log)
    with Meter() as meter:
        while server.poll() is None:
            try:
                snapshot = running.connect(settings).snapshot()
            except MagError:  # it is not listening yet
                meter.show("starting a server")
            else:
                if any(status.state == "ready" for status in snapshot.models):
                    break
                meter.loading(snapshot)
            time.sleep(0.25)
    if server.returncode is not None:
        raise MagError(f"the server did not start: {last_failure() or '`mag serve` shows why'}")
    note(f"started a server on port {settings.port}; `mag` shows it, and `mag stop` ends it")
