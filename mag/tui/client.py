"""The control routes of a running server."""

from typing import Any, TypeVar

import httpx
from pydantic import TypeAdapter

from mag.engine import Command, Snapshot
from mag.engine.commands import command_to_json
from mag.errors import MagError
from mag.http_client import client_options, key_refused

PROMPT_AGENT = "workbench"

_TIMEOUT_SECONDS = 5.0
T = TypeVar("T")


class ForbiddenError(MagError):
    """The server answers, but not this caller on this route."""


class ControlClient:
    """An HTTP client of a running server's control routes."""

    def __init__(self, url: str, api_key: str | None = None) -> None:
        self.url, self.api_key = url, api_key
        self._adapters: dict[type, TypeAdapter[Any]] = {}
        self._options = client_options(url, api_key)
        try:
            self._http = httpx.Client(timeout=_TIMEOUT_SECONDS, **self._options)
        except httpx.InvalidURL as error:
            raise MagError(f"{url!r:.200} is no address: {error}") from None

    def status(self) -> Any:
        """The JSON of /mag/status, with whatever a newer server adds."""
        status = self.request("GET", "/mag/status")
        if not isinstance(status, dict) or "sessions" not in status:
            raise self._stranger()
        return status

    def snapshot(self) -> Snapshot:
        return self.parse(Snapshot, self.status())

    def parse(self, kind: type[T], data: object) -> T:
        if kind not in self._adapters:
            self._adapters[kind] = TypeAdapter(kind)
        try:
            parsed: T = self._adapters[kind].validate_python(data)
        except ValueError:
            raise MagError(f"{self.url} is another version of mag: restart it") from None
        return parsed

    def send(self, command: Command) -> None:
        self.request("POST", "/mag/commands", command_to_json(command))

    def request(
        self, method: str, path: str, body: object = None, seconds: float = _TIMEOUT_SECONDS
    ) -> Any:
        try:
            return self._answer(self._http.request(method, path, json=body, timeout=seconds))
        except httpx.TimeoutException:
            raise MagError(f"{self.url} did not answer in {seconds:.0f} s") from None
        except (httpx.HTTPError, UnicodeError):
            raise MagError(f"no server answers at {self.url}") from None

    async def prompt(self, text: str) -> None:
        """Ask as any agent would, and wait. The reply shows in the snapshot."""
        body = {"messages": [{"role": "user", "content": text}]}
        headers = {"x-mag-agent": PROMPT_AGENT, "x-mag-session": "prompt"}
        try:
            async with httpx.AsyncClient(timeout=None, **self._options) as http:
                response = await http.post("/v1/chat/completions", json=body, headers=headers)
        except httpx.HTTPError:
            raise MagError(f"no server answers at {self.url}") from None
        if response.status_code != 499:  # cancelled, which its row says
            self._answer(response)

    def _stranger(self) -> MagError:
        return MagError(f"the program at {self.url} is not mag: choose another --port or --url")

    def _answer(self, response: httpx.Response) -> Any:
        status = response.status_code
        if status == httpx.codes.UNAUTHORIZED:
            raise key_refused(self.url, self.api_key)
        try:
            answer = response.json() if response.content else None
            if response.is_success:
                return answer
            if answer and (response.request.method == "POST" or status != httpx.codes.NOT_FOUND):
                kind = ForbiddenError if status == httpx.codes.FORBIDDEN else MagError
                raise kind(str(answer["error"]["message"]))
        except (ValueError, KeyError, TypeError):
            pass
        raise self._stranger()
