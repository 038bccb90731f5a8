"""Gives every request that is refused or fails a count, and a line in the log.

An error's message may quote the request, and a path or a header may hold a key. So a line is put
together from mag's own words.
"""

import asyncio
import logging
import re
import time
from collections import Counter
from functools import partial
from http import HTTPStatus
from http.client import responses

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from mag.engine.person import OWNER
from mag.history.record import ErrorRecord, is_refusal, sender
from mag.server.errors import ApiError
from mag.server.sessions import agent_name
from mag.server.usage.recorder import Recorder

log = logging.getLogger("mag.requests")

MOST_LINES, WINDOW_SECONDS = 10, 60.0  # for one person and status; one more line sums up the rest
_CANCELLED = 499
_OWN_WORDS = (413, 429, 501, 503, 507)  # their messages quote nothing of a request
_MEANINGS = {401: "a wrong or missing key", 403: "not allowed from there"}
_FIELD = re.compile(r"[a-z_]{1,32}")


class ErrorLog:
    """Middleware. It goes outside the guards, so that it sees their refusals too."""

    def __init__(self, app: ASGIApp, recorder: Recorder) -> None:
        self._app, self._recorder = app, recorder
        self._lately = Counter[tuple[str, int]]()
        self._route_words: set[str] = set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] == "/health":
            return await self._app(scope, receive, send)
        noted = False

        def note(status: int) -> None:
            nonlocal noted
            if not noted and status != _CANCELLED:
                noted = True
                self._note(scope, status)

        async def watched(message: Message) -> None:
            """Before the client hears of it."""
            if error := scope.get("mag.error"):
                note(error.status)
            elif message.get("status", 0) >= HTTPStatus.BAD_REQUEST:
                note(message["status"])
            await send(message)

        try:
            return await self._app(scope, receive, watched)
        except Exception:
            note(HTTPStatus.INTERNAL_SERVER_ERROR.value)
            raise

    def _note(self, scope: Scope, status: int) -> None:
        error: ApiError | None = scope.get("mag.error")
        caller = scope.get("mag.caller")  # a stranger has none, and gets no name into any record
        person = caller.person if caller else OWNER
        agent = agent_name(Headers(scope=scope)) if caller else ""
        record = ErrorRecord(time.time(), status, person.id, person.name, agent)
        self._recorder.add_error(record, counted=bool(error and error.counted))
        kind = person.id, status
        self._lately[kind] += 1
        if self._lately[kind] == 1:
            asyncio.get_running_loop().call_later(WINDOW_SECONDS, partial(self._sum_up, record))
        if self._lately[kind] <= MOST_LINES:
            who = sender(person.name, agent)
            if caller is None and (client := scope.get("client")):
                who = f"a request from {client[0]}"
            cause = _cause(status, error)
            if status == HTTPStatus.FORBIDDEN and person.name:
                cause = "only mag's owner may do that"
            log.warning("%s: %s at %s: %s", who, _outcome(status), self._route(scope), cause)

    def _sum_up(self, first: ErrorRecord) -> None:
        if (more := self._lately.pop((first.person_id, first.status)) - MOST_LINES) > 0:
            what = (first.person and f"{first.person}: ") + _outcome(first.status)
            log.warning("%s, and not logged: %d more in %d s", what, more, WINDOW_SECONDS)

    def _route(self, scope: Scope) -> str:
        """The path, with a star for each part that is no word of any route."""
        if not self._route_words:
            paths = (route.path for route in scope["app"].routes)
            self._route_words = {word for path in paths for word in path.split("/")}
        parts = scope["path"].split("/", 9)
        return "/".join(part if part in self._route_words else "*" for part in parts)


def _outcome(status: int) -> str:
    return f"{'refused' if is_refusal(status) else 'failed'} with {status}"


def _cause(status: int, error: ApiError | None) -> str:
    if error and (error.overflow or status in _OWN_WORDS):
        return " ".join(str(error.overflow or error).split())
    meaning = _MEANINGS.get(status) or responses.get(status, "an error").lower()
    field = (error and error.param) or ""
    return f"{meaning}, for the field {field}" if _FIELD.fullmatch(field) else meaning
