"""Relays requests for models that mag lacks, and their answers, byte for byte."""

import logging
from collections.abc import Callable
from urllib.parse import unquote

import httpx
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from mag.errors import MagError, cause_of, quoted
from mag.server.access.callers import caller_of
from mag.server.errors import ApiError, error_response
from mag.server.sessions import agent_name
from mag.server.stream import until_disconnect

log = logging.getLogger(__name__)

_OF_ONE_HOP = frozenset(
    b"connection keep-alive proxy-authenticate proxy-authorization te trailer "
    b"transfer-encoding upgrade expect host date server".split()
)


class Upstream:
    """The server that `--upstream` names."""

    def __init__(self, url: str, has_secret: Callable[[str, str], bool]) -> None:
        """`has_secret` finds mag's own keys in a header, by its name and value."""
        try:
            parsed = httpx.URL(url)
        except httpx.InvalidURL:
            parsed = httpx.URL()
        if parsed.scheme not in ("http", "https") or not parsed.host:
            raise MagError(f"--upstream needs a URL that starts with http or https, not {url!r}")
        self._base, self._has_secret = url.rstrip("/").removesuffix("/v1"), has_secret
        self._host = parsed.netloc.decode()
        self._client = httpx.AsyncClient(
            timeout=httpx.Timeout(None, connect=10), limits=httpx.Limits(max_connections=None)
        )

    def relay(self, request: Request, path: str, content: bytes, model: str) -> Response:
        """The client's own credentials go along, and mag's keys do not. It may block."""
        headers = [
            (name, value)
            for name, value in request.headers.raw
            if name not in _OF_ONE_HOP
            and not self._has_secret(name.decode(), value.decode("latin-1"))
        ]
        parameters = request.url.query.split("&")
        query = "&".join(each for each in parameters if not self._has_secret("", unquote(each)))
        names = caller_of(request.scope).person.name, agent_name(request.headers)
        sender = "/".join(filter(None, names)) or "a request"
        log.info("%s: relayed to %s, for %s", sender, self._host, quoted(model))
        url = self._base + path + (f"?{query}" if query else "")
        return _Relayed(self._client, httpx.Request("POST", url, headers=headers, content=content))

    async def close(self) -> None:
        await self._client.aclose()


class _Relayed(Response):
    def __init__(self, client: httpx.AsyncClient, request: httpx.Request) -> None:
        self._client, self._request = client, request

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await until_disconnect(self._relay(scope, receive, send), receive)

    async def _relay(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            answer = await self._client.send(self._request, stream=True)
        except httpx.HTTPError as error:
            cause = cause_of(error)
            failure = ApiError(502, f"the upstream {self._request.url.host} failed: {cause}")
            return await error_response(scope, failure)(scope, receive, send)
        try:
            raw = ((name.lower(), value) for name, value in answer.headers.raw)
            headers = [(name, value) for name, value in raw if name not in _OF_ONE_HOP]
            status = answer.status_code
            await send({"type": "http.response.start", "status": status, "headers": headers})
            async for chunk in answer.aiter_raw():
                await send({"type": "http.response.body", "body": chunk, "more_body": True})
            await send({"type": "http.response.body"})
        except httpx.HTTPError:
            return None  # left unfinished, the connection closes and the client sees the break
        finally:
            await answer.aclose()
