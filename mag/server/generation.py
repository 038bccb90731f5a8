"""Running replies: takes the engine's events across threads, and parses them in batches."""

import asyncio
import contextlib
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate

from mag.chat import Conversation, RenderedPrompt
from mag.chat.events import CallEnd, Delta, Text
from mag.chat.parser import ReplyParser
from mag.chat.structured_output.validation import ReplyValidator
from mag.engine import Engine, Event, Finished, Handle, ModelSpec, Request, Scored, Token, Usage
from mag.server.errors import ApiError
from mag.server.reply import PromptScores, Reply, Step


@dataclass(frozen=True)
class Turn:
    """A request that is ready for the engine, with what reads and checks its reply."""

    model: ModelSpec
    request: Request
    prompt: RenderedPrompt
    conversation: Conversation | None = None  # None for a raw prompt
    parser: ReplyParser | None = None
    validator: ReplyValidator | None = None
    only_prefill: bool = False  # the token that a prefill ends in is not reported
    choice: int = 0  # among the turns of one request
    rivals: bool = False  # its prompt has other replies, and the client may go on from any
    resumed: bool = False  # `conversation` lacks the earlier turns, which came as tokens
    scores: PromptScores | None = None  # filled by the turn whose request asks for them


class Generation:
    """A reply in progress. No call or answer is reported finished before it has been validated."""

    _handle: Handle  # from `Generations`, which submits it

    def __init__(
        self, turn: Turn, ended: Callable[["Generation"], None], arrived: asyncio.Event
    ) -> None:
        self.turn = turn
        self.reply = Reply(Usage(len(turn.prompt.tokens), 0, 0), turn.choice, turn.scores)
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
        self._arrived = arrived
        self._eager = True  # the next token wakes the loop

    def cancel(self) -> None:
        self._handle.cancel()

    async def wait(self, seconds: float, *, for_tokens: bool) -> None:
        """Until the reply ends or the time is up; with `for_tokens`, also until there is news."""
        await _wait([self], self._arrived, seconds, for_tokens)

    def listen(self, *, for_tokens: bool) -> bool:
        """Choose whether the next token wakes the loop, and say if there is news already."""
        self._eager = for_tokens and not self._validation
        if self._validation:
            return self._validation.done()
        return bool(self._events) and (for_tokens or isinstance(self._events[-1], Finished))

    def take(self) -> tuple[list[Step], list[Token]]:
        """Parse all that has arrived."""
        events = [self._events.popleft() for _ in range(len(self._events))]
        for event in events:
            if isinstance(event, Scored) and self.turn.scores:
                self.turn.scores.tokens += event.tokens
        if self.turn.only_prefill:
            events = [_without_output(event) for event in events if isinstance(event, Finished)]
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
            self._validation.add_done_callback(lambda _: self._arrived.set())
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
        reply.load_seconds = end.load_seconds
        reply.prefill_seconds, reply.decode_seconds = end.prefill_seconds, end.decode_seconds
        if (parser := self.turn.parser) and parser.thought_characters:
            ends = list(accumulate(self._lengths))
            thought = bisect_left(ends, parser.thought_characters) + 1
            reply.reasoning_tokens = min(thought, len(ends))
        if end.reason == "error":
            failure = end.refusal or ApiError(500, end.error or "the engine failed")
            self.error = ApiError.of(failure).from_engine()
        elif end.reason == "cancelled":
            self.error = ApiError(499, "the request was cancelled in mag")
        elif end.reason == "length" or any(call.cut_off for call in reply.calls):
            reply.finish = "length"
        else:
            reply.finish = "calls" if reply.calls else end.reason
        self.done = True
        self._ended(self)


class Generations:
    """The replies to one request. They are queued together, and end together if one fails."""

    def __init__(
        self, engine: Engine, turns: Sequence[Turn], ended: Callable[[Generation], None]
    ) -> None:
        self._arrived = asyncio.Event()
        self.all = [Generation(turn, ended, self._arrived) for turn in turns]
        requests = [(each.turn.request, each._receive) for each in self.all]
        for each, handle in zip(self.all, engine.submit_together(requests), strict=True):
            each._handle = handle

    @property
    def error(self) -> ApiError | None:
        return next((each.error for each in self.all if each.error), None)

    @property
    def done(self) -> bool:
        return all(each.done for each in self.all) or self.error is not None

    def live(self) -> Iterator[Generation]:
        """Those to take from, in order. None gets ahead of the scores that another computes."""
        for each in self.all:
            borrows = each.turn.request.prompt_logprobs is None and each.reply.awaits_scores
            if not (each.done or borrows):
                yield each

    async def wait(self, seconds: float, *, for_tokens: bool) -> None:
        """As `Generation.wait`, for any of them."""
        await _wait(list(self.live()), self._arrived, seconds, for_tokens)

    def release(self) -> None:
        for each in reversed(self.all):  # or those that wait would start in the others' slots
            each.release()


async def _wait(
    generations: Sequence[Generation], arrived: asyncio.Event, seconds: float, for_tokens: bool
) -> None:
    """Waking the loop costs the engine's thread the GIL, so between writes tokens only pile up."""
    arrived.clear()
    if not any(each.listen(for_tokens=for_tokens) for each in generations):
        timer = asyncio.get_running_loop().call_later(seconds, arrived.set)
        try:
            await arrived.wait()
        finally:
            timer.cancel()
    for each in generations:
        each.listen(for_tokens=False)


def _without_output(end: Finished) -> Finished:
    reason = end.reason if end.reason in ("error", "cancelled") else "length"
    usage = replace(end.usage, output_tokens=0)
    return replace(end, reason=reason, usage=usage, text="", stop_string=None)
