"""The Python API: the server's engine in this process, with no port."""

from __future__ import annotations

import asyncio
import difflib
import json
import os
import queue
import threading
from collections.abc import Callable, Collection, Coroutine, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError, Future
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Literal, Self, TypeVar

import numpy as np
import numpy.typing as npt

from mag import settings
from mag.chat import ToolCall
from mag.chat.events import Arguments, CallEnd, CallStart, Delta, Reasoning, Text
from mag.engine import Engine, EngineOptions, EngineStoppedError, Token, Usage
from mag.engine.governor.limits import usual_file
from mag.errors import MagError
from mag.server.api.chat_completions import FINISH_REASONS, ChatCompletions
from mag.server.api.completions import Completions
from mag.server.api.dialect import Dialect
from mag.server.api.embeddings import EmbeddingRequest
from mag.server.api.fields import FIELDS
from mag.server.api.pooling import Ranked
from mag.server.api.rerank import RerankRequest
from mag.server.body import parse_object, validate
from mag.server.generation import Turn
from mag.server.reply import Step
from mag.server.service import Service

__all__ = ["LLM", "Arguments", "CallEnd", "CallStart", "Completion", "Ranked", "Reasoning", "Text"]

Json = Mapping[str, Any]
T = TypeVar("T")

_SETTINGS = [name for name in settings.SPECS if name in EngineOptions.__dataclass_fields__]
_FIELDS = FIELDS.keys() - {"model", "messages", "prompt", "stream", "stream_options", "echo"}
_EMBEDDING_FIELDS = EmbeddingRequest.model_fields.keys() - {"model", "input", "encoding_format"}
_RERANK_FIELDS = (
    "top_n",
    "truncate",
    "truncate_prompt_tokens",
    "max_tokens_per_doc",
    "instruction",
)
_GROWTH: dict[str, Callable[[str], Delta]] = {
    "reasoning": Reasoning,
    "text": Text,
    "call": Arguments,
}
_CLOSED = "this LLM has been closed"


