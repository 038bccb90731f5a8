"""What the APIs share. A dialect reads one request into an `Ask`, and writes its reply."""

import math
import time
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, Field, PrivateAttr

from mag.chat import Conversation, Message
from mag.chat.events import Reasoning
from mag.chat.infill import Gap
from mag.engine import ModelSpec, SamplingOptions, Token
from mag.engine.scheduling.validation import MAX_LOGPROBS, MAX_STOP_LENGTH, MAX_STOP_STRINGS
from mag.formats.tokenizer import valid_unicode
from mag.server.api.content import mapping
from mag.server.api.fields import Api, screened
from mag.server.api.output_format import OutputFormat, read_output_format
from mag.server.body import validate
from mag.server.errors import ApiError, Json, to_json
from mag.server.reply import Reply, Step, new_id

MAX_CHOICES = 128  # replies to one request: its prompts times `n`

_BAN = -100.0  # the least bias that OpenAI defines
_NO_THINKING = ("none", "minimal", "off", "disabled")  # as an effort
_VERBOSITY = {"low": "Keep your answers brief.", "high": "Give full and detailed answers."}
_KEEP_REASONING = {  # each family of templates has its own switch
    "preserve_thinking": True,
    "keep_past_thinking": True,
    "truncate_history_thinking": False,
}


def _biases(value: object) -> object:
    """llama.cpp also takes a list of pairs, and `false` to ban a token."""
    if isinstance(value, list) and all(isinstance(p, list) and len(p) == 2 for p in value):
        value = {str(token): bias for token, bias in value}
    if isinstance(value, dict):
        return {token: _BAN if bias is False else bias for token, bias in value.items()}
    return value


# llama.cpp and vLLM write -1 for "no limit" and for "any seed".
_Unset = BeforeValidator(lambda value: None if value == -1 else value)
_Budget = Annotated[Annotated[int, Field(ge=0)] | None, _Unset]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Share = Annotated[float, Field(ge=0, le=1)]
Alternatives = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
Strings = Annotated[list[str], Field(fail_fast=True)]  # or each wrong entry gets an error
Objects = Annotated[list[Json], Field(fail_fast=True)]
Source = Conversation | Gap | str | list[int]  # the last two are raw prompts


@dataclass(frozen=True)
class Ask:
    """A request in no API's terms."""

    model: str
    sources: tuple[Source, ...]  # only Completions has more than one
    stream: bool
    sampling: SamplingOptions
    max_tokens: int | None
    stop_strings: tuple[str, ...]
    logprobs: int | None
    session: str
    output: OutputFormat  # a conversation has it too
    stop_tokens: tuple[int, ...] = ()
    ignore_eos: bool = False
    add_bos: bool = True  # to a raw prompt's text, if the model takes one
    reuse_prefix: bool = True
    with_reasoning: bool = True
    n: int = 1  # replies to each source
    only_prefill: bool = False  # the reply is to have no tokens
    prompt_logprobs: int | None = None
    least_indent: int = 0  # this and the next are `LineLimits`
    line_seconds: float = 0.0
    context: tuple[int, ...] = ()  # the turns before a conversation, as tokens

    @property
    def source(self) -> Source:
        return self.sources[0]

    def sampling_for(self, ends: frozenset[int]) -> SamplingOptions:
        """With the options that depend on which tokens end this model's replies."""
        if not ends.issuperset(self.stop_tokens):
            listed = ", ".join(map(str, sorted(ends)))
            own = f"only the model's own ({listed}): use stop for other text"
            raise ApiError(400, f"stop_token_ids: {own}", "stop_token_ids")
        if not self.ignore_eos:
            return self.sampling
        barred = dict.fromkeys(ends.difference(self.stop_tokens), -math.inf)
        return replace(self.sampling, logit_bias={**self.sampling.logit_bias, **barred})


class _Thinking(BaseModel):
    type: str | None = None
    budget_tokens: _Budget = None


class _Reasoning(BaseModel):
    effort: str | None = None
    context: str | None = None
    enabled: bool | None = None  # this and the next two are OpenRouter's
    max_tokens: _Budget = None
    exclude: bool | None = None


