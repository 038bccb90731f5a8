"""Why the engine refuses a request before queueing it."""

from mag.errors import MagError


class InvalidRequestError(MagError):
    """The request is wrong in itself, so sending it again cannot help."""


class PromptTooLongError(InvalidRequestError):
    def __init__(self, tokens: int, limit: int) -> None:
        super().__init__(f"prompt is too long: {tokens} tokens > {limit} maximum")
        self.tokens, self.limit = tokens, limit


class PromptTooLargeError(InvalidRequestError):
    """Its cache alone would exceed `--memory`."""


class UnknownModelError(MagError):
    """No model of that id is being served."""


class QueueFullError(MagError):
    """Too many requests are waiting; a later try may work."""


class EngineStoppedError(MagError):
    """The engine has stopped, or could not start."""
