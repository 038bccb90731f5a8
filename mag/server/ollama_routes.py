"""Ollama's routes, and what its requests do beside generating: load and unload models."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from mag.engine import Engine, ModelSpec
from mag.engine.commands import Unload
from mag.server.access.callers import caller_of
from mag.server.api.dialect import Dialect
from mag.server.api.ollama import Ollama, OllamaChat, OllamaGenerate, OllamaTarget
from mag.server.api.ollama_embed import OllamaEmbed, OllamaEmbeddings
from mag.server.api.pooling import client_behind, pooling_model, while_connected
from mag.server.body import validate
from mag.server.control import ollama_models
from mag.server.errors import ApiError, Json, json_response
from mag.server.routing import answering_model, named_model
from mag.server.service import Service
from mag.server.stream import Epilogue

Answer = Callable[[Request, Json], Awaitable[Response]]
Generate = Callable[[Request, Dialect, Epilogue], Awaitable[Response]]


def with_model(engine: Engine, path: str, body: Json) -> Json:
    """The body, with `model` in mag's spelling where Ollama's clients have their own.

    They tag a bare name with `:latest`, and some then use it in OpenAI's API.
    """
    name = body.get("model") or (body.get("name") if path == "/api/show" else None)
    if not isinstance(name, str):
        return body
    bare, _, tag = name.rpartition(":")
    untagged = bare and tag.lower() == "latest" and not engine.model(name) and engine.model(bare)
    return body | {"model": bare if untagged else name}


class OllamaRoutes:
    """`answers` take a body that names a model, and so may be relayed. `routes` are the rest."""

    def __init__(self, service: Service, generate: Generate) -> None:
        self._service, self._engine, self._generate = service, service.engine, generate
        self.answers: dict[str, Answer] = {
            "/api/chat": partial(self._reply, OllamaChat),
            "/api/generate": partial(self._reply, OllamaGenerate),
            "/api/embed": partial(self._embed, OllamaEmbed),
            "/api/embeddings": partial(self._embed, OllamaEmbeddings),
            "/api/show": self._show,
        }
        self.routes = [
            Route("/", ollama_models.root),
            Route("/api/version", ollama_models.version),
            Route("/api/tags", ollama_models.tags),
            Route("/api/ps", ollama_models.loaded),
        ]
        for path, problem in ollama_models.REFUSED.items():
            refuse = partial(ollama_models.refuse, problem)
            self.routes.append(Route(f"/api/{path}", refuse, methods=["POST", "DELETE", "HEAD"]))

    async def _reply(self, kind: type[Ollama], request: Request, body: Json) -> Response:
        target = validate(OllamaTarget, body)
        if all(body.get(name) in (None, "", []) for name in kind.inputs):
            served = await asyncio.to_thread(self._any_model, target.model)
            reason = await self._load_or_unload(request, served, target.keep_alive)
            return json_response(kind.notice(served.id, reason))
        served = await asyncio.to_thread(answering_model, self._engine, target.model)
        dialect = await asyncio.to_thread(self._read, kind, body, served.made_to("generate"))

        async def epilogue() -> None:
            if isinstance(dialect, OllamaGenerate):
                salt = caller_of(request.scope).cache_salt
                turn = (dialect.model, dialect.ask, dialect.reply.message(), salt)
                dialect.context = await asyncio.to_thread(self._service.next_context, *turn)
            await self._keep(request, served, target.keep_alive)

        return await self._generate(request, dialect, epilogue)

    def _read(self, kind: type[Ollama], body: Json, served: ModelSpec) -> Ollama:
        if kind is OllamaChat:
            return OllamaChat(body)
        return OllamaGenerate(body, has_template=self._service.has_template(served))

    async def _embed(self, kind: type[OllamaEmbed], request: Request, body: Json) -> Response:
        target, asked = validate(OllamaTarget, body), await asyncio.to_thread(kind, body)
        served = await asyncio.to_thread(pooling_model, self._engine, target.model, "embed")
        work = asked.answer(self._engine, served, client_behind(request))
        answer = await while_connected(request, work)
        keep = self._keep if asked.texts else self._load_or_unload
        await keep(request, served, target.keep_alive)
        return Response(answer, media_type="application/json")

    async def _show(self, request: Request, body: Json) -> Response:
        served = await asyncio.to_thread(self._any_model, validate(OllamaTarget, body).model)
        return json_response(await asyncio.to_thread(ollama_models.show, self._service, served))

    def _any_model(self, name: str) -> ModelSpec:
        """Of whatever task."""
        return named_model(self._engine, name) or answering_model(self._engine, name)

    async def _load_or_unload(
        self, request: Request, served: ModelSpec, seconds: float | None
    ) -> str:
        """Anyone may load a served model, as any request does."""
        if seconds != 0:  # on Starlette's threads: a long load must not hold up the guards' few
            await run_in_threadpool(self._engine.load, served.id)
        elif refusal := caller_of(request.scope).refusal:
            raise ApiError(403, f"keep_alive: only mag's owner may unload a model, and {refusal}")
        if seconds == 0:  # asked for outright, so also of a pinned one
            await asyncio.to_thread(self._engine.command, Unload(served.id))
        else:
            await self._keep(request, served, seconds)
        return "unload" if seconds == 0 else "load"

    async def _keep(self, request: Request, served: ModelSpec, seconds: float | None) -> None:
        """A model is everyone's, so only the owner's `keep_alive` counts."""
        if seconds is None or caller_of(request.scope).refusal:
            return
        if seconds:
            self._engine.keep_loaded(served, seconds)
        elif not served.pinned:
            await asyncio.to_thread(self._engine.command, Unload(served.id))
