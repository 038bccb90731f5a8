"""Why the engine refuses a request, and how it words a fault."""

from typing import Self

from mag.errors import MagError, cause_of


class InvalidRequestError(MagError):
    """The request is wrong in itself, so sending it again cannot help."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param  # the request's field that is at fault


class PromptTooLongError(InvalidRequestError):
    """The prompt leaves no room in the context for a reply."""

    def __init__(self, tokens: int, limit: int) -> None:
        super().__init__(f"prompt is too long: {tokens} tokens > {limit} maximum")
        self.tokens, self.limit = tokens, limit

    @classmethod
    def past(cls, tokens: int, context: int) -> Self:
        """One position is the reply's, so a prompt that just fills the context is too long."""
        return cls(tokens, min(context, tokens - 1))


class InputTooLongError(InvalidRequestError):
    """An input to embed or rerank is past the model's limit, and may not be cut."""

    def __init__(self, what: str, model: str, limit: int) -> None:
        super().__init__(
            f"{what} is too long: the maximum context length of {model} is {limit} tokens; "
            "shorten it, or set truncate to true"
        )


class ModelFaultError(MagError):
    """A model failed to load or to run, through no fault of the request."""


class UnknownModelError(MagError):
    """No model of that id is being served."""


class ModelUnavailableError(MagError):
    """A served model's files have changed, and a later try may find them whole."""


class QueueFullError(MagError):
    """Too many requests are waiting; a later try may work."""


class EngineStoppedError(MagError):
    """The engine has stopped, or could not start."""


def one_line(error: BaseException) -> str:
    """A fault as the status and clients show it. The log has the rest."""
    expected = isinstance(error, MagError | OSError | MemoryError)
    return cause_of(error) if expected else f"internal error ({cause_of(error)})"
