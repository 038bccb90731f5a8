"""The routes that steer the engine."""

import asyncio
from dataclasses import asdict

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response

from mag.engine.commands import Cancel, Limit, Load, Pause, Resume, command_from_json
from mag.errors import quoted
from mag.server.access.callers import caller_of
from mag.server.body import read_object
from mag.server.errors import ApiError, Json, json_response
from mag.server.service import engine_of


async def command(request: Request) -> Response:
    return await _obey(request, await read_object(request))


async def load(request: Request) -> Response:
    """Answers once the model is loaded, with its id."""
    body = await read_object(request, default=b"{}")
    command = command_from_json({"default": False} | body | {"kind": "load"})
    assert isinstance(command, Load)
    # On Starlette's threads: a long download must not hold up the guards' few.
    model = await run_in_threadpool(engine_of(request).fetch_and_load, command)
    return json_response({"model": model.id})


async def unload(request: Request) -> Response:
    body = await read_object(request, default=b"{}")
    return await _obey(request, {"kind": "unload", "model": body.get("model")})


async def limits(request: Request) -> Response:
    """A POST changes the limits that it names, and `null` lifts one. Answers with them all.

    `device` and `box`, in the body or in a GET's query, say whose limits are meant.
    """
    engine = engine_of(request)
    if request.method == "POST":
        limit = Limit.of(await read_object(request))
    else:
        limit = Limit.of({key: request.query_params.get(key) for key in ("device", "box")})
    if limit != Limit():  # one that changes nothing still has its names checked
        await asyncio.to_thread(engine.command, limit)
    return json_response(asdict(engine.snapshot.limits_of(limit.device or "", limit.box or "")))


async def _obey(request: Request, body: Json) -> Response:
    engine, caller, command = engine_of(request), caller_of(request.scope), command_from_json(body)
    if caller.refusal:  # the holder of a key, since the guards let no other through
        if not isinstance(command, Pause | Resume | Cancel):
            own = "may pause, resume and cancel their own sessions"
            raise ApiError(403, f"{command.kind} is for mag's owner: {caller.person.name} {own}")
        if all(own.id != command.session for own in caller.view(engine.snapshot).sessions):
            raise ApiError(400, f"there is no session {quoted(command.session)}")
    await asyncio.to_thread(engine.command, command)
    return json_response({"accepted": True})
