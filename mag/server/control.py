"""The routes that describe or steer the engine."""

import asyncio
import contextlib
from dataclasses import asdict
from datetime import UTC, datetime

from starlette.requests import Request
from starlette.responses import Response

from mag.engine import Engine, ModelSpec, ModelUnavailableError
from mag.engine.commands import Limit, command_from_json
from mag.hardware import Machine, Monitor, Readings
from mag.server.body import read_object
from mag.server.errors import Json, json_response
from mag.server.routing import named_model, unknown_name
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


def models(request: Request) -> Response:
    """One list that both OpenAI's and Anthropic's clients read. Starlette gives it a thread."""
    engine = _engine(request)
    data = [_describe(engine, served) for served in engine.models()]
    first, last = (data[0]["id"], data[-1]["id"]) if data else (None, None)
    return json_response(
        {"object": "list", "data": data, "has_more": False, "first_id": first, "last_id": last}
    )


def model(request: Request) -> Response:
    engine, name = _engine(request), request.path_params["name"]
    if not (served := named_model(engine, name)):
        raise unknown_name(engine, name)
    return json_response(_describe(engine, served))


def _engine(request: Request) -> Engine:
    service: Service = request.app.state.service
    return service.engine


async def _obey(request: Request, body: Json) -> Response:
    await asyncio.to_thread(_engine(request).command, command_from_json(body))
    return json_response({"accepted": True})


def _describe(engine: Engine, served: ModelSpec) -> Json:
    with contextlib.suppress(ModelUnavailableError):  # a request for it gets the cause
        served = engine.current(served)
    created, context = int(engine.snapshot.started), engine.advertised_context(served)
    return {
        "id": served.id,
        "object": "model",
        "type": "model",
        "display_name": served.id,
        "created": created,
        "created_at": datetime.fromtimestamp(created, UTC).isoformat(),
        "owned_by": "mag",
        "lifecycle": "active",
        # Agents decide when to compact from this, and each looks under another name.
        "context_length": context,
        "max_model_len": context,
        "max_input_tokens": context,
    }
