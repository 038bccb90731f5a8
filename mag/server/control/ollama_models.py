"""Ollama's routes that describe the server and its models, and those that would change them."""

import contextlib
import hashlib
from datetime import UTC, datetime

from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from mag.chat.infill import InfillFormat
from mag.engine import Engine, InvalidRequestError, ModelSpec, ModelUnavailableError
from mag.errors import MagError
from mag.server.errors import ApiError, Json, json_response
from mag.server.service import Service, engine_of

API_VERSION = "0.14.0"  # the Ollama whose API this follows; clients choose features by it

_DOWNLOAD = "run `mag pull MODEL` on the server, and serve it with `mag MODEL`"
_FROM_FILES = "mag serves a GGUF file or a folder as it is, with `mag MODEL`"
REFUSED = {
    "pull": f"a request never starts a download: {_DOWNLOAD}",
    "create": f"mag has no Modelfiles: {_FROM_FILES}",
    "blobs/{digest}": f"mag takes no uploads: {_FROM_FILES}",
    "copy": "mag keeps no copies of models: use a name from /api/tags",
    "delete": "a request never deletes a model: run `mag rm MODEL` on the server",
    "push": "mag uploads no models",
}
# Continue looks for this variable of Ollama's templates to learn that a model fills in code.
_INSERTS = "{# This model fills in code before a .Suffix #}"
_OPTION_NAMES = {"repetition_penalty": "repeat_penalty"}


async def root(request: Request) -> Response:
    """Clients look for these very words."""
    return PlainTextResponse("Ollama is running")


async def version(request: Request) -> Response:
    return json_response({"version": API_VERSION})


async def refuse(problem: str, request: Request) -> Response:
    raise ApiError(501, problem)


def tags(request: Request) -> Response:
    """Without rerankers: Ollama has none, so a client would offer one for chat."""
    models = [served for served in engine_of(request).models() if served.task != "rerank"]
    return json_response({"models": [_entry(served) | _modified(served) for served in models]})


def loaded(request: Request) -> Response:
    engine, models = engine_of(request), []
    snapshot = engine.snapshot
    on_device = 0 if snapshot.backend == "cpu" else snapshot.memory.weights
    for served in engine.models():
        if (status := snapshot.model(served.id)) and status.state == "ready":
            vram = min(served.weight_bytes, on_device)
            models.append(_entry(served) | {"size_vram": vram, "context_length": served.context})
    return json_response({"models": models})


def show(service: Service, served: ModelSpec) -> Json:
    """It reads the tokenizer and the template, and loads no weights."""
    capabilities, template = _capabilities(service, served), served.tokenizer.chat_template or ""
    context, architecture = _context(service.engine, served), served.checkpoint.architecture
    embeds = served.task == "embed"
    options = {"num_ctx": context, **served.sampling_defaults}
    lines = (f"{_OPTION_NAMES.get(name, name)} {value}" for name, value in options.items())
    return _modified(served) | {
        "capabilities": capabilities,
        "details": _details(served),
        "model_info": {
            "general.architecture": architecture,
            "general.basename": served.id,
            "general.parameter_count": _parameters(served),
            f"{architecture}.context_length": context,
            **({f"{architecture}.embedding_length": served.graph.logits.width} if embeds else {}),
        },
        "parameters": "\n".join(lines),
        "template": _INSERTS + template if "insert" in capabilities else template,
        "modelfile": "",
    }


def _capabilities(service: Service, served: ModelSpec) -> list[str]:
    if served.task != "generate":
        return ["embedding"] if served.task == "embed" else []
    found = ["completion"]
    with contextlib.suppress(MagError):  # it has no template, or it reads only text
        chat = service.chat_format(served, "")
        found += ["tools"] * (chat.traits.shows_tools or chat.traits.shows_calls)
        found += ["thinking"] * (chat.traits.thinking is not None)
        chat.images.encoder()
        found.append("vision")
    with contextlib.suppress(InvalidRequestError):
        InfillFormat(served)
        found.append("insert")
    return found


def _context(engine: Engine, served: ModelSpec) -> int:
    with contextlib.suppress(ModelUnavailableError):
        served = engine.current(served)
    return engine.advertised_context(served)


def _entry(served: ModelSpec) -> Json:
    name = served.id if ":" in served.id else f"{served.id}:latest"  # clients expect a tag
    return {
        "name": name,
        "model": name,
        "size": served.weight_bytes,
        "digest": hashlib.sha256(served.checkpoint.identity.encode()).hexdigest(),
        "details": _details(served),
    }


def _modified(served: ModelSpec) -> Json:
    seconds = 0.0
    with contextlib.suppress(OSError):  # a loaded model outlives its files
        seconds = served.path.stat().st_mtime
    return {"modified_at": datetime.fromtimestamp(seconds, UTC).isoformat()}


def _details(served: ModelSpec) -> Json:
    count, architecture = _parameters(served), served.checkpoint.architecture
    return {
        "parent_model": "",
        "format": "gguf" if served.checkpoint.format == "gguf" else "safetensors",
        "family": architecture,
        "families": [architecture],
        "parameter_size": f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.2f}M",
        "quantization_level": served.quant,
    }


def _parameters(served: ModelSpec) -> int:
    return sum(weight.size for weight in served.graph.weights)
