"""Ends the requests that are still running when their key is removed or replaced."""

import asyncio
import logging

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from mag.server.access.callers import caller_of
from mag.server.access.identity import credentials
from mag.server.access.keys import Keyring
from mag.server.errors import ApiError, error_response

log = logging.getLogger(__name__)

_WATCH_SECONDS = 0.5


class Revocation:
    """Middleware for requests with a person's key. One task watches the file for them all."""

    def __init__(self, app: ASGIApp, keyring: Keyring) -> None:
        self._app, self._keyring = app, keyring
        self._running: dict[asyncio.Timeout, list[str]] = {}  # each with its credentials
        self._watcher: asyncio.Task[None] | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        begun = False

        async def noting(message: Message) -> None:
            nonlocal begun
            begun = True
            await send(message)

        deadline = asyncio.timeout(None)
        try:
            async with deadline:
                self._running[deadline] = credentials(Headers(scope=scope))
                if not self._watcher or self._watcher.done():
                    self._watcher = asyncio.create_task(self._watch())
                await self._app(scope, receive, noting)
        except TimeoutError:
            if not deadline.expired():
                raise
            log.warning("a request of %s ends: its key is gone", caller_of(scope).person.name)
            if not begun:  # or else the connection closes, and the client sees the break
                error = ApiError(401, "the API key was removed or replaced during the request")
                await error_response(scope, error)(scope, receive, send)
        finally:
            self._running.pop(deadline, None)

    async def _watch(self) -> None:
        while self._running:
            await asyncio.sleep(_WATCH_SECONDS)
            earlier = list(self._running.items())  # a later one may have a key that is later too
            keys = await asyncio.to_thread(self._keyring.current)
            if not keys or keys.unreadable:  # as while an editor saves it, which removes nobody
                continue
            for deadline, given in earlier:
                if deadline in self._running and not any(map(keys.holder, given)):
                    del self._running[deadline]
                    deadline.reschedule(0)
