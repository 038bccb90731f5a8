"""The routes that describe or steer the engine."""

import asyncio
from dataclasses import asdict
from datetime import UTC, datetime

from starlette.requests import Request
from starlette.responses import Response

from mag.engine import Engine, ServedModel
from mag.engine.commands import Limit, command_from_json
from mag.hardware import Machine, Monitor, Readings
from mag.server.body import read_object
from mag.server.errors import ApiError, Json, json_response
from mag.server.service import Service


async def health(request: Request) -> Response:
    """Open to all, so it says nothing more."""
    state = _engine(request).snapshot.health
    up = state in ("starting", "ok")
    return json_response({"status": "ok" if up else state}, 200 if up else 503)


async def status(request: Request) -> Response:
    machine, readings = await asyncio.to_thread(survey, request)
    host = {"machine": asdict(machine), "readings": asdict(readings)}
    return json_response(_engine(request).snapshot.to_json() | host)


def survey(request: Request) -> tuple[Machine, Readings]:
    """Reads sensors, so keep it off the event loop."""
    monitor: Monitor = request.app.state.monitor
    return monitor.read(_engine(request).models_folder())


async def command(request: Request) -> Response:
    return await _obey(request, await read_object(request))


async def unload(request: Request) -> Response:
    body = await read_object(request, default=b"{}")
    return await _obey(request, {"kind": "unload", "model": body.get("model")})


async def limits(request: Request) -> Response:
    """A POST changes the limits that it names, and `null` lifts one. Answers with them all."""
    engine = _engine(request)
    if request.method == "POST":
        await asyncio.to_thread(engine.command, Limit.of(await read_object(request)))
    return json_response(asdict(engine.snapshot.limits))


async def models(request: Request) -> Response:
    """One list that both OpenAI's and Anthropic's clients read."""
    engine = _engine(request)
    data = [_describe(engine, served) for served in engine.models()]
    first, last = (data[0]["id"], data[-1]["id"]) if data else (None, None)
    return json_response(
        {"object": "list", "data": data, "has_more": False, "first_id": first, "last_id": last}
    )


async def model(request: Request) -> Response:
    service: Service = request.app.state.service
    name = request.path_params["name"]
    if service.lacks(name):
        raise ApiError(404, f"no model is named {name!r}: see /v1/models")
    return json_response(_describe(service.engine, service.model(name)))


def _engine(request: Request) -> Engine:
    service: Service = request.app.state.service
    return service.engine


async def _obey(request: Request, body: Json) -> Response:
    await asyncio.to_thread(_engine(request).command, command_from_json(body))
    return json_response({"accepted": True})


def _describe(engine: Engine, served: ServedModel) -> Json:
    created = int(engine.snapshot.started)
    return {
        "id": served.id,
        "object": "model",
        "type": "model",
        "display_name": served.id,
        "created": created,
        "created_at": datetime.fromtimestamp(created, UTC).isoformat(),
        "owned_by": "mag",
        # Agents decide when to compact from this, and each looks under another name.
        "context_length": served.context,
        "max_model_len": served.context,
        "max_input_tokens": served.context,
    }