class Fields(BaseModel):
    """Those that every API takes here, whether or not its own definition has them."""

    model: str = ""
    stream: bool = False
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    max_tokens: Annotated[int, Field(ge=-2)] | None = None  # below 0: until the context is full
    stop: str | Strings = ""
    stop_token_ids: Annotated[list[int], Field(fail_fast=True)] = []
    ignore_eos: bool = False
    add_special_tokens: bool = True
    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    top_p: _Share | None = None
    top_k: Annotated[int, Field(ge=-1, lt=1 << 31)] | None = None
    min_p: _Share | None = None
    repetition_penalty: Annotated[float, Field(gt=0, le=100)] | None = None
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    logit_bias: Annotated[
        dict[int, Annotated[float, Field(ge=_BAN, le=100)]], BeforeValidator(_biases)
    ] = {}
    seed: Annotated[Annotated[int, Field(ge=-(1 << 63), lt=1 << 64)] | None, _Unset] = None
    top_logprobs: Alternatives = 0
    prompt_cache_key: Any = None
    cache_prompt: bool = True
    cache_salt: str = ""
    chat_template_kwargs: dict[str, Any] = {}
    documents: Objects = []
    verbosity: Literal["low", "medium", "high"] | None = None
    enable_thinking: bool | None = None
    thinking: _Thinking = _Thinking()
    thinking_budget: _Budget = None
    reasoning: _Reasoning = _Reasoning()
    reasoning_effort: str | None = None
    include_reasoning: bool = True
    _output: OutputFormat = PrivateAttr()
    _given: dict[str, str] = PrivateAttr()

    @classmethod
    def read(cls, body: Json, api: Api) -> Self:
        honoured, given = screened(body, api)
        if verbosity := mapping(honoured.get("text")).get("verbosity"):
            honoured["verbosity"], given["verbosity"] = verbosity, "text.verbosity"
        fields = validate(cls, honoured, given)
        fields._output, fields._given = read_output_format(honoured), given
        return fields

    def ask(
        self,
        *sources: Source,
        logprobs: bool = False,
        session: str = "",
        may_only_prefill: bool = False,
    ) -> Ask:
        """`may_only_prefill`: the API takes a limit of 0 tokens."""
        if len(sources) * self.n > MAX_CHOICES:
            raise self._refusal("n", f"at most {MAX_CHOICES} replies, over all prompts")
        stops = [self.stop] if isinstance(self.stop, str) else self.stop
        if len(stops) > MAX_STOP_STRINGS or any(len(text) > MAX_STOP_LENGTH for text in stops):
            limit = f"{MAX_STOP_STRINGS} strings of {MAX_STOP_LENGTH} characters"
            raise self._refusal("stop", f"at most {limit}")
        if self.max_tokens == 0 and not may_only_prefill:
            raise self._refusal("max_tokens", "give at least 1, or -1 for no limit")
        sampling = SamplingOptions(
            temperature=self.temperature,
            top_k=None if self.top_k is None else max(self.top_k, 0),
            top_p=self.top_p,
            min_p=self.min_p,
            repetition_penalty=self.repetition_penalty,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            logit_bias=self.logit_bias,
            seed=self.seed,
        )
        return Ask(
            model=self.model,
            sources=sources,
            stream=self.stream,
            sampling=sampling,
            max_tokens=self.max_tokens if (self.max_tokens or 0) > 0 else None,
            stop_strings=tuple(valid_unicode(text) for text in stops if text),
            logprobs=self.top_logprobs if logprobs or self.top_logprobs else None,
            session=session or (key if isinstance(key := self.prompt_cache_key, str) else ""),
            output=self._output,
            stop_tokens=tuple(self.stop_token_ids),
            ignore_eos=self.ignore_eos,
            add_bos=self.add_special_tokens,
            # A salt asks that no other client can hit this prefix, which then holds as well.
            reuse_prefix=self.cache_prompt and not self.cache_salt,
            with_reasoning=self.include_reasoning and not self.reasoning.exclude,
            n=self.n,
            only_prefill=self.max_tokens == 0,
        )

    def conversation(self, history: list[Message], **options: Any) -> Conversation:
        """`options` are the conversation's further fields. `thinking` and `effort` are defaults."""
        output, reasoning = self._output, self.reasoning
        notes = [_VERBOSITY.get(self.verbosity or ""), output.description]
        leading = len(list(takewhile(lambda message: message.role == "system", history)))
        told = [Message("system", note) for note in notes if note]

        asked = self.reasoning_effort or reasoning.effort
        options["effort"] = asked or options.get("effort")
        switches = (  # the first that is set wins
            self.chat_template_kwargs.get("enable_thinking"),
            self.enable_thinking,
            self.thinking.type and self.thinking.type != "disabled",
            reasoning.enabled,
            asked and asked not in _NO_THINKING,
            options.get("thinking"),
        )
        options["thinking"] = next((one for one in switches if isinstance(one, bool)), None)
        budgets = (self.thinking.budget_tokens, self.thinking_budget, reasoning.max_tokens)

        variables: Json = {"documents": self.documents} if self.documents else {}
        if reasoning.context in ("all_turns", "current_turn"):
            keep = reasoning.context == "all_turns"
            variables |= {name: value == keep for name, value in _KEEP_REASONING.items()}
        return Conversation(
            messages=(*history[:leading], *told, *history[leading:]),
            schema=output.schema,
            grammar=output.grammar,
            thinking_budget=next((budget for budget in budgets if budget is not None), None),
            variables=variables | self.chat_template_kwargs,
            **options,
        )

    def _refusal(self, field: str, problem: str) -> ApiError:
        name = self._given[field]
        return ApiError(400, f"{name}: {problem}", name)


