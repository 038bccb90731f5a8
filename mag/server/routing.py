"""Which model answers a request: the one that it names, or none."""

from mag.engine import Engine, ModelSpec
from mag.formats.files import quoted
from mag.library import matching
from mag.server.errors import ApiError

_LOCAL = "anthropic-local/"  # how Magnitude names a local model to Claude Code


def named_model(engine: Engine, name: str) -> ModelSpec | None:
    """`None` for a name that means nothing to mag. It reads the disk, but never fetches a model."""
    name = name.removeprefix(_LOCAL)
    if served := engine.model(name or None):
        return engine.current(served)
    if name and (coming := engine.snapshot.model(name)) and coming.state == "downloading":
        raise ApiError(503, f"{quoted(name)} is still being downloaded: try again later")
    if name and matching.is_known(name, {model.path.parent for model in engine.models()}):
        fix = "load it on the workbench's Models screen, or start mag with it"
        raise _not_found(f"{quoted(name)} is not being served: {fix}. {_offer(engine)}")
    return None


def answering_model(engine: Engine, name: str) -> ModelSpec:
    """A foreign name, such as a cloud model's, means the chat model while there is only one."""
    if served := named_model(engine, name):
        return served
    models = [model for model in engine.models() if not model.pooling]
    if not models and engine.models():
        raise ApiError(400, f"no chat model is being served. {_offer(engine)}", "model")
    if not models:
        raise ApiError(503, "no model is being served: start mag with one, as `mag MODEL`")
    if len(models) > 1:
        raise unknown_name(engine, name)
    return engine.current(models[0])


def is_foreign(engine: Engine, name: object) -> bool:
    """Whether a request may leave the machine: it names a model, and none that mag knows."""
    if not name or not isinstance(name, str) or name.startswith(_LOCAL):
        return False
    return named_model(engine, name) is None


def unknown_name(engine: Engine, name: str) -> ApiError:
    return _not_found(f"no model is named {quoted(name)}. {_offer(engine)}")


def _offer(engine: Engine) -> str:
    return f"This server has {', '.join(m.id for m in engine.models()) or 'no model yet'}"


def _not_found(message: str) -> ApiError:
    return ApiError(404, message, "model")
