"""The life of `mag serve --cluster`, whose process is the cluster's front."""

import contextlib
import logging
import os
import signal
import socket
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from mag.cli import running
from mag.cli.background import LISTENING
from mag.cli.console import note
from mag.cli.log import echo_log, open_log
from mag.cli.options import as_options
from mag.cluster.front import Front
from mag.cluster.on_ray.connection import LOCAL, connected, import_ray
from mag.cluster.overview import Overview
from mag.engine import EngineOptions
from mag.errors import MagError
from mag.server import ServerOptions
from mag.server.thread import AppThread
from mag.settings import Settings
from mag.settings.models import find_table
from mag.system import signals
from mag.tui import text
from mag.tui.frame import Benches, CancelBench, Fits, Installed, Page, RunBench, Topic
from mag.tui.host import Journal
from mag.tui.routes import routes

_TICK_SECONDS = 0.1
_SWITCH_SECONDS = 0.0005  # a request passes between the threads of the server and of Ray
_START_SECONDS, _CHECK_SECONDS = 0.5, 5.0  # between looks at the deployment


class _Pages:
    """The workbench's half in the front. The log has every replica's lines."""

    def __init__(self, overview: Overview) -> None:
        self._overview, self._journal = overview, Journal()
        logging.getLogger("mag").setLevel(logging.INFO)
        logging.getLogger("mag").addHandler(self._journal)

    def page(self, topic: Topic) -> Page:
        if topic == "log":
            return Page(log=tuple(self._journal.entries))
        if topic == "bench":
            return Page(bench=Benches())
        served = (Installed(each.id, each.weight_bytes) for each in self._overview.snapshot.models)
        return Page(
            models=tuple(served), fits=Fits("a cluster keeps the models that it began with")
        )

    def act(self, action: RunBench | CancelBench) -> None:
        raise MagError("a cluster is measured from outside: use `mag bench --url`")


class _Stop:
    """Whether a signal has asked for one. A plain flag, since a signal handler sets it."""

    asked = False

    def ask(self) -> None:
        self.asked = True
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # a second ^C does not wait

    def wait(self, seconds: float) -> bool:
        end = time.monotonic() + seconds
        while not self.asked and time.monotonic() < end:
            time.sleep(_TICK_SECONDS)
        return self.asked


def serve(settings: Settings, address: str, names: Sequence[str], *, unseen: bool) -> None:
    """Until a signal, which takes the deployment down. `unseen`: behind a workbench."""
    if settings.device not in ("auto", "cpu"):
        raise MagError("in a cluster, Ray gives each replica its device: use --device auto or cpu")
    models = _as_boxes_know_them(names, settings)
    import_ray(address)
    from mag.cluster.on_ray.deployment import Deployment, layout_for

    sys.setswitchinterval(_SWITCH_SECONDS)
    options, stop = as_options(ServerOptions, settings), _Stop()
    with contextlib.ExitStack() as stack:
        record = stack.enter_context(contextlib.ExitStack())  # the last thing to go
        ray = stack.enter_context(contextlib.ExitStack())  # outlasts the server's last report
        front = Front(deployment := Deployment(), options)
        overview = front.engine
        server = stack.enter_context(AppThread(front.app(routes(_Pages(overview))), options))
        record.enter_context(running.recorded(server.url))
        note(f"{LISTENING}{server.url}/v1")
        if unseen:
            _write_to_log()
        signals.ignore_hangups()  # for the sake of a local Ray's processes
        variables = ray.enter_context(connected(address))
        signals.on_stop(stop.ask)  # only now, since Ray sets a handler of its own
        signals.on_hangup(_write_to_log)
        layout = layout_for(settings.replicas, settings.device)
        overview.wanted = layout.replicas

        @ray.callback
        def take_down() -> None:
            if overview.ready or address != LOCAL:  # else it would only wait for loads to end
                deployment.delete()

        name = f"mag-{socket.gethostname()}-{server.port}"
        deployment.create(name, layout, as_options(EngineOptions, settings), models, variables)
        note(f"starting {text.counted(layout.replicas, 'replica')}")
        crowded = False
        while overview.ready < layout.replicas and not stop.wait(_START_SECONDS):
            if deployment.check() and not crowded:
                crowded = True
                note("some replicas wait for GPUs or CPUs that other work holds: see `ray status`")
        if not stop.asked:
            served = ", ".join(model.id for model in overview.snapshot.models)
            note(f"serving {served} on {', '.join(overview.boxes)} at {server.url}/v1")
        echo_log()
        while not stop.wait(_CHECK_SECONDS):
            deployment.check()


def _as_boxes_know_them(names: Sequence[str], settings: Settings) -> list[str]:
    """Each box finds the models for itself, and has a working directory of its own."""
    if not (names or settings.models):
        raise MagError("name the model that the cluster should serve: `mag serve MODEL --cluster`")
    known = []
    for name in names or [table.name for table in settings.models]:
        is_file = not find_table(name, settings.models) and os.path.exists(name)  # noqa: PTH110
        known.append(str(Path(name).absolute()) if is_file else name)
    return known


def _write_to_log() -> None:
    """In place of a terminal that has gone, or of a workbench that reads no further."""
    with open_log() as file:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
