"""Sends a reply, streamed or whole, and stops its work when the client leaves or stalls."""

import asyncio
import logging
import time
from collections.abc import Coroutine

from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from mag.server.api.dialect import Dialect
from mag.server.errors import error_response, json_response
from mag.server.generation import Generation

log = logging.getLogger(__name__)

_STALL_SECONDS = 300.0  # that a write waits for a client that has stopped reading
_WRITE_INTERVAL = 0.03  # seconds; however fast tokens come, a stream costs some 30 writes a second
_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


async def until_disconnect(work: Coroutine[None, None, None], receive: Receive) -> None:
    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    working, watching = asyncio.create_task(work), asyncio.create_task(watch())
    try:
        await asyncio.wait((working, watching), return_when=asyncio.FIRST_COMPLETED)
    finally:
        watching.cancel()
        working.cancel()
    await asyncio.wait((working,))
    if not working.cancelled():
        working.result()


class ReplyResponse(Response):
    """A generation as an HTTP response, in its dialect."""

    def __init__(self, generation: Generation, dialect: Dialect, keep_alive: float) -> None:
        self._generation, self._dialect, self._keep_alive = generation, dialect, keep_alive
        dialect.attach(generation.turn.model, generation.reply)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_in_time(message: Message) -> None:
            async with asyncio.timeout(_STALL_SECONDS):
                await send(message)

        try:
            streamed = self._dialect.ask.stream
            work = self._stream(send_in_time) if streamed else self._whole(scope, receive, send)
            await until_disconnect(work, receive)
        except TimeoutError:
            log.warning("a client has read nothing for %d s, so its reply ends", _STALL_SECONDS)
        finally:
            self._generation.release()

    async def _whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        generation, dialect = self._generation, self._dialect
        while not generation.done:
            await generation.wait(1.0, for_tokens=False)
            dialect.scored(generation.take()[1])
        error = generation.error
        response = error_response(scope, error) if error else json_response(dialect.whole())
        await response(scope, receive, send)

    async def _stream(self, send: Send) -> None:
        async def write(text: str, *, more: bool = True) -> float:
            await send({"type": "http.response.body", "body": text.encode(), "more_body": more})
            return time.monotonic()

        generation, dialect = self._generation, self._dialect
        await send({"type": "http.response.start", "status": 200, "headers": _HEADERS})
        written = await write(dialect.opening())
        while True:
            await generation.wait(written + self._keep_alive - time.monotonic(), for_tokens=True)
            steps, tokens = generation.take()
            dialect.scored(tokens)
            text = "".join(map(dialect.step, steps))
            if generation.done:
                error = generation.error
                text += dialect.failure(error) if error else dialect.closing()
                await write(text, more=False)
                return
            if text or time.monotonic() >= written + self._keep_alive:
                written = await write(text or dialect.keep_alive())
            if tokens and (text or len(generation.tokens) > 8):  # never delay the first word
                await generation.wait(_WRITE_INTERVAL, for_tokens=False)
