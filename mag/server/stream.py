"""Sends a reply, streamed or whole, and stops its work when the client leaves or stalls."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Coroutine

from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from mag.errors import MagError
from mag.server.api.dialect import Dialect
from mag.server.errors import ApiError, error_response, json_response, note_error
from mag.server.generation import Generations

log = logging.getLogger(__name__)

_STALL_SECONDS = 300.0  # that a write waits for a client that has stopped reading
_WRITE_INTERVAL = 0.03  # seconds; however fast tokens come, a stream costs some 30 writes a second
_HEADERS = [(b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]

Epilogue = Callable[[], Awaitable[None]]  # a `MagError` from it fails the request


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
    """A request's replies as an HTTP response, in its dialect."""

    def __init__(
        self,
        generations: Generations,
        dialect: Dialect,
        keep_alive: float,
        epilogue: Epilogue | None = None,
    ) -> None:
        """`epilogue` runs once the replies have ended well, and before the client hears so."""
        self._epilogue = epilogue
        self._generations, self._dialect, self._keep_alive = generations, dialect, keep_alive
        dialect.attach(generations.all[0].turn.model, *(each.reply for each in generations.all))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_in_time(message: Message) -> None:
            async with asyncio.timeout(_STALL_SECONDS):
                await send(message)

        try:
            if self._dialect.ask.stream:
                await until_disconnect(self._stream(scope, send_in_time), receive)
            else:
                await until_disconnect(self._whole(scope, receive, send), receive)
        except TimeoutError:
            log.warning("a client has read nothing for %d s, so its reply ends", _STALL_SECONDS)
        finally:
            self._generations.release()

    async def _whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        generations, dialect = self._generations, self._dialect
        while not generations.done:
            await generations.wait(1.0, for_tokens=False)
            for each in generations.live():
                dialect.scored(each.take()[1], each.reply.choice)
        if error := await self._conclude():
            response = error_response(scope, error)
        elif dialect.ask.logprobs is None:
            response = json_response(dialect.whole())
        else:  # there may be a million of them
            response = await asyncio.to_thread(lambda: json_response(dialect.whole()))
        await response(scope, receive, send)

    async def _stream(self, scope: Scope, send: Send) -> None:
        async def write(text: str, *, more: bool = True) -> float:
            await send({"type": "http.response.body", "body": text.encode(), "more_body": more})
            return time.monotonic()

        generations, dialect = self._generations, self._dialect
        headers = [(b"content-type", dialect.stream_type.encode()), *_HEADERS]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        written, total = await write(dialect.opening()), 0
        while True:
            await generations.wait(written + self._keep_alive - time.monotonic(), for_tokens=True)
            text, count = self._news()
            if generations.done:
                if error := await self._conclude():
                    note_error(scope, error)
                text += dialect.failure(error) if error else dialect.closing()
                await write(text, more=False)
                return
            if text or time.monotonic() >= written + self._keep_alive:
                written = await write(text or dialect.keep_alive())
            total += count
            if count and (text or total > 8):  # never delay the first word
                await generations.wait(_WRITE_INTERVAL, for_tokens=False)

    async def _conclude(self) -> ApiError | None:
        self._generations.release()
        if self._epilogue and not self._generations.error:
            try:
                await self._epilogue()
            except MagError as error:
                return ApiError.of(error)
        return self._generations.error

    def _news(self) -> tuple[str, int]:
        """All that has arrived as a part of the stream, and its count of tokens."""
        dialect, parts, count = self._dialect, list[str](), 0
        for each in self._generations.live():
            steps, tokens = each.take()
            dialect.scored(tokens, each.reply.choice)
            parts += map(dialect.step, steps)
            if each.reply.finish:
                parts.append(dialect.ended(each.reply))
            count += len(tokens)
        return "".join(parts), count
