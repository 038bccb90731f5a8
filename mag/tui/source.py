"""Where the workbench's frames come from, and where its actions go.

What only a later screen needs is imported there, since the first frame waits for this module.
"""

from __future__ import annotations

import shutil
from abc import ABC, abstractmethod
from collections import deque
from dataclasses import asdict, replace
from typing import TYPE_CHECKING

from mag.engine import Command
from mag.engine.status.snapshot import Snapshot
from mag.hardware import Machine, Monitor, Readings
from mag.hardware.gauge import gpu_index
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
from mag.tui.host import Host

if TYPE_CHECKING:
    from mag.tui.client import Client

_HISTORY_SECONDS = 300


class Source(ABC):
    """Where the workbench gets its frames and sends its actions.

    Its methods may block, and raise `MagError`. Agents are those of the screen's machine.
    """

    owns_server: bool  # the server ends when the workbench quits

    def __init__(self, url: str, api_key: str | None) -> None:
        self.url, self._api_key = url, api_key
        self._history: deque[Moment] = deque(maxlen=_HISTORY_SECONDS)
        self._second = 0  # of the latest moment

    def read(self, topic: Topic | None = None) -> Frame:
        snapshot, machine, readings = self._status()
        if self._second != int(snapshot.time):
            index = gpu_index(snapshot.device)
            on_gpu = index is not None and index < len(readings.gpus)
            device = readings.gpus[index or 0] if on_gpu else readings.cpu
            self._history.append(Moment(snapshot.tokens_per_second, device))
            self._second = int(snapshot.time)
        endpoint, history = self.url and f"{self.url}/v1", tuple(self._history)
        frame = Frame(snapshot, machine, readings, endpoint, bool(self._api_key), history=history)
        if topic is None:
            return frame
        return replace(frame, page=_agents() if topic == "agents" else self._page(topic))

    def send(self, action: Action) -> None:
        if isinstance(action, Connect | Disconnect):
            from mag.agents import connection, discovery, find

            if isinstance(action, Disconnect):
                connection.disconnect(find(action.agent))
            else:
                target = discovery.ask_server(self.url, self._api_key, None)
                connection.connect(find(action.agent), target)
        else:
            self._send(action)

    async def prompt(self, text: str) -> None:
        from mag.tui.client import Client

        await Client(self.url, self._api_key).prompt(text)

    @abstractmethod
    def _status(self) -> tuple[Snapshot, Machine, Readings]: ...

    @abstractmethod
    def _page(self, topic: Topic) -> Page: ...

    @abstractmethod
    def _send(self, action: Command | RunBench | CancelBench) -> None: ...


class LocalSource(Source):
    """The engine of this process. `url` is empty until its server listens."""

    owns_server = True

    def __init__(self, host: Host, url: str, api_key: str | None = None) -> None:
        super().__init__(url, api_key)
        self._host, self._monitor = host, Monitor()

    def _status(self) -> tuple[Snapshot, Machine, Readings]:
        engine = self._host.engine
        machine, readings = self._monitor.read(engine.models_folder() if self.url else None)
        return engine.snapshot, machine, readings

    def _page(self, topic: Topic) -> Page:
        return self._host.page(topic)

    def _send(self, action: Command | RunBench | CancelBench) -> None:
        if isinstance(action, RunBench | CancelBench):
            self._host.act(action)
        else:
            self._host.engine.command(action)


class HttpSource(Source):
    """A server in another process, on any machine."""

    owns_server = False

    def __init__(self, client: Client) -> None:
        super().__init__(client.url, client.api_key)
        self._client = client

    def _status(self) -> tuple[Snapshot, Machine, Readings]:
        status, parse = self._client.status(), self._client.parse
        host = parse(Machine, status.get("machine")), parse(Readings, status.get("readings"))
        return parse(Snapshot, status), *host

    def _page(self, topic: Topic) -> Page:
        return self._client.parse(Page, self._client.request("GET", f"/mag/workbench/{topic}"))

    def _send(self, action: Command | RunBench | CancelBench) -> None:
        if isinstance(action, RunBench):
            self._client.request("POST", "/mag/workbench/bench/run", asdict(action))
        elif isinstance(action, CancelBench):
            self._client.request("POST", "/mag/workbench/bench/cancel")
        else:
            self._client.send(action)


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
