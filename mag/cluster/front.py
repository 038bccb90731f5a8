"""The app at a cluster's port. It guards, records and stores; the replicas answer."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from functools import partial

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from mag import paths
from mag.cluster.affinity import DIALECTS, conversation_in, conversation_of
from mag.cluster.messages import Call, Replicas
from mag.cluster.overview import NONE_READY, Overview
from mag.cluster.relay import Relay
from mag.cluster.streams import Passage, ResponsesPassage
from mag.errors import MagError
from mag.hardware import Monitor
from mag.server import ServerOptions
from mag.server.access.callers import caller_of
from mag.server.access.guards import Guards
from mag.server.access.identity import Identifier
from mag.server.access.keys import Keyring, keys_file
from mag.server.app import PREFIXES, refuse
from mag.server.body import parse_object, read_body
from mag.server.control import commands, status, usage
from mag.server.control.metrics import metrics
from mag.server.errors import ApiError, json_response, to_json
from mag.server.storage.responses import ResponseStore
from mag.server.stored_responses import StoredResponses
from mag.server.upstream import Upstream
from mag.server.usage.error_log import ErrorLog
from mag.server.usage.recorder import Recorder

Endpoint = Callable[[Request], Awaitable[Response]]

_RESPONSES = "/v1/responses"
# A request to one of these may be for the upstream, by the model that it names.
_NAMING = {*DIALECTS, _RESPONSES, "/api/embed", "/api/embeddings", "/api/show"} - {"/infill"}
_METHODS = ["GET", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"]
_WITHHELD = (b"authorization", b"x-api-key", b"proxy-authorization", b"cookie", b"content-length")


class Front:
    """Stands where one machine has its `Service`, and `engine` where that has its engine."""

    def __init__(self, replicas: Replicas, options: ServerOptions) -> None:
        self.engine = Overview(replicas)
        self._replicas, self._options = replicas, options
        self._identifier = Identifier(options, Keyring(keys_file()))
        has_secret = self._identifier.has_secret
        self._upstream = Upstream(options.upstream, has_secret) if options.upstream else None
        self._store = ResponseStore(paths.data_dir() / "responses.sqlite", options.response_store)
        self._stored = StoredResponses(self._store)
        self._recorder = Recorder(self.engine.accounting, options.history)
        self._running: set[asyncio.Timeout] = set()
        self._loop: asyncio.AbstractEventLoop | None = None

    def app(self, more: Sequence[Route] = ()) -> Starlette:
        """`more` are routes of the layers above, which get the same guards."""
        routes = [
            Route("/health", self._health),
            Route("/metrics", self._fresh(metrics)),
            Route("/mag/status", self._fresh(status.status)),
            Route("/mag/usage", self._fresh(_usage)),
            Route("/mag/commands", self._fresh(commands.command), methods=["POST"]),
            Route("/mag/limits", self._fresh(commands.limits), methods=["GET", "POST"]),
            Route("/mag/load", commands.load, methods=["POST"]),
            Route("/mag/unload", commands.unload, methods=["POST"]),
            *more,
        ]
        for path in (*_NAMING, "/infill"):
            for prefix in PREFIXES if path.startswith("/v1/") else [""]:
                routes.append(Route(prefix + path, partial(self._forward, path), methods=["POST"]))
        for response in (f"{prefix}{_RESPONSES}/{{id}}" for prefix in PREFIXES):
            routes.append(Route(response, self._stored.response, methods=["GET", "DELETE"]))
            routes.append(Route(f"{response}/input_items", self._stored.input_items))
        routes.append(Route("/{rest:path}", partial(self._forward, ""), methods=_METHODS))
        app = Starlette(
            routes=routes,
            middleware=[
                Middleware(ErrorLog, self._recorder),
                Middleware(Guards, self._options, self._identifier),
            ],
            exception_handlers=dict.fromkeys(
                (MagError, HTTPException, ClientDisconnect, Exception), refuse
            ),
            lifespan=self._lifespan,
        )
        app.state.service, app.state.monitor = self, Monitor(fresh=True)
        app.state.keyring, app.state.recorder = self._identifier.keyring, self._recorder
        return app

    def cancel_all(self) -> None:
        """From any thread: end running replies with an error."""

        def expire() -> None:
            for deadline in self._running:
                if not deadline.expired():
                    deadline.reschedule(0)

        if self._loop:
            self._loop.call_soon_threadsafe(expire)

    @asynccontextmanager
    async def _lifespan(self, _: Starlette) -> AsyncIterator[None]:
        self._loop = asyncio.get_running_loop()
        sweeping = asyncio.create_task(self._store.keep_sweeping())
        with self._recorder.running(), self.engine.following():
            yield
        self._loop = None
        sweeping.cancel()
        self._store.close()
        if self._upstream:
            await self._upstream.close()

    async def _health(self, request: Request) -> Response:
        up = self.engine.snapshot.health == "ok"
        return json_response({"status": "ok" if up else "starting"}, 200 if up else 503)

    def _fresh(self, endpoint: Endpoint) -> Endpoint:
        async def fresh(request: Request) -> Response:
            await asyncio.to_thread(self.engine.refresh)
            return await endpoint(request)

        return fresh

    async def _forward(self, path: str, request: Request) -> Response:
        """`path` is without its prefix, and empty for a route of which the front knows nothing."""
        content, headers = await read_body(request), request.headers
        if not self.engine.ready:
            raise ApiError(503, NONE_READY)
        if self._upstream and (name := await self._foreign_model(path, content)):
            return await asyncio.to_thread(self._upstream.relay, request, path, content, name)
        caller, passage = caller_of(request.scope), Passage(path)
        if path == _RESPONSES:
            body = await asyncio.to_thread(parse_object, content)
            dialect = await self._stored.read(request, body)
            previous = body.get("previous_response_id") or None
            passage = ResponsesPassage(self._stored, request, dialect, previous)
            whole = body | {"input": dialect.items, "previous_response_id": None}
            content = (await asyncio.to_thread(to_json, whole)).encode()
            conversation = conversation_of(dialect.ask, headers, caller)
        else:
            conversation = await asyncio.to_thread(conversation_in, path, content, headers, caller)
        sent = [pair for pair in headers.raw if pair[0] not in _WITHHELD]
        scope = request.scope
        call = Call(request.method, scope["path"], scope["query_string"], sent, content, caller)
        return Relay(self._replicas.answer(conversation, call), passage, self._running)

    async def _foreign_model(self, path: str, content: bytes) -> str | None:
        if path not in _NAMING:
            return None
        body = await asyncio.to_thread(parse_object, content)
        name = body.get("model") or (body.get("name") if path == "/api/show" else None)
        if not isinstance(name, str) or self.engine.snapshot.model(name):
            return None
        return name if await self._replicas.is_foreign(path, name) else None


async def _usage(request: Request) -> Response:
    return await asyncio.to_thread(usage.usage, request)
