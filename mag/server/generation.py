"""One running request: takes the engine's events across threads, and parses them in batches."""

import asyncio
import contextlib
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate

from mag.chat import Conversation, RenderedPrompt
from mag.chat.events import CallEnd, Delta, Text
from mag.chat.parser import ReplyParser
from mag.chat.structured_output.validation import ReplyValidator
from mag.engine import Engine, Event, Finished, ModelSpec, Request, Token, Usage
from mag.server.errors import ApiError
from mag.server.reply import Reply, Step


@dataclass(frozen=True)
class Turn:
    """A request that is ready for the engine, with what reads and checks its reply."""

    model: ModelSpec
    request: Request
    prompt: RenderedPrompt
    conversation: Conversation | None = None  # None for a raw prompt
    parser: ReplyParser | None = None
    validator: ReplyValidator | None = None


class Generation:
    """A reply in progress. No call or answer is reported finished before it has been validated."""

    def __init__(self, engine: Engine, turn: Turn, ended: Callable[["Generation"], None]) -> None:
        self.turn = turn
        self.reply = Reply(Usage(len(turn.prompt.tokens), 0, 0))
        self.tokens: list[int] = []
        self.error: ApiError | None = None
        self.done = False
        self._ended = ended
        self._lengths: list[int] = []  # of each token's text
        self._events: deque[Event] = deque()
        self._deltas: deque[Delta] = deque()  # parsed, and waiting behind a validation
        self._end: Finished | None = None
        self._validation: asyncio.Future[str | None] | None = None
        self._loop = asyncio.get_running_loop()
        self._arrived = asyncio.Event()
        self._eager = True  # the next token wakes the loop
        self._handle = engine.submit(turn.request, self._receive)

    def cancel(self) -> None:
        self._handle.cancel()

    async def wait(self, seconds: float, *, for_tokens: bool) -> None:
        """Until the reply ends or the time is up; with `for_tokens`, also until there is news.

        Waking the loop costs the engine's thread a system call and the GIL, so between writes
        tokens only pile up.
        """
        self._arrived.clear()
        self._eager = for_tokens
        if self._validation:
            await asyncio.wait([self._validation], timeout=seconds)
        elif not self._events or not (for_tokens or isinstance(self._events[-1], Finished)):
            timer = self._loop.call_later(seconds, self._arrived.set)
            try:
                await self._arrived.wait()
            finally:
                timer.cancel()
        self._eager = False

    def take(self) -> tuple[list[Step], list[Token]]:
        """Parse all that has arrived."""
        events = [self._events.popleft() for _ in range(len(self._events))]
        tokens = [event for event in events if isinstance(event, Token)]
        self.tokens += [token.id for token in tokens]
        self._lengths += [len(token.text) for token in tokens]
        text = "".join(token.text for token in tokens)
        end = events[-1] if events and isinstance(events[-1], Finished) else None
        deltas: list[Delta]
        if (parser := self.turn.parser) is None:
            text += end.text if end else ""
            deltas = [Text(text)] if text else []
        elif end:
            deltas = parser.finish(text + end.text, whole=end.reason == "stop")
        else:
            deltas = parser.feed(text)
        self._deltas += deltas
        self._end = self._end or end
        return self._advance(), tokens

    def release(self) -> None:
        """Stop the engine's work on it, if the client has left before the end."""
        if not self.done:
            self.done = True
            self.cancel()
            self._ended(self)

    def _advance(self) -> list[Step]:
        reply, validator, steps = self.reply, self.turn.validator, list[Step]()
        while self._deltas:
            if validator and isinstance(self._deltas[0], CallEnd):
                call = reply.calls[-1]
                if validator.covers(call.name) and not self._passed(
                    partial(validator.call_fault, call.name, call.text)
                ):
                    return steps
            steps += reply.add(self._deltas.popleft())
        if (end := self._end) is None:
            return steps
        parser = self.turn.parser
        if parser and parser.stopped_by and end.reason in ("stop", "stop_string", "length"):
            # The engine misses one that lay in text which a parser had to hold until the end.
            end = replace(end, reason="stop_string", stop_string=parser.stopped_by)
        if (
            validator
            and validator.covers_answer
            and end.reason in ("stop", "stop_string")
            and not reply.calls
            and not self._passed(partial(validator.answer_fault, reply.text("text")))
        ):
            return steps
        steps += reply.close()
        self._finish(end)
        return steps

    def _passed(self, find_fault: Callable[[], str | None]) -> bool:
        """Ask until it has. It runs on another thread, since a client's schema may make it slow."""
        if self._validation is None:
            self._validation = self._loop.run_in_executor(None, find_fault)
        if not self._validation.done():
            return False
        fault, self._validation = self._validation.result(), None
        if fault is not None:
            self.error = ApiError(500, fault)
            self.release()
        return fault is None

    def _receive(self, events: Sequence[Event]) -> None:
        """On the engine's thread."""
        self._events.extend(events)
        if events and (self._eager or isinstance(events[-1], Finished)):
            self._eager = False
            with contextlib.suppress(RuntimeError):  # the server has stopped
                self._loop.call_soon_threadsafe(self._arrived.set)

    def _finish(self, end: Finished) -> None:
        reply = self.reply
        reply.usage, reply.stop_string = end.usage, end.stop_string
        if (parser := self.turn.parser) and parser.thought_characters:
            ends = list(accumulate(self._lengths))
            thought = bisect_left(ends, parser.thought_characters) + 1
            reply.reasoning_tokens = min(thought, len(ends))
        if end.reason == "error":
            self.error = ApiError.of(end.refusal or ApiError(500, end.error or "the engine failed"))
        elif end.reason == "cancelled":
            self.error = ApiError(499, "the request was cancelled in mag")
        elif end.reason == "length" or any(call.cut_off for call in reply.calls):
            reply.finish = "length"
        else:
            reply.finish = "calls" if reply.calls else end.reason
        self.done = True
        self._ended(self)
