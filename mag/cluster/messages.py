"""What the front and a replica say to each other. Ray pickles it."""

from collections.abc import AsyncGenerator
from dataclasses import dataclass
from typing import Any, Protocol

from mag.engine import PromptTooLongError, Snapshot
from mag.history.record import RequestRecord
from mag.server.access.callers import Caller
from mag.server.errors import ApiError


@dataclass(frozen=True)
class Call:
    """A request that has passed the front's guards. It holds no key."""

    method: str
    path: str
    query: bytes
    headers: list[tuple[bytes, bytes]]
    body: bytes
    caller: Caller


@dataclass(frozen=True)
class Failure:
    """An `ApiError`, which would not survive pickling."""

    status: int
    message: str
    param: str | None = None
    counted: bool = False
    overflow: tuple[int, int] | None = None  # tokens, and their limit

    @staticmethod
    def of(error: ApiError) -> "Failure":
        overflow = (over.tokens, over.limit) if (over := error.overflow) else None
        return Failure(error.status, str(error), error.param, error.counted, overflow)

    def error(self) -> ApiError:
        error = ApiError(self.status, self.message, self.param)
        error.counted = self.counted
        error.overflow = PromptTooLongError(*self.overflow) if self.overflow else None
        return error


@dataclass(frozen=True)
class ResponsePart:
    """All that a replica has written of a response since the last part. Events are whole."""

    status: int
    headers: list[tuple[bytes, bytes]]
    body: bytes
    last: bool
    failure: Failure | None = None  # that the response tells of, for the log of errors


@dataclass(frozen=True)
class LogLine:
    """A record of a replica's log."""

    logger: str
    level: int
    text: str


@dataclass(frozen=True)
class ReplicaReport:
    """A replica's state, and what has happened there since the report that the front last got."""

    label: str  # never another replica's, nor that of its own successor
    box: str
    snapshot: Snapshot
    news: tuple[RequestRecord | LogLine, ...]
    count: int  # of all its news so far


class Replicas(Protocol):
    """The running `Replica`s, as Ray Serve offers them. Trouble is an `ApiError`."""

    def answer(self, conversation: str, call: Call) -> AsyncGenerator[ResponsePart, None]:
        """From the conversation's replica; with none named, from any. Closing it cancels."""

    async def is_foreign(self, path: str, model: str) -> bool:
        """From any one."""

    def broadcast(self, seconds: float | None, method: str, *arguments: object) -> list[Any]:
        """Blocks. Each living one's result, or the exception that kept it away."""
