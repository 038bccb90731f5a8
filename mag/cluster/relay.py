"""Passes a replica's response on, and tells the client if it breaks off."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncGenerator
from http import HTTPStatus

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from mag.cluster.messages import ResponsePart
from mag.cluster.streams import Passage
from mag.server.errors import ApiError, error_response, note_error
from mag.server.stream import until_disconnect

log = logging.getLogger(__name__)

LOST = "the replica that had this request has gone: send it again"

_STALL_SECONDS = 300.0  # that a write waits for a client that has stopped reading


class Relay(Response):
    """A client that hangs up closes `parts`, and that cancels the replica's work."""

    def __init__(
        self,
        parts: AsyncGenerator[ResponsePart, None],
        passage: Passage,
        running: set[asyncio.Timeout],
    ) -> None:
        """While it runs it has a deadline in `running`, by which a stop can end it."""
        self._parts, self._passage, self._running = parts, passage, running
        self._streaming = False  # the client has its status and headers

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_in_time(message: Message) -> None:
            async with asyncio.timeout(_STALL_SECONDS):
                await send(message)

        try:
            await until_disconnect(self._relay(scope, receive, send_in_time), receive)
        except TimeoutError:
            log.warning("a client has read nothing for %d s, so its reply ends", _STALL_SECONDS)

    async def _relay(self, scope: Scope, receive: Receive, send: Send) -> None:
        deadline = asyncio.timeout(None)
        try:
            async with contextlib.aclosing(self._parts), deadline:
                self._running.add(deadline)
                return await self._pass_on(scope, send)
        except ApiError as cause:
            error = cause
        except TimeoutError:
            if not deadline.expired():
                raise
            error = ApiError(503, "mag is stopping")
        finally:
            self._running.discard(deadline)
        if self._streaming:
            note_error(scope, error)
            await send(_body(self._passage.failure(error).encode(), more=False))
        else:
            await error_response(scope, error)(scope, receive, send)

    async def _pass_on(self, scope: Scope, send: Send) -> None:
        async for part in self._parts:
            if part.failure:
                note_error(scope, part.failure.error())
            body, headers = part.body, part.headers
            if "content-length" not in Headers(raw=headers):
                body = await self._passage.events(body)
            elif part.status == HTTPStatus.OK:
                body = await self._passage.whole(body)
                headers = [pair for pair in headers if pair[0] != b"content-length"]
                headers.append((b"content-length", b"%d" % len(body)))
            if not self._streaming:
                self._streaming = True
                await send(
                    {"type": "http.response.start", "status": part.status, "headers": headers}
                )
            await send(_body(body, more=not part.last))
            if part.last:
                return
        raise ApiError(503, LOST)


def _body(content: bytes, *, more: bool) -> Message:
    return {"type": "http.response.body", "body": content, "more_body": more}
