"""The `Host` over HTTP, for the workbench."""

import asyncio
from typing import Protocol

from pydantic import TypeAdapter, ValidationError
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from mag.server.body import parse_object, read_body
from mag.server.errors import ApiError, json_response
from mag.tui.frame import CancelBench, Page, RunBench, Topic

_TOPICS: tuple[Topic, ...] = ("bench", "models", "log")


class PageSource(Protocol):
    """The `Host` of one machine, or what a cluster has in its place."""

    def page(self, topic: Topic) -> Page: ...
    def act(self, action: RunBench | CancelBench) -> None: ...


def routes(host: PageSource) -> list[Route]:
    pages, runs = TypeAdapter(Page), TypeAdapter(RunBench)

    def page(topic: Topic) -> Route:
        def endpoint(request: Request) -> Response:  # Starlette gives it a thread
            return json_response(pages.dump_python(host.page(topic), mode="json"))

        return Route(f"/mag/workbench/{topic}", endpoint)

    async def run(request: Request) -> Response:
        try:
            action = runs.validate_python(parse_object(await read_body(request)))
        except ValidationError:
            raise ApiError(400, "give a workload's name, and its parameters as strings") from None
        return await act(action)

    async def cancel(request: Request) -> Response:
        return await act(CancelBench())

    async def act(action: RunBench | CancelBench) -> Response:
        await asyncio.to_thread(host.act, action)
        return json_response({"accepted": True})

    return [
        *map(page, _TOPICS),
        Route("/mag/workbench/bench/run", run, methods=["POST"]),
        Route("/mag/workbench/bench/cancel", cancel, methods=["POST"]),
    ]
