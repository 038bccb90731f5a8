"""Between the dialects and the engine: prepares a turn, starts it, and tidies up after it."""

import asyncio
import logging
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from weakref import WeakKeyDictionary, WeakSet

from starlette.requests import HTTPConnection

from mag.chat import ChatFormat, Conversation, Message, RenderedPrompt
from mag.chat.encoding.tokens import raw_prompt
from mag.chat.format import common_length
from mag.chat.infill import Gap, InfillFormat, LineLimits
from mag.chat.structured_output.grammars import Grammars
from mag.chat.structured_output.validation import ReplyValidator
from mag.engine import Engine, ModelSpec, PromptTooLongError, Request
from mag.errors import MagError
from mag.replicas.rules import ChatRules, RawRules
from mag.server.access.callers import Caller
from mag.server.api.dialect import Ask, Source
from mag.server.api.ollama_context import next_context, prompt_after
from mag.server.api.tokenize import check_ids
from mag.server.chat_formats import ChatFormats
from mag.server.errors import ApiError
from mag.server.generation import Generation, Generations, Turn
from mag.server.reply import PromptScores
from mag.server.routing import answering_model
from mag.server.sessions import agent_name, session_name

log = logging.getLogger(__name__)

MAX_SCORES = 1 << 20  # log-probabilities of prompts in one response, with the alternatives
MAX_PROMPT_TOKENS = 1 << 21  # of several prompts in one request
_FOLLOW_SECONDS = 0.5


