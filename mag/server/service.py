"""Between the dialects and the engine: prepares a turn, starts it, and tidies up after it."""

import asyncio
import hashlib
import logging
import threading
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from mag import paths
from mag.chat import ChatFormat, Conversation, Message, Prompt
from mag.chat.format import common_length
from mag.chat.tokens import raw_prompt
from mag.engine import Engine, PromptTooLongError, Request, ServedModel
from mag.errors import MagError
from mag.server.dialect import Ask
from mag.server.errors import ApiError
from mag.server.generation import Generation, Turn
from mag.server.sessions import agent_name, session_name

log = logging.getLogger(__name__)

_FOLLOW_SECONDS = 0.5
_LOCAL = "anthropic-local/"  # how Magnitude names a local model to Claude Code


class Service:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._formats: dict[ServedModel, ChatFormat] = {}
        self._lock = threading.Lock()
        self._running: set[Generation] = set()
        self._afterwards = ThreadPoolExecutor(1, "mag-prewarm")

    def lacks(self, name: object) -> bool:
        """Whether `name` names a model, and not one of mag's."""
        if not name or not isinstance(name, str) or name.startswith(_LOCAL):
            return False
        return all(served.id != name for served in self.engine.models())

    def model(self, name: str) -> ServedModel:
        """Only ever one that is served already: a name is never taken for a file or a download."""
        if (served := self.engine.model(name.removeprefix(_LOCAL))) is None:
            raise ApiError(503, "no model is being served: start mag with one, as `mag MODEL`")
        return served

    def count(self, ask: Ask) -> int:
        """Exact, but for a prompt far over the context, where it is an estimate."""
        served = self.model(ask.model)
        try:
            return len(self._prompt(served, ask).tokens)
        except PromptTooLongError as error:
            return error.tokens

    def prepare(self, ask: Ask, headers: Mapping[str, str]) -> Turn:
        """Renders, tokenises and compiles grammars, so keep it off the event loop."""
        served = self.model(ask.model)
        prompt = self._prompt(served, ask)
        if len(prompt.tokens) >= served.context:
            # One position is the reply's, so a prompt that just fills the context is too long.
            count = len(prompt.tokens)
            raise PromptTooLongError(count, min(served.context, count - 1))
        conversation = ask.source if isinstance(ask.source, Conversation) else None
        request = Request(
            model=served.id,
            prompt=prompt.tokens,
            max_tokens=ask.max_tokens,
            sampling=ask.sampling,
            stop_strings=ask.stop_strings,
            logprobs=ask.logprobs,
            agent=agent_name(headers),
            session=session_name(headers, ask.session, conversation or prompt.tokens),
            message_starts=prompt.message_starts,
            resume_points=prompt.resume_points,
        )
        if conversation is None:
            return Turn(served, request, prompt)
        chat = self._format(served)
        request = replace(
            request,
            constraint=chat.constraint(conversation, prompt),
            markers=chat.markers(conversation, prompt),
        )
        return Turn(served, request, prompt, conversation, chat.parser(conversation, prompt))

    def start(self, turn: Turn) -> Generation:
        """Call it on the event loop."""
        generation = Generation(self.engine, turn, self._ended)
        self._running.add(generation)
        return generation

    async def follow_loads(self) -> None:
        """Index a model's vocabulary while it loads, or its first request would wait for that."""
        seen: set[ServedModel] = set()
        while True:
            for served in self.engine.models():
                status = self.engine.snapshot.model(served.id)
                if served not in seen and status and status.state in ("compiling", "ready"):
                    seen.add(served)
                    self._afterwards.submit(lambda m: self._format(m).grammars.vocabulary, served)
            await asyncio.sleep(_FOLLOW_SECONDS)

    def cancel_all(self) -> None:
        for generation in list(self._running):
            generation.cancel()

    def close(self) -> None:
        self._afterwards.shutdown(cancel_futures=True)
        if self.engine.options.disk:
            for served, chat in list(self._formats.items()):
                try:
                    chat.encoder.replies.save(_replies_file(served))
                except OSError as error:
                    log.warning("the tokens of past replies were not saved: %s", error)

    def _format(self, served: ServedModel) -> ChatFormat:
        if served not in self._formats:
            with self._lock:
                if served not in self._formats:
                    chat = ChatFormat(served.tokenizer)
                    if self.engine.options.disk:
                        chat.encoder.replies.load(_replies_file(served))
                    self._formats[served] = chat
        return self._formats[served]

    def _prompt(self, served: ServedModel, ask: Ask) -> Prompt:
        source, limit = ask.source, served.context
        if isinstance(source, Conversation):
            return self._format(served).prompt(source, limit)
        if isinstance(source, str):
            return Prompt(raw_prompt(served.tokenizer, source, limit))
        if not all(0 <= token < served.vocabulary for token in source[: served.context]):
            raise ApiError(
                400, f"prompt: token ids run from 0 to {served.vocabulary - 1}", "prompt"
            )
        return Prompt(source)

    def _ended(self, generation: Generation) -> None:
        self._running.discard(generation)
        turn, reply = generation.turn, generation.reply
        if turn.conversation is None:
            return
        self._format(turn.model).remember(turn.prompt, generation.tokens)
        if reply.finish in ("stop", "calls") and turn.conversation.schema is None:
            work = (turn, turn.conversation, reply.message(), generation.tokens)
            self._afterwards.submit(self._prewarm, *work)

    def _prewarm(
        self, turn: Turn, conversation: Conversation, reply: Message, tokens: list[int]
    ) -> None:
        """If the next prompt will have this turn in another form, prefill that one meanwhile."""
        past = [message for message in conversation.messages if message.role == "assistant"]
        if past and not any(message.reasoning for message in past):
            reply = replace(reply, reasoning="")  # this client does not send reasoning back
        try:
            opening = self._format(turn.model).next_opening(conversation, reply)
            cached = turn.prompt.tokens + tokens[:-1]
            shared = common_length(opening.tokens, cached)
            if shared < min(len(opening.tokens), len(cached)):
                self.engine.prewarm(
                    Request(
                        model=turn.model.id,
                        prompt=opening.tokens,
                        agent=turn.request.agent,
                        session=turn.request.session,
                        message_starts=opening.message_starts,
                    )
                )
        except MagError as error:  # the next request will meet it too, and report it
            log.debug("no prewarming: %s", error)
        except Exception:
            log.exception("prewarming failed")


def _replies_file(served: ServedModel) -> Path:
    name = hashlib.sha256(served.checkpoint.identity.encode()).hexdigest()[:32]
    return paths.cache_dir() / "replies" / f"{name}.npz"
