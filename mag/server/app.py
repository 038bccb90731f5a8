"""The routes."""

import asyncio
import logging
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
from mag.database import StorageError
from mag.engine import Engine
from mag.errors import MagError
from mag.hardware import Monitor
from mag.kernels.backends.select import machine_for
from mag.server.access.callers import caller_of
from mag.server.access.guards import Guards
from mag.server.access.identity import Identifier
from mag.server.access.keys import Keyring, keys_file
from mag.server.api import embeddings, rerank
from mag.server.api.chat_completions import ChatCompletions
from mag.server.api.completions import Completions
from mag.server.api.dialect import Dialect
from mag.server.api.infill import Infill
from mag.server.api.messages import Messages
from mag.server.api.tokenize import detokenize, tokenize
from mag.server.body import parse_object, read_body, read_object
from mag.server.control import commands, models, status, usage
from mag.server.control.metrics import metrics
from mag.server.errors import ApiError, Json, error_response, json_response
from mag.server.ollama_routes import Answer, OllamaRoutes, with_model
from mag.server.options import ServerOptions
from mag.server.routing import is_foreign
from mag.server.service import Service
from mag.server.storage.responses import ResponseStore
from mag.server.stored_responses import StoredResponses
from mag.server.stream import Epilogue, ReplyResponse
from mag.server.upstream import Upstream
from mag.server.usage.error_log import ErrorLog
from mag.server.usage.recorder import Recorder

log = logging.getLogger(__name__)

# The longer ones are Magnitude's, so that an agent set up for it works unchanged.
PREFIXES = ("", "/inference", "/inference/anthropic", "/inference/anthropic/proxies/claude-code")

Endpoint = Callable[[Request], Awaitable[Response]]


def create_app(
    engine: Engine, options: ServerOptions | None = None, more: Sequence[Route] = ()
) -> Starlette:
    """`more` are routes of the layers above, which get the same guards."""
    options = options or ServerOptions()
    service = Service(engine)
    identifier = Identifier(options, Keyring(keys_file()))
    upstream = Upstream(options.upstream, identifier.has_secret) if options.upstream else None
    store = ResponseStore(paths.data_dir() / "responses.sqlite", options.response_store)
    stored = StoredResponses(store)
    recorder = Recorder(engine.accounting, options.history)

    def inference(path: str, answer: Answer) -> Endpoint:
        async def endpoint(request: Request) -> Response:
            content = await read_body(request)
            body = await asyncio.to_thread(lambda: with_model(engine, path, parse_object(content)))
            name = body.get("model")
            if upstream is not None and await asyncio.to_thread(is_foreign, engine, name):
                return await asyncio.to_thread(upstream.relay, request, path, content, str(name))
            return await answer(request, body)

        return endpoint

    async def reply(kind: type[Dialect], request: Request, body: Json) -> Response:
        return await generate(request, await asyncio.to_thread(kind, body))

    async def respond(request: Request, body: Json) -> Response:
        dialect = await stored.read(request, body)
        return await generate(request, dialect, partial(stored.save, request, dialect))

    async def count_tokens(request: Request, body: Json) -> Response:
        salt = caller_of(request.scope).cache_salt
        tokens = await asyncio.to_thread(lambda: service.count(Messages(body).ask, salt))
        return json_response({"input_tokens": tokens})

    async def generate(
        request: Request, dialect: Dialect, epilogue: Epilogue | None = None
    ) -> Response:
        caller = caller_of(request.scope)
        turns = await asyncio.to_thread(service.prepare_all, dialect.ask, request.headers, caller)
        return ReplyResponse(service.start_all(turns), dialect, options.keep_alive, epilogue)

    async def infill(request: Request) -> Response:
        return await reply(Infill, request, await read_object(request))

    def lookup(answer: Callable[[Engine, Json], Json]) -> Endpoint:
        async def endpoint(request: Request) -> Response:
            body = await read_object(request)
            return await asyncio.to_thread(lambda: json_response(answer(engine, body)))

        return endpoint

    @asynccontextmanager
    async def lifespan(_: Starlette) -> AsyncIterator[None]:
        following = asyncio.create_task(service.follow_loads())
        sweeping = asyncio.create_task(store.keep_sweeping())
        with recorder.running():
            yield
        following.cancel()
        sweeping.cancel()
        store.close()
        service.close()
        if upstream:
            await upstream.close()

    answers: dict[str, Answer] = {
        "/v1/chat/completions": partial(reply, ChatCompletions),
        "/v1/completions": partial(reply, Completions),
        "/v1/responses": respond,
        "/v1/messages": partial(reply, Messages),
        "/v1/messages/count_tokens": count_tokens,
    }
    posts = {path: inference(path, answer) for path, answer in answers.items()}
    ollama = OllamaRoutes(service, generate)
    routes = [
        Route("/health", status.health),
        Route("/metrics", metrics),
        # llama.cpp's, which are never relayed: an upstream has no such routes
        Route("/infill", infill, methods=["POST"]),
        Route("/tokenize", lookup(tokenize), methods=["POST"]),
        Route("/detokenize", lookup(detokenize), methods=["POST"]),
        Route("/mag/status", status.status),
        Route("/mag/usage", usage.usage),
        Route("/mag/commands", commands.command, methods=["POST"]),
        Route("/mag/limits", commands.limits, methods=["GET", "POST"]),
        Route("/mag/load", commands.load, methods=["POST"]),
        Route("/mag/unload", commands.unload, methods=["POST"]),
        *ollama.routes,
        *embeddings.routes,
        *rerank.routes,
        *more,
    ]
    for path, answer in ollama.answers.items():
        routes.append(Route(path, inference(path, answer), methods=["POST"]))
    for prefix in PREFIXES:
        routes += [Route(prefix + path, post, methods=["POST"]) for path, post in posts.items()]
        routes.append(Route(f"{prefix}/v1/models", models.models))
        routes.append(Route(f"{prefix}/v1/models/{{name:path}}", models.model))
        response = f"{prefix}/v1/responses/{{id}}"
        routes.append(Route(response, stored.response, methods=["GET", "DELETE"]))
        routes.append(Route(f"{response}/input_items", stored.input_items))
    app = Starlette(
        routes=routes,
        middleware=[Middleware(ErrorLog, recorder), Middleware(Guards, options, identifier)],
        exception_handlers=dict.fromkeys(
            (MagError, HTTPException, ClientDisconnect, Exception), refuse
        ),
        lifespan=lifespan,
    )
    app.state.service = service
    app.state.monitor = Monitor(lambda: machine_for(service.engine.options.device), fresh=True)
    app.state.keyring = identifier.keyring
    app.state.recorder = recorder
    return app


async def refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"{error.detail}: {request.method} {request.url.path}")
    elif isinstance(error, StorageError):
        error = ApiError(503, f"stored responses cannot be reached: {error}")
    elif isinstance(error, ClientDisconnect):
        error = ApiError(499, "the client has hung up")
    return error_response(request.scope, ApiError.of(error))
