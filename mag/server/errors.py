"""Failures, in each API's own shape and in the words that agents recognise."""

import json
from typing import Any, Self

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import Scope

from mag.engine import (
    EngineStoppedError,
    InvalidRequestError,
    ModelUnavailableError,
    PromptTooLongError,
    QueueFullError,
    UnknownModelError,
)
from mag.errors import FileChangedError, MagError, OutOfMemoryError
from mag.library.matching import AmbiguousNameError

Json = dict[str, Any]

_LONGEST_MESSAGE = 900  # it may quote the request
_STATUSES = (
    (InvalidRequestError, 400),
    (UnknownModelError, 404),
    (QueueFullError, 429),
    (EngineStoppedError | ModelUnavailableError | FileChangedError | OutOfMemoryError, 503),
    (AmbiguousNameError, 404),
    (MagError, 400),
)
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}
_OPENAI_CODES = {401: "invalid_api_key", 413: "request_too_large", 429: "rate_limit_exceeded"}
_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}


class ApiError(MagError):
    """A failure with its HTTP status, and the request's field that caused it."""

    def __init__(
        self, status: int, message: str, param: str | None = None, *, code: str | None = None
    ) -> None:
        super().__init__(message[:_LONGEST_MESSAGE])
        self.status, self.param, self.code = status, param, code
        self.overflow: PromptTooLongError | None = None
        self.counted = False  # the engine has a record of the request

    @classmethod
    def of(cls, error: Exception) -> Self:
        if isinstance(error, cls):
            return error
        status = next((status for kind, status in _STATUSES if isinstance(error, kind)), 500)
        result = cls(status, str(error) if status != 500 else "mag failed: its log has the cause")
        if isinstance(error, InvalidRequestError):
            result.param = error.param
        if isinstance(error, PromptTooLongError):
            result.overflow = error
        return result

    def from_engine(self) -> Self:
        """Mark it as the end of a request that the engine took on."""
        self.counted = True
        return self

    def for_openai(self) -> Json:
        message, code = str(self), self.code or _OPENAI_CODES.get(self.status)
        if (self.status, self.param) == (404, "model"):
            code = "model_not_found"
        if over := self.overflow:
            code = "context_length_exceeded"
            message = (
                f"This model's maximum context length is {over.limit} tokens. However, your "
                f"messages resulted in {over.tokens} tokens. Please reduce the length of the "
                "messages."
            )
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = "rate_limit_error" if self.status == 429 else kind
        return {"error": {"message": message, "type": kind, "param": self.param, "code": code}}

    def for_anthropic(self) -> Json:
        usual = "api_error" if self.status >= 500 else "invalid_request_error"
        kind = _ANTHROPIC_TYPES.get(self.status, usual)
        return {"type": "error", "error": {"type": kind, "message": str(self)}}

    def for_ollama(self) -> Json:
        return {"error": str(self)}


def speaks_anthropic(scope: Scope) -> bool:
    path = scope["path"]
    return (
        "/v1/messages" in path
        or path.startswith("/inference/anthropic/")
        or "anthropic-version" in Headers(scope=scope)
    )


def note_error(scope: Scope, error: ApiError) -> None:
    """For the log of errors, which cannot tell from a stream's status."""
    scope["mag.error"] = error


def error_response(scope: Scope, error: ApiError) -> Response:
    note_error(scope, error)
    if scope["path"].startswith("/api/"):
        body = error.for_ollama()
    else:
        body = error.for_anthropic() if speaks_anthropic(scope) else error.for_openai()
    response = json_response(body, error.status)
    response.headers.update(_HEADERS.get(error.status, {}))
    return response


def to_json(value: object) -> str:
    """In ASCII: no client then splits an event at U+2028, and a lone surrogate cannot fail."""
    return json.dumps(value, separators=(",", ":"))


def json_response(value: object, status: int = 200) -> Response:
    return Response(to_json(value), status, media_type="application/json")
