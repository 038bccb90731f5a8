"""One engine and mag's app over it, as a replica runs them."""

import asyncio
import logging
import threading
from collections import deque
from collections.abc import AsyncGenerator, Collection, Mapping, Sequence

from starlette.types import Message, Scope

from mag.cluster.messages import Call, Failure, LogLine, ReplicaReport, ResponsePart
from mag.engine import Command, Engine, EngineOptions
from mag.engine.commands import Load
from mag.engine.errors import one_line
from mag.errors import MagError
from mag.history.record import RequestRecord
from mag.server import ServerOptions, create_app
from mag.server.errors import ApiError
from mag.server.ollama_routes import with_model
from mag.server.routing import is_foreign

log = logging.getLogger(__name__)

_MOST_NEWS = 10_000  # that wait for the front


class _Outbox(logging.Handler):
    """Records of requests and of the log. Each stays until the front says that it has it."""

    def __init__(self) -> None:
        super().__init__(logging.INFO)
        self._news: deque[RequestRecord | LogLine] = deque(maxlen=_MOST_NEWS)
        self._count, self._lock = 0, threading.Lock()

    def emit(self, record: logging.LogRecord) -> None:
        fault = record.exc_info and record.exc_info[1]
        text = record.getMessage() + (f": {one_line(fault)}" if fault else "")
        self.add(LogLine(record.name, record.levelno, text))

    def add(self, item: RequestRecord | LogLine) -> None:
        with self._lock:
            self._news.append(item)
            self._count += 1

    def after(self, count: int) -> tuple[tuple[RequestRecord | LogLine, ...], int]:
        with self._lock:
            while len(self._news) > self._count - count:
                self._news.popleft()
            return tuple(self._news), self._count


class Replica:
    """It trusts each call's `Caller`, and keeps neither history nor responses: the front does."""

    def __init__(self, label: str, box: str, options: EngineOptions) -> None:
        self._label, self._box = label, box
        self.engine, self.outbox = Engine(options), _Outbox()
        self.engine.accounting.observers.append(self.outbox.add)
        self._app = create_app(self.engine, ServerOptions(response_store=0, history=0))
        self._app.user_middleware.clear()  # the guards and the log of errors are the front's
        self._following: asyncio.Task[None] | None = None

    async def start(self, names: Sequence[str]) -> None:
        """Returns once the pinned and pooling models and the default are ready, or raises."""
        self._following = asyncio.create_task(self._app.state.service.follow_loads())
        await asyncio.to_thread(self._load, names)

    async def stop(self) -> None:
        """Saves live prefixes."""
        if self._following:
            self._following.cancel()
        await asyncio.to_thread(self.engine.stop)
        await asyncio.to_thread(self._app.state.service.close)

    async def check_health(self) -> None:
        """Ray replaces a replica for which this raises."""
        if (snapshot := self.engine.snapshot).health in ("failed", "stopped"):
            raise MagError(f"the engine has {snapshot.health}: {snapshot.error}")

    async def answer(self, call: Call) -> AsyncGenerator[ResponsePart, None]:
        """A part costs Ray time, so each has all that is there by then."""
        scope, unread, written = _scope(call), asyncio.Queue[Message](), asyncio.Queue[Message]()
        unread.put_nowait({"type": "http.request", "body": call.body})

        async def run() -> None:
            try:
                await self._app(scope, unread.get, written.put)
            except Exception:  # the client has been sent a 500, or else the front notes the break
                log.exception("a request failed")
            finally:
                written.put_nowait({})

        running = asyncio.create_task(run())
        try:
            start = await written.get()
            while start and (message := await written.get()):
                body = message.get("body", b"")
                while message.get("more_body") and not written.empty():
                    message = written.get_nowait()
                    body += message.get("body", b"")
                last = bool(message) and not message.get("more_body")
                failure = Failure.of(error) if (error := scope.get("mag.error")) else None
                yield ResponsePart(start["status"], start["headers"], body, last, failure)
                if not message.get("more_body"):
                    return
        finally:
            running.cancel()

    async def is_foreign(self, path: str, model: str) -> bool | Failure:
        def ask() -> bool:
            return is_foreign(self.engine, with_model(self.engine, path, {"model": model})["model"])

        try:
            return await asyncio.to_thread(ask)
        except MagError as error:
            return Failure.of(ApiError.of(error))

    async def report(self, counts: Mapping[str, int]) -> ReplicaReport:
        """`counts`: the `ReplicaReport.count` that the front last got, by label."""
        news, count = self.outbox.after(counts.get(self._label, 0))
        return ReplicaReport(self._label, self._box, self.engine.snapshot, news, count)

    async def obey(self, command: Command, labels: Collection[str]) -> Failure | None:
        """Ray has no call to one chosen replica, so all hear it, and those in `labels` act."""
        try:
            if self._label in labels:
                await asyncio.to_thread(self._obey, command)
        except MagError as error:
            return Failure.of(ApiError.of(error))
        return None

    async def load(self, name: str | None) -> str | Failure:
        """A served model's id, once it is ready."""
        try:
            model = self._served(Load(name, default=False))
            await asyncio.to_thread(self.engine.load, model)
        except MagError as error:
            return Failure.of(ApiError.of(error))
        return model

    def _load(self, names: Sequence[str]) -> None:
        engine = self.engine
        for name in names:
            engine.add_model(engine.locate(name), name, default=False)
        models = engine.models()
        for model in reversed(models):  # the default last, so that it is sure to stay
            if model.pinned or model.pooling or model is models[0]:
                engine.load(model.id)

    def _obey(self, command: Command) -> None:
        if isinstance(command, Load):
            command = Load(self._served(command), default=False)
        self.engine.command(command)

    def _served(self, load: Load) -> str:
        """A replica that Ray starts later would know nothing of a change to the models."""
        model = self.engine.model(load.model)
        if model is None or (load.default and model is not self.engine.model()):
            fix = "start it again with the models that it should serve, the default first"
            raise MagError(f"a cluster keeps its models and its default: {fix}")
        return model.id


def _scope(call: Call) -> Scope:
    return {
        "type": "http",
        "method": call.method,
        "path": call.path,
        "query_string": call.query,
        "headers": call.headers,
        "mag.caller": call.caller,
    }