class Dialect(ABC):
    """The methods that return `str` give the parts of a stream."""

    ask: Ask
    stream_type = "text/event-stream; charset=utf-8"
    scores_stop_token = False

    @abstractmethod
    def __init__(self, body: Json) -> None:
        """Set `ask`, or raise `ApiError`."""

    def attach(self, model: ModelSpec, *replies: Reply) -> None:
        """`ask.n` replies for each source in turn. In most APIs, `reply` is the only one."""
        self.model, self.replies, self.reply = model, replies, replies[0]
        self.id, self.created = new_id(), int(time.time())
        self._scored: list[list[Token]] = [[] for _ in replies]
        for reply in () if self.ask.with_reasoning else replies:
            reply.hidden = (Reasoning,)

    def scored(self, tokens: list[Token], choice: int = 0) -> None:
        if self.ask.logprobs is not None:
            stops = () if self.scores_stop_token else self.model.tokenizer.stop_ids
            self._scored[choice] += [token for token in tokens if token.id not in stops]

    def take_scored(self, choice: int = 0) -> list[Token]:
        """The tokens whose log-probabilities have not been sent yet."""
        tokens, self._scored[choice] = self._scored[choice], []
        return tokens

    def unfinished(self) -> Reply:
        """A reply that `keep_alive` may speak for."""
        return next((reply for reply in self.replies if not reply.finish), self.reply)

    @abstractmethod
    def opening(self) -> str: ...

    @abstractmethod
    def keep_alive(self) -> str:
        """A real event that says nothing. Some clients do not count comments as signs of life."""

    @abstractmethod
    def step(self, step: Step) -> str: ...

    def ended(self, reply: Reply) -> str:
        """One reply has ended well. Others may go on, and `closing` follows the last."""
        return ""

    @abstractmethod
    def closing(self) -> str: ...

    @abstractmethod
    def failure(self, error: ApiError) -> str: ...

    @abstractmethod
    def whole(self) -> Json | list[Json]:
        """The reply when it is not streamed."""


def data(value: Json) -> str:
    return f"data: {to_json(value)}\n\n"


def event(kind: str, **fields: object) -> str:
    return f"event: {kind}\n{data({'type': kind, **fields})}"
