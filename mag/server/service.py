"""Between the dialects and the engine: prepares a turn, starts it, and tidies up after it."""

import asyncio
import copy
import hashlib
import logging
import threading
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from weakref import WeakKeyDictionary, WeakSet

from starlette.requests import HTTPConnection

from mag import paths
from mag.chat import ChatFormat, Conversation, Message, RenderedPrompt
from mag.chat.encoding.tokens import Encoder, raw_prompt
from mag.chat.format import common_length
from mag.chat.structured_output.constraint import raw_constraint
from mag.chat.structured_output.grammars import Grammars
from mag.chat.structured_output.validation import ReplyValidator
from mag.engine import Engine, ModelSpec, PromptTooLongError, Request
from mag.errors import MagError
from mag.server.api.dialect import Ask
from mag.server.errors import ApiError
from mag.server.generation import Generation, Turn
from mag.server.routing import answering_model
from mag.server.sessions import agent_name, session_name

log = logging.getLogger(__name__)

_FOLLOW_SECONDS = 0.5


class Service:
    """Serves `Ask`s on an engine, and keeps each model's chat format."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._formats: WeakKeyDictionary[ModelSpec, dict[str, ChatFormat]] = WeakKeyDictionary()
        self._raw_grammars: WeakKeyDictionary[ModelSpec, Grammars] = WeakKeyDictionary()
        self._lock = threading.Lock()
        self._running: set[Generation] = set()
        self._afterwards = ThreadPoolExecutor(1, "mag-prewarm")

    def count(self, ask: Ask, salt: str) -> int:
        """Exact, but for a prompt far over the context, where it is an estimate."""
        served = answering_model(self.engine, ask.model)
        try:
            return len(self._prompt(served, ask, salt).tokens)
        except PromptTooLongError as error:
            return error.tokens

    def prepare(self, ask: Ask, headers: Mapping[str, str], salt: str) -> Turn:
        """Renders, tokenises and compiles grammars, so keep it off the event loop."""
        served = answering_model(self.engine, ask.model)
        prompt = self._prompt(served, ask, salt)
        if len(prompt.tokens) >= served.context:
            raise PromptTooLongError.past(len(prompt.tokens), served.context)
        conversation = ask.source if isinstance(ask.source, Conversation) else None
        request = Request(
            model=served.id,
            prompt=prompt.tokens,
            max_tokens=ask.max_tokens,
            sampling=ask.sampling_for(served.tokenizer),
            stop_strings=ask.stop_strings,
            logprobs=ask.logprobs,
            agent=agent_name(headers),
            session=session_name(headers, ask.session, conversation or prompt.tokens),
            message_starts=prompt.message_starts,
            resume_points=prompt.resume_points,
            reuse_prefix=ask.reuse_prefix,
            cache_salt=salt,
            identity=served.checkpoint.identity,
        )
        if conversation is None:
            return self._raw_turn(Turn(served, request, prompt), ask)
        validator = ReplyValidator(conversation.answer_format, conversation.callable_tools)
        chat, stops = self._format(served, salt), ask.stop_strings
        request = replace(
            request,
            constraint=chat.constraint(conversation, prompt),
            markers=chat.markers(conversation, prompt),
            # The engine gets a parser of its own, so that it stops at the very token.
            stop_finder=chat.parser(conversation, prompt, stops).find_stop if stops else None,
        )
        parser = chat.parser(conversation, prompt, stops)
        return Turn(served, request, prompt, conversation, parser, validator)

    def start(self, turn: Turn) -> Generation:
        """Call it on the event loop."""
        generation = Generation(self.engine, turn, self._ended)
        self._running.add(generation)
        return generation

    async def follow_loads(self) -> None:
        """Index a model's vocabulary while it loads, or its first request would wait for that."""
        seen: WeakSet[ModelSpec] = WeakSet()
        while True:
            for served in self.engine.models():
                status = self.engine.snapshot.model(served.id)
                if served not in seen and status and status.state in ("compiling", "ready"):
                    seen.add(served)
                    self._afterwards.submit(
                        lambda m: self._format(m, "").grammars.vocabulary, served
                    )
            await asyncio.sleep(_FOLLOW_SECONDS)

    def cancel_all(self) -> None:
        for generation in list(self._running):
            generation.cancel()

    def close(self) -> None:
        self._afterwards.shutdown(cancel_futures=True)
        if self.engine.options.disk:
            for served, chats in list(self._formats.items()):
                try:
                    for salt, chat in chats.items():
                        chat.encoder.replies.save(_replies_file(served, salt))
                except OSError as error:
                    log.warning("the tokens of past replies were not saved: %s", error)

    def _raw_turn(self, turn: Turn, ask: Ask) -> Turn:
        """The model may have no template, and so no `ChatFormat` to compile a grammar."""
        if (wanted := ask.output.wanted) is None:
            return turn
        validator = ReplyValidator(wanted)
        with self._lock:
            grammars = self._raw_grammars.setdefault(turn.model, Grammars(turn.model.tokenizer))
        request = replace(turn.request, constraint=raw_constraint(grammars, wanted))
        return replace(turn, request=request, validator=validator)

    def _format(self, served: ModelSpec, salt: str) -> ChatFormat:
        """Remembered tokens are a cache too, so each cache salt has its own."""
        if chat := self._formats.get(served, {}).get(salt):
            return chat
        with self._lock:
            chats = self._formats.setdefault(served, {})
            if salt not in chats:
                sibling = next(iter(chats.values()), None)
                chat = copy.copy(sibling) if sibling else ChatFormat(served.tokenizer)
                chat.encoder = Encoder(served.tokenizer)
                if self.engine.options.disk:
                    chat.encoder.replies.load(_replies_file(served, salt))
                chats[salt] = chat
            return chats[salt]

    def _prompt(self, served: ModelSpec, ask: Ask, salt: str) -> RenderedPrompt:
        source, limit = ask.source, served.context
        if isinstance(source, Conversation):
            return self._format(served, salt).prompt(source, limit)
        if isinstance(source, str):
            tokenizer = served.tokenizer
            tokens = raw_prompt(tokenizer, source, limit)
            added = tokenizer.add_bos and not source.startswith(tokenizer.decode(tokens[:1]))
            return RenderedPrompt(tokens[1:] if added and not ask.add_bos else tokens)
        if not all(0 <= token < served.vocabulary for token in source[: served.context]):
            raise ApiError(
                400, f"prompt: token ids run from 0 to {served.vocabulary - 1}", "prompt"
            )
        return RenderedPrompt(source)

    def _ended(self, generation: Generation) -> None:
        self._running.discard(generation)
        turn, reply = generation.turn, generation.reply
        failed = generation.error and generation.error.status >= 500
        if turn.conversation is None or failed or not turn.request.reuse_prefix:
            return
        self._format(turn.model, turn.request.cache_salt).remember(turn.prompt, generation.tokens)
        if reply.finish in ("stop", "calls") and turn.conversation.answer_format is None:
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
            chat = self._format(turn.model, turn.request.cache_salt)
            opening = chat.next_opening(conversation, reply)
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
                        cache_salt=turn.request.cache_salt,
                        identity=turn.request.identity,
                    )
                )
        except MagError as error:  # the next request will meet it too, and report it
            log.debug("no prewarming: %s", error)
        except Exception:
            log.exception("prewarming failed")


def engine_of(connection: HTTPConnection) -> Engine:
    service: Service = connection.app.state.service
    return service.engine


def _replies_file(served: ModelSpec, salt: str) -> Path:
    name = hashlib.sha256(f"{served.checkpoint.identity}{salt}".encode()).hexdigest()[:32]
    return paths.cache_dir() / "replies" / f"{name}.npz"
