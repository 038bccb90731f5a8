"""Requests to an engine in this process, with chats rendered as the server renders them."""

import asyncio
import contextlib
import math
import time
from collections.abc import Sequence

from mag.bench.client import AGENT, TimedReply
from mag.bench.targets import Local
from mag.bench.watch import Watch
from mag.chat import ChatFormat, Conversation, Message, RenderedPrompt
from mag.engine import Event, Finished, Request, SamplingOptions, Snapshot, Token
from mag.errors import MagError

_GREEDY = SamplingOptions(0.0, repetition_penalty=1.0, presence_penalty=0.0, frequency_penalty=0.0)


class LocalClient:
    """The `BenchClient` of an engine in this process."""

    def __init__(self, target: Local, watch: Watch) -> None:
        self._target, self._watch, self._model = target, watch, target.served
        self._format = ChatFormat(self._model.tokenizer)

    async def prepare(self) -> None:
        await asyncio.to_thread(self._target.load, self._watch)
        await self.chat([Message("user", "Count to ten.")], 8)

    async def count(self, messages: Sequence[Message]) -> int:
        return len(self._prompt(messages).tokens)

    async def chat(
        self, messages: Sequence[Message], tokens: int, session: str = "1", *, keep: bool = False
    ) -> TimedReply:
        sent = time.perf_counter()  # a client waits for the tokeniser too
        prompt = self._prompt(messages)
        request = Request(
            self._model.id,
            prompt.tokens,
            max_tokens=tokens,
            sampling=_GREEDY,
            agent=AGENT,
            session=session,
            message_starts=prompt.message_starts,
            resume_points=prompt.resume_points,
            reuse_prefix=keep,
        )
        reply, sampled = await self._timed(request, sent)
        if keep:
            self._format.remember(prompt, sampled)
        return reply

    async def complete(self, prompt: list[int], tokens: int) -> TimedReply:
        endless = dict.fromkeys(self._model.tokenizer.stop_ids, -math.inf)
        sampling = SamplingOptions(1.0, logit_bias=endless)
        request = Request(self._model.id, prompt, tokens, sampling, agent=AGENT)
        return (await self._timed(request, time.perf_counter()))[0]

    async def _timed(self, request: Request, sent: float) -> tuple[TimedReply, list[int]]:
        """With the reply's tokens."""
        loop, ended = asyncio.get_running_loop(), asyncio.Event()
        received: list[tuple[float, Event]] = []

        def sink(events: Sequence[Event]) -> None:
            now = time.perf_counter()
            received.extend((now, event) for event in events)
            if events and isinstance(events[-1], Finished):
                with contextlib.suppress(RuntimeError):  # cancelled, and the loop has closed
                    loop.call_soon_threadsafe(ended.set)

        handle = self._target.engine.submit(request, sink)
        self._watch.requests += 1
        try:
            await ended.wait()
        finally:
            handle.cancel()
        end = received[-1][1]
        assert isinstance(end, Finished)
        if end.reason in ("error", "cancelled"):
            raise MagError(end.error or "a request of the benchmark was cancelled")
        sampled = [(when, event) for when, event in received if isinstance(event, Token)]
        reply = TimedReply(
            "".join(token.text for _, token in sampled) + end.text,
            end.usage.prompt_tokens,
            end.usage.cached_tokens,
            end.usage.output_tokens,
            sent,
            first=sampled[0][0],
            last=sampled[-1][0],
        )
        return reply, [token.id for _, token in sampled]

    async def snapshot(self) -> Snapshot:
        return self._target.engine.snapshot

    def _prompt(self, messages: Sequence[Message]) -> RenderedPrompt:
        return self._format.prompt(Conversation(tuple(messages), thinking=False))
