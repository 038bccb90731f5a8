"""`/mag/usage`: sums over past requests, or the latest of them."""

import math
from dataclasses import asdict

from starlette.requests import Request
from starlette.responses import Response

from mag.database import StorageError
from mag.history.report import report
from mag.history.store import MOST_LISTED, Selection
from mag.server.access.callers import caller_of
from mag.server.errors import ApiError, json_response
from mag.server.usage.recorder import recorder_of


def usage(request: Request) -> Response:
    """Starlette gives it a thread. The holder of a key gets only their own."""
    caller = caller_of(request.scope)
    selection = Selection(
        _number(request, "since", 0.0),
        _number(request, "until", math.inf),
        None if caller.sees_all else caller.person.id,
    )
    count = _number(request, "requests", 0)
    if count > MOST_LISTED or count != int(count):
        raise ApiError(400, f"requests: give a whole number up to {MOST_LISTED:,}", "requests")
    store = recorder_of(request).store()
    try:
        if count:
            return json_response(list(map(vars, store.latest(selection, int(count)))))
        return json_response(asdict(report(store, selection)))
    except StorageError as error:
        raise ApiError(503, f"history cannot be read: {error}") from None


def _number(request: Request, name: str, default: float) -> float:
    try:
        if (value := float(request.query_params.get(name, default))) >= 0:
            return value
    except ValueError:
        pass
    raise ApiError(400, f"{name}: give a number that is not negative", name)
