"""`/mag/limits`: reads and sets the governor's limits."""

import asyncio
from dataclasses import asdict

from starlette.requests import Request
from starlette.responses import Response

from mag.engine import Engine
from mag.engine.commands import Limit
from mag.server.body import parse_object, read_body
from mag.server.errors import json_response


async def limits(request: Request) -> Response:
    """A POST changes the limits that it names, and `null` lifts one. Answers with them all."""
    engine: Engine = request.app.state.service.engine
    if request.method == "POST":
        await asyncio.to_thread(engine.command, Limit.of(parse_object(await read_body(request))))
    return json_response(asdict(engine.snapshot.limits))
