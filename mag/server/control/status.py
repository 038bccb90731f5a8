"""`/health` and `/mag/status`."""

import asyncio
from dataclasses import asdict

from starlette.requests import Request
from starlette.responses import Response

from mag.hardware import Machine, Monitor, Readings
from mag.server.access.callers import caller_of
from mag.server.errors import json_response
from mag.server.service import engine_of


async def health(request: Request) -> Response:
    """Open to all, so it says nothing more."""
    state = engine_of(request).snapshot.health
    up = state in ("starting", "ok")
    return json_response({"status": "ok" if up else state}, 200 if up else 503)


async def status(request: Request) -> Response:
    """The holder of a key gets only their own sessions, and their name as `person`."""
    machine, readings = await asyncio.to_thread(survey, request)
    host = {"machine": asdict(machine), "readings": asdict(readings)}
    caller = caller_of(request.scope)
    snapshot = caller.view(engine_of(request).snapshot)
    return json_response(snapshot.to_json() | host | {"person": caller.person.name})


def survey(request: Request) -> tuple[Machine, Readings]:
    """Reads sensors, so keep it off the event loop."""
    monitor: Monitor = request.app.state.monitor
    return monitor.read(engine_of(request).models_folder())
