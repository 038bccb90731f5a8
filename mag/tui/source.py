"""Where the workbench's frames come from, and where its actions go.

What only a later screen needs is imported there, since the first frame waits for this module.
"""

from __future__ import annotations

import shutil
from collections import deque
from dataclasses import asdict, replace
from typing import TYPE_CHECKING

from mag.engine.status.snapshot import Snapshot
from mag.errors import MagError
from mag.hardware import Machine, Monitor, Readings
from mag.kernels.backends import select
from mag.tui.frame import (
    Action,
    AgentStatus,
    CancelBench,
    Connect,
    Disconnect,
    Frame,
    Moment,
    Page,
    RunBench,
    Topic,
)
from mag.tui.usage_reader import UsageReader

if TYPE_CHECKING:
    from mag.tui.client import ControlClient

_HISTORY_SECONDS = 300
_OWNERS_TOPICS = ("bench", "models", "log")


class HttpSource:
    """A server, on any machine. Its methods may block, and raise `MagError`.

    Agents are those of the screen's machine.
    """

    def __init__(self, client: ControlClient | None, device: str = "auto") -> None:
        """`None` stands for a server that this workbench starts: set `client` once it listens."""
        self.client, self.owns_server = client, client is None
        # Of this machine, until there is a server to ask.
        self._monitor = Monitor(lambda: select.machine_for(device))
        self._history: deque[Moment] = deque(maxlen=_HISTORY_SECONDS)
        self._usage = UsageReader()
        self._second = 0  # of the latest moment

    def read(self, topic: Topic | None = None) -> Frame:
        if (client := self.client) is None:
            return Frame(Snapshot(), *self._monitor.read(None), endpoint="")
        status = client.status()
        snapshot = client.parse(Snapshot, status)
        machine = client.parse(Machine, status.get("machine"))
        readings = client.parse(Readings, status.get("readings"))
        self._record(snapshot, machine, readings)
        frame = Frame(
            snapshot,
            machine,
            readings,
            f"{client.url}/v1",
            client.api_key,
            history=tuple(self._history),
            person=str(status.get("person") or ""),
        )
        if topic is None or (frame.person and topic in _OWNERS_TOPICS):
            return frame
        return replace(frame, page=self._page(topic))

    def send(self, action: Action) -> None:
        client = self._listening()
        if isinstance(action, Connect | Disconnect):
            from mag.agents import connection, discovery, find

            if isinstance(action, Disconnect):
                connection.disconnect(find(action.agent))
            else:
                target = discovery.ask_server(client.url, client.api_key, None)
                connection.connect(find(action.agent), target)
        elif isinstance(action, RunBench):
            client.request("POST", "/mag/workbench/bench/run", asdict(action))
        elif isinstance(action, CancelBench):
            client.request("POST", "/mag/workbench/bench/cancel")
        else:
            client.send(action)

    async def prompt(self, text: str) -> None:
        await self._listening().prompt(text)

    def _listening(self) -> ControlClient:
        if self.client is None:
            raise MagError("the server is still starting")
        return self.client

    def _record(self, snapshot: Snapshot, machine: Machine, readings: Readings) -> None:
        if self._second != int(snapshot.time):
            gpu = machine.gpu_of(snapshot.device)
            known = gpu and readings.gpus[gpu.index :]
            device = known[0] if known else readings.cpu
            self._history.append(Moment(snapshot.tokens_per_second, device))
            self._second = int(snapshot.time)

    def _page(self, topic: Topic) -> Page:
        if topic == "agents":
            return _agents()
        client = self._listening()
        if topic == "usage":
            return Page(usage=self._usage.read(client))
        return client.parse(Page, client.request("GET", f"/mag/workbench/{topic}"))


def _agents() -> Page:
    from mag.agents import AGENTS, connection

    return Page(
        agents=tuple(
            AgentStatus(
                agent.name,
                shutil.which(agent.command) is not None,
                agent.install,
                agent.least_context,
                tuple(connection.edited(agent)),
            )
            for agent in AGENTS
        )
    )
