"""The routes that steer the engine."""

import asyncio
from dataclasses import asdict

from starlette.requests import Request
from starlette.responses import Response

from mag.engine.commands import Limit, command_from_json
from mag.server.body import read_object
from mag.server.errors import Json, json_response
from mag.server.service import engine_of


async def command(request: Request) -> Response:
    return await _obey(request, await read_object(request))


async def unload(request: Request) -> Response:
    body = await read_object(request, default=b"{}")
    return await _obey(request, {"kind": "unload", "model": body.get("model")})


async def limits(request: Request) -> Response:
    """A POST changes the limits that it names, and `null` lifts one. Answers with them all."""
    engine = engine_of(request)
    if request.method == "POST":
        await asyncio.to_thread(engine.command, Limit.of(await read_object(request)))
    return json_response(asdict(engine.snapshot.limits))


async def _obey(request: Request, body: Json) -> Response:
    await asyncio.to_thread(engine_of(request).command, command_from_json(body))
    return json_response({"accepted": True})