class Service:
    """Serves `Ask`s on an engine, and keeps each model's chat format."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._formats = ChatFormats(save=bool(engine.options.disk))
        self._raw_grammars: WeakKeyDictionary[ModelSpec, Grammars] = WeakKeyDictionary()
        self._lock = threading.Lock()
        self._running: set[Generation] = set()
        self._afterwards = ThreadPoolExecutor(1, "mag-prewarm")

    def count(self, ask: Ask, salt: str) -> int:
        """Exact, but for a prompt far over the context, where it is an estimate."""
        served = answering_model(self.engine, ask.model).made_to("generate")
        try:
            return len(self._prompt(served, ask, ask.source, salt).tokens)
        except PromptTooLongError as error:
            return error.tokens

    def prepare(self, ask: Ask, headers: Mapping[str, str], salt: str) -> Turn:
        """`prepare_all`, for a caller that takes one reply."""
        if ask.n > 1 or len(ask.sources) > 1:
            name = "n" if ask.n > 1 else "prompt"
            raise ApiError(400, f"{name}: this call gives one reply to one prompt", name)
        return self.prepare_all(ask, headers, Caller(salt))[0]

    def prepare_all(self, ask: Ask, headers: Mapping[str, str], caller: Caller) -> list[Turn]:
        """`ask.n` turns for each source. It renders and compiles, so keep it off the event loop."""
        served = answering_model(self.engine, ask.model).made_to("generate")
        turns, tokens = list[Turn](), 0
        for source in ask.sources:
            turn = self._shared(served, ask, source, headers, caller)
            tokens += len(turn.prompt.tokens)
            _check_total(ask, tokens)
            turns += [self._own(turn, ask, len(turns) + i) for i in range(ask.n)]
        return turns

    def start(self, turn: Turn) -> Generation:
        return self.start_all([turn]).all[0]

    def start_all(self, turns: Sequence[Turn]) -> Generations:
        """Call it on the event loop."""
        generations = Generations(self.engine, turns, self._ended)
        self._running.update(generations.all)
        return generations

    def chat_format(self, served: ModelSpec, salt: str) -> ChatFormat:
        return self._formats.of(served, salt)

    def has_template(self, served: ModelSpec) -> bool:
        """Whether the model chats. One whose template is broken does, and its requests say so."""
        tokenizer = served.tokenizer
        return bool(tokenizer.chat_template) or "<|im_start|>" in tokenizer.special

    def next_context(self, served: ModelSpec, ask: Ask, reply: Message, salt: str) -> list[int]:
        """The `Ask.context` that goes on after this reply. A raw prompt has none."""
        if not isinstance(ask.source, Conversation):
            return []
        return next_context(ask.context, self.chat_format(served, salt), ask.source, reply)

    async def follow_loads(self) -> None:
        """Index a model's vocabulary while it loads, and free its tokens once it is unloaded."""
        seen: WeakSet[ModelSpec] = WeakSet()
        while True:
            for host in {model.host for model in self.engine.models() if not model.pooling}:
                status = self.engine.snapshot.model(host.id)
                state = status.state if status else "unloaded"
                if state in ("compiling", "ready") and host not in seen:
                    seen.add(host)
                    self._afterwards.submit(self._formats.prepare, host)
                elif state == "unloaded" and host in self._formats.in_use:
                    self._afterwards.submit(self._formats.put_away, host)
            await asyncio.sleep(_FOLLOW_SECONDS)

    def cancel_all(self) -> None:
        for generation in list(self._running):
            generation.cancel()

    def close(self) -> None:
        self._afterwards.shutdown(cancel_futures=True)
        self._formats.close()

    def _shared(
        self,
        served: ModelSpec,
        ask: Ask,
        source: Source,
        headers: Mapping[str, str],
        caller: Caller,
    ) -> Turn:
        """What all replies to one source have in common."""
        prompt = self._prompt(served, ask, source, caller.cache_salt)
        if len(prompt.tokens) >= served.context:
            raise PromptTooLongError.past(len(prompt.tokens), served.context)
        if not prompt.tokens:
            raise ApiError(400, "prompt: it has no tokens", "prompt")
        conversation = source if isinstance(source, Conversation) else None
        ends = InfillFormat(served).ends if isinstance(source, Gap) else frozenset()
        opening = conversation if conversation and not ask.context else prompt.tokens
        request = Request(
            model=served.id,
            prompt=prompt.tokens,
            max_tokens=1 if ask.only_prefill else ask.max_tokens,
            sampling=ask.sampling_for(served.tokenizer.stop_ids | ends),
            stop_strings=ask.stop_strings,
            stop_tokens=ends,
            logprobs=ask.logprobs,
            person=caller.person,
            agent=agent_name(headers),
            session=session_name(headers, ask.session, opening),
            message_starts=prompt.message_starts,
            outline=prompt.outline,
            resume_points=prompt.resume_points,
            images=prompt.images,
            reuse_prefix=ask.reuse_prefix,
            cache_salt=caller.cache_salt,
            identity=served.checkpoint.identity,
        )
        if conversation:
            validator = ReplyValidator(conversation.answer_format, conversation.callable_tools)
        else:
            validator = ReplyValidator(ask.output.wanted)
        return Turn(
            served,
            request,
            prompt,
            conversation,
            validator=validator,
            only_prefill=ask.only_prefill,
            rivals=ask.n > 1,
            resumed=bool(ask.context),
            scores=None if ask.prompt_logprobs is None else PromptScores(prompt.tokens),
        )

    def _own(self, turn: Turn, ask: Ask, choice: int) -> Turn:
        """With a seed of its own, and its own of all that follows a reply token by token."""
        request, prompt, parser, number = turn.request, turn.prompt, None, choice % ask.n
        if number == 0:
            request = replace(request, prompt_logprobs=ask.prompt_logprobs)
        elif (seed := request.sampling.seed) is not None:
            sampling = replace(request.sampling, seed=(seed + number) % 2**64)
            request = replace(request, sampling=sampling)
        if ask.least_indent or ask.line_seconds:
            request = replace(request, text_limit=LineLimits(ask.least_indent, ask.line_seconds))
        if conversation := turn.conversation:
            chat, stops = self.chat_format(turn.model, request.cache_salt), ask.stop_strings
            request = ChatRules.of(conversation, prompt).applied(request, chat)
            request = replace(request, markers=chat.markers(conversation, prompt))
            parser = chat.parser(conversation, prompt, stops)
        elif (wanted := ask.output.wanted) is not None:
            with self._lock:  # the model may have no template, and so no `ChatFormat`
                host = turn.model.host
                grammars = self._raw_grammars.setdefault(host, Grammars(host.tokenizer))
            request = RawRules(wanted).applied(request, grammars)
        return replace(turn, request=request, parser=parser, choice=choice)

    def _prompt(self, served: ModelSpec, ask: Ask, source: Source, salt: str) -> RenderedPrompt:
        limit = served.context
        if isinstance(source, Gap):
            return InfillFormat(served).prompt(source, limit)
        if isinstance(source, Conversation) and ask.context:
            check_ids(list(ask.context), served, "context")
            return prompt_after(ask.context, self.chat_format(served, salt), source, limit)
        if isinstance(source, Conversation):
            return self.chat_format(served, salt).prompt(source, limit)
        if isinstance(source, str):
            tokenizer = served.tokenizer
            tokens = raw_prompt(tokenizer, source, limit)
            added = tokenizer.add_bos and not source.startswith(tokenizer.decode(tokens[:1]))
            return RenderedPrompt(tokens[1:] if added and not ask.add_bos else tokens)
        check_ids(source[:limit], served, "prompt")
        return RenderedPrompt(source)

    def _ended(self, generation: Generation) -> None:
        self._running.discard(generation)
        turn, reply = generation.turn, generation.reply
        failed = generation.error and generation.error.status >= 500
        if turn.conversation is None or failed or not turn.request.reuse_prefix:
            return
        self.chat_format(turn.model, turn.request.cache_salt).remember(
            turn.prompt, generation.tokens
        )
        goes_on = reply.finish in ("stop", "calls") and not (turn.rivals or turn.resumed)
        if goes_on and turn.conversation.answer_format is None:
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
            chat = self.chat_format(turn.model, turn.request.cache_salt)
            opening = chat.next_opening(conversation, reply)
            cached = turn.prompt.tokens + tokens[:-1]
            shared = common_length(opening.tokens, cached)
            if shared < min(len(opening.tokens), len(cached)):
                self.engine.prewarm(
                    Request(
                        model=turn.model.id,
                        prompt=opening.tokens,
                        person=turn.request.person,
                        agent=turn.request.agent,
                        session=turn.request.session,
                        message_starts=opening.message_starts,
                        images=opening.images,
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


def _check_total(ask: Ask, prompt_tokens: int) -> None:
    if len(ask.sources) > 1 and prompt_tokens > MAX_PROMPT_TOKENS:
        most = f"{MAX_PROMPT_TOKENS:,} tokens in all prompts"
        raise ApiError(400, f"prompt: at most {most}, so send fewer at once", "prompt")
    each = 0 if ask.prompt_logprobs is None else ask.n * (1 + ask.prompt_logprobs)
    if prompt_tokens * each > MAX_SCORES:
        most = f"{MAX_SCORES:,} log-probabilities of prompts, with their alternatives"
        raise ApiError(400, f"echo: at most {most}, so ask for fewer at once", "echo")
