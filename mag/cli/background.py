"""The server that `mag launch` starts where none is running."""

import os
import subprocess
import sys
import time

from mag.cli import choice, running
from mag.cli.console import note
from mag.cli.log import last_failure, open_log
from mag.cli.meter import Meter
from mag.cli.options import as_options
from mag.engine import Engine, EngineOptions
from mag.errors import MagError
from mag.settings import Settings, flag


def start_server(settings: Settings, model: str | None, flags: dict[str, str]) -> None:
    """It outlives the agent, so that other agents and the next launch find its cache."""
    # Here a download shows its progress, and a wrong name its error.
    choice.add_or_starter(Engine(as_options(EngineOptions, settings)), model).made_to("generate")
    command = [sys.executable, "-P", "-m", "mag", "serve", f"--port={settings.port}"]
    command += [f"{flag(name)}={value}" for name, value in flags.items()]
    key = {"MAG_API_KEY": settings.api_key} if settings.api_key else {}
    with open_log() as log:
        server = subprocess.Popen(
            command + (["--", model] if model else []),
            env=os.environ | key,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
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