@dataclass(frozen=True)
class Completion:
    """A whole reply."""

    text: str
    reasoning: str
    tool_calls: tuple[ToolCall, ...]  # each with `id`, `name`, and `arguments` as JSON text
    finish_reason: Literal["stop", "length", "tool_calls"]
    usage: Usage
    logprobs: tuple[Token, ...] = ()  # if they were asked for

    @property
    def message(self) -> dict[str, Any]:
        """The reply as a message, for the history of the next turn."""
        calls = [
            {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": c.arguments}}
            for c in self.tool_calls
        ]
        more = {"reasoning_content": self.reasoning, "tool_calls": calls}
        return {"role": "assistant", "content": self.text} | {k: v for k, v in more.items() if v}


class LLM:
    """A loaded model. Calls from several threads run in one batch, and share the prefix cache.

    Messages, tools and sampling fields are those of Chat Completions. Failures raise `MagError`.
    """

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        """`model` is as on the command line, and `options` are the engine's settings."""
        _check_keywords(options, _SETTINGS, "setting")
        typed = {k: os.fspath(v) if isinstance(v, os.PathLike) else v for k, v in options.items()}
        given = settings.load(typed, spelling=str)
        chosen = {name: getattr(given, name) for name in (*_SETTINGS, "models")}
        engine = self._engine = Engine(EngineOptions(**chosen, limits=usual_file()))
        self._service, self._lock, self._open = Service(engine), threading.Lock(), True
        self._queue_room = asyncio.Semaphore(engine.options.queue)
        with ExitStack() as cleanup:
            self._loop = _start_loop(cleanup)
            cleanup.callback(self._service.close)
            cleanup.enter_context(engine)
            try:
                name = os.fspath(model)
                self.model = engine.add_model(engine.locate(name), name).id
            except OSError as error:
                raise MagError(
                    f"cannot read {error.filename or model}: {error.strerror}"
                ) from error
            engine.load(self.model)
            self._cleanup = cleanup.pop_all()
        # `atexit` would be too late: by then the thread pools that save the cache take no work.
        vars(threading)["_register_atexit"](self._cleanup.close)

    @property
    def context(self) -> int:
        """The most tokens of a prompt and its reply together, or of an input to embed."""
        return self._engine.advertised_context(self._engine.models()[0])

    def chat(self, messages: Sequence[Json], **fields: Any) -> Completion:
        """The reply to a conversation."""
        dialect, turn = self._prepare(ChatCompletions, {"messages": messages}, fields)
        return _result(self._submit(self._complete(dialect, turn)))

    def stream(self, messages: Sequence[Json], **fields: Any) -> Iterator[Delta | Completion]:
        """The reply's parts as they come, and then all of it. Closing the iterator cancels it."""
        return self._events(*self._prepare(ChatCompletions, {"messages": messages}, fields))

    def generate(self, prompts: Sequence[str | Sequence[int]], **fields: Any) -> list[Completion]:
        """Continue raw prompts, given as text or as token ids. The replies are in their order."""
        if isinstance(prompts, str):
            raise MagError("generate takes a list of prompts: put this one in a list")
        fields = {"max_tokens": -1} | fields
        prepared = [self._prepare(Completions, {"prompt": each}, fields) for each in prompts]

        async def complete_all() -> list[Completion]:
            tasks = [asyncio.create_task(self._complete(*each)) for each in prepared]
            try:
                return await asyncio.gather(*tasks)
            finally:
                for task in tasks:
                    task.cancel()

        return _result(self._submit(complete_all()))

    def embed(
        self, inputs: Sequence[str] | Sequence[Sequence[int]], **fields: Any
    ) -> npt.NDArray[np.float32]:
        """A row for each text, or list of token ids. `fields` are those of `/v1/embeddings`."""
        _check_keywords(fields, _EMBEDDING_FIELDS, "field")
        if isinstance(inputs, str):
            raise MagError("embed takes a list of texts: put this one in a list")
        asked = validate(EmbeddingRequest, {"model": self.model, "input": list(inputs), **fields})
        return _result(self._submit(self._pooled(asked.answer))).vectors

    def rerank(self, query: str, documents: Sequence[str], **fields: Any) -> list[Ranked]:
        """The most relevant first. `fields` are those of `/v1/rerank`."""
        _check_keywords(fields, _RERANK_FIELDS, "field")
        if isinstance(documents, str):
            raise MagError("rerank takes a list of documents: put this one in a list")
        body = {"model": self.model, "query": query, "documents": list(documents), **fields}
        return _result(self._submit(self._pooled(validate(RerankRequest, body).answer))).results

    def close(self) -> None:
        """End running calls with an error, save the prefix cache, and give all memory back."""
        with self._lock:
            self._open = False
            self._cleanup.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _prepare(self, kind: type[Dialect], source: Json, fields: Json) -> tuple[Dialect, Turn]:
        _check_keywords(fields, _FIELDS, "field")
        self._engine.models()[0].made_to("generate")
        try:
            body = json.dumps({**source, **fields}).encode()
        except (TypeError, ValueError, RecursionError) as error:
            raise MagError(f"a request takes only what JSON can hold: {error}") from None
        dialect = kind(parse_object(body))
        return dialect, self._service.prepare(dialect.ask, {"user-agent": "python"}, "")

    def _submit(self, work: Coroutine[None, None, T]) -> Future[T]:
        with self._lock:
            if not self._open:
                work.close()
                raise EngineStoppedError(_CLOSED)
            return asyncio.run_coroutine_threadsafe(work, self._loop)

    async def _pooled(self, answer: Callable[[Engine], Coroutine[None, None, T]]) -> T:
        async with self._queue_room:
            return await answer(self._engine)

    def _events(self, dialect: Dialect, turn: Turn) -> Iterator[Delta | Completion]:
        deltas: queue.SimpleQueue[Delta | None] = queue.SimpleQueue()
        reply = self._submit(self._complete(dialect, turn, deltas.put))
        reply.add_done_callback(lambda _: deltas.put(None))
        try:
            yield from iter(deltas.get, None)
            yield _result(reply)
        finally:
            reply.cancel()

    async def _complete(
        self, dialect: Dialect, turn: Turn, show: Callable[[Delta], None] | None = None
    ) -> Completion:
        async with self._queue_room:
            generation = self._service.start(turn)
            dialect.attach(turn.model, reply := generation.reply)
            try:
                while not generation.done:
                    await generation.wait(1.0, for_tokens=show is not None)
                    steps, tokens = generation.take()
                    dialect.scored(tokens)
                    for delta in filter(None, map(_delta, steps)):
                        if show:
                            show(delta)
            finally:
                generation.release()
        if generation.error:
            raise generation.error if self._open else EngineStoppedError(_CLOSED)
        said, finish = reply.message(), FINISH_REASONS[reply.finish or "stop"]
        scored = tuple(dialect.take_scored())
        return Completion(said.text, said.reasoning, said.calls, finish, reply.usage, scored)


def _delta(step: Step) -> Delta | None:
    block = step.block
    if step.action == "grow":
        return _GROWTH[block.kind](step.text)
    if block.kind != "call" or (step.action == "close" and block.cut_off):
        return None
    return CallStart(block.name) if step.action == "open" else CallEnd()


def _result(future: Future[T]) -> T:
    """An interrupted wait cancels the work."""
    try:
        return future.result()
    except CancelledError:
        raise EngineStoppedError(_CLOSED) from None
    finally:
        future.cancel()


def _check_keywords(given: Json, known: Collection[str], kind: str) -> None:
    for name in given:
        if name not in known:
            near = difflib.get_close_matches(name, list(known), 1)
            hint = f": did you mean {near[0]}?" if near else ""
            raise MagError(f"there is no {kind} {name!r}{hint}")


def _start_loop(cleanup: ExitStack) -> asyncio.AbstractEventLoop:
    """Replies are followed on a loop of their own, so that the caller may have one too."""
    started: Future[asyncio.AbstractEventLoop] = Future()
    stop = asyncio.Event()

    async def wait() -> None:
        started.set_result(asyncio.get_running_loop())
        await stop.wait()

    thread = threading.Thread(target=lambda: asyncio.run(wait()), name="mag-replies", daemon=True)
    thread.start()
    cleanup.callback(thread.join)
    cleanup.callback(started.result().call_soon_threadsafe, stop.set)
    return started.result()
