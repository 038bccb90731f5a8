"""`/v1/models`: what is served, and with how much context."""

import contextlib
from datetime import UTC, datetime

from starlette.requests import Request
from starlette.responses import Response

from mag.engine import Engine, ModelSpec, ModelUnavailableError
from mag.errors import MagError
from mag.models.vision import find_encoder
from mag.server.errors import Json, json_response
from mag.server.routing import named_model, unknown_name
from mag.server.service import engine_of


def models(request: Request) -> Response:
    """One list that both OpenAI's and Anthropic's clients read. Starlette gives it a thread."""
    engine = engine_of(request)
    data = [_describe(engine, served) for served in engine.models()]
    first, last = (data[0]["id"], data[-1]["id"]) if data else (None, None)
    return json_response(
        {"object": "list", "data": data, "has_more": False, "first_id": first, "last_id": last}
    )


def model(request: Request) -> Response:
    engine, name = engine_of(request), request.path_params["name"]
    if not (served := named_model(engine, name)):
        raise unknown_name(engine, name)
    return json_response(_describe(engine, served))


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
        "task": served.task,
        "architecture": {"input_modalities": ["text", *["image"] * _reads_images(served)]},
        # Agents decide when to compact from this, and each looks under another name.
        "context_length": context,
        "max_model_len": context,
        "max_input_tokens": context,
    }


def _reads_images(served: ModelSpec) -> bool:
    try:
        find_encoder(served.checkpoint, served.graph)
    except MagError:
        return False
    return True
