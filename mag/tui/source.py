"""Where the workbench's frames come from, and where its commands go."""

from __future__ import annotations

import time
from dataclasses import dataclass
from typing import Any, Protocol

from mag import hardware
from mag.engine import Command, Engine, Snapshot
from mag.engine.commands import command_to_json
from mag.errors import MagError

_SENSOR_SECONDS = 1.0
_TIMEOUT_SECONDS = 5.0


@dataclass(frozen=True)
class Frame:
    """All that a screen may draw."""

    snapshot: Snapshot
    machine: hardware.Machine
    readings: hardware.Readings
    endpoint: str  # the base URL for clients, ending in /v1
    needs_key: bool = False
    problem: str | None = None  # why the rest is stale


class Source(Protocol):
    """Both methods may block, and raise `MagError`."""

    owns_server: bool  # the server ends when the workbench quits

    def read(self) -> Frame: ...

    def send(self, command: Command) -> None: ...


class _ThisMachine:
    """Adds this machine's sensors to snapshots."""

    def __init__(self, url: str, needs_key: bool) -> None:
        self._endpoint, self._needs_key = f"{url}/v1", needs_key
        self._machine, self._sensors = hardware.describe(), hardware.Sensors()
        self._readings, self._sampled = self._sensors.sample(), time.monotonic()

    def frame(self, snapshot: Snapshot) -> Frame:
        if time.monotonic() - self._sampled >= _SENSOR_SECONDS:
            self._readings, self._sampled = self._sensors.sample(), time.monotonic()
        return Frame(snapshot, self._machine, self._readings, self._endpoint, self._needs_key)


class LocalSource:
    """The engine of this process."""

    owns_server = True

    def __init__(self, engine: Engine, url: str, needs_key: bool = False) -> None:
        self._engine, self._machine = engine, _ThisMachine(url, needs_key)

    def read(self) -> Frame:
        return self._machine.frame(self._engine.snapshot)

    def send(self, command: Command) -> None:
        self._engine.command(command)


class Client:
    """The control routes of a running server."""

    def __init__(self, url: str, api_key: str | None = None) -> None:
        import httpx  # slow to import, and a local workbench has no use for it

        self.url, self.api_key = url, api_key
        self._http = httpx.Client(
            base_url=url,
            headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
            timeout=_TIMEOUT_SECONDS,
            trust_env=False,  # a proxy cannot reach this machine's loopback
        )

    def status(self) -> Any:
        """The JSON of /mag/status, with whatever a newer server adds."""
        status = self._request("GET", "/mag/status")
        if not isinstance(status, dict) or "sessions" not in status:
            raise self._stranger()
        return status

    def snapshot(self) -> Snapshot:
        try:
            return Snapshot.from_json(self.status())
        except ValueError:
            raise MagError(f"{self.url} is another version of mag: restart it") from None

    def send(self, command: Command) -> None:
        self._request("POST", "/mag/commands", command_to_json(command))

    def _stranger(self) -> MagError:
        return MagError(f"the program at {self.url} is not mag: choose another --port")

    def _request(self, method: str, path: str, body: object = None) -> Any:
        import httpx

        try:
            response = self._http.request(method, path, json=body)
        except httpx.TimeoutException:
            raise MagError(f"{self.url} did not answer in {_TIMEOUT_SECONDS:.0f} s") from None
        except httpx.HTTPError:
            raise MagError(f"no server answers at {self.url}") from None
        if response.status_code == httpx.codes.UNAUTHORIZED:
            raise MagError(f"the server at {self.url} wants its key: give --api-key or MAG_API_KEY")
        try:
            answer = response.json() if response.content else None
            if response.is_success:
                return answer
            if method == "POST" and answer:
                raise MagError(str(answer["error"]["message"]))
        except (ValueError, KeyError, TypeError):
            pass
        raise self._stranger()


class HttpSource:
    """A server that another process runs on this machine."""

    owns_server = False

    def __init__(self, client: Client) -> None:
        self._client, self._machine = client, _ThisMachine(client.url, bool(client.api_key))

    def read(self) -> Frame:
        return self._machine.frame(self._client.snapshot())

    def send(self, command: Command) -> None:
        self._client.send(command)
