"""What the APIs share. A dialect reads one request into an `Ask`, and writes its reply."""

import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import BaseModel, Field

from mag.chat import Conversation
from mag.engine import SamplingOptions, ServedModel, Token
from mag.engine.intake import MAX_STOP_LENGTH, MAX_STOP_STRINGS
from mag.formats.tokenizer import valid_unicode
from mag.server.errors import ApiError, Json, to_json
from mag.server.reply import Reply, Step, new_id

Count = Annotated[int, Field(ge=1)]
Budget = Annotated[int, Field(ge=0)]
Strings = Annotated[list[str], Field(fail_fast=True)]  # or each wrong entry gets an error
Objects = Annotated[list[Json], Field(fail_fast=True)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Share = Annotated[float, Field(ge=0, le=1)]


@dataclass(frozen=True)
class Ask:
    model: str
    source: Conversation | str | list[int]
    stream: bool
    sampling: SamplingOptions
    max_tokens: int | None
    stop_strings: tuple[str, ...]
    logprobs: int | None
    session: str


class Fields(BaseModel):
    """Those that every API takes here, whether or not its own definition has them."""

    model: str = ""
    stream: bool = False
    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    top_p: _Share | None = None
    top_k: Annotated[int, Field(ge=-1, lt=1 << 31)] | None = None
    min_p: _Share | None = None
    repetition_penalty: Annotated[float, Field(gt=0, le=100)] | None = None
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = {}
    seed: Annotated[int, Field(ge=-(1 << 63), lt=1 << 64)] | None = None
    prompt_cache_key: Any = None
    chat_template_kwargs: dict[str, Any] = {}
    thinking_budget: Budget | None = None

    def ask(
        self,
        source: Conversation | str | list[int],
        max_tokens: int | None,
        *,
        stop: str | Sequence[str] = (),
        logprobs: int | None = None,
        session: str = "",
    ) -> Ask:
        stops = [stop] if isinstance(stop, str) else stop
        if len(stops) > MAX_STOP_STRINGS or any(len(text) > MAX_STOP_LENGTH for text in stops):
            limit = f"{MAX_STOP_STRINGS} strings of {MAX_STOP_LENGTH} characters"
            raise ApiError(400, f"stop: at most {limit}", "stop")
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
        strings = tuple(valid_unicode(text) for text in stops if text)
        session = session or (key if isinstance(key := self.prompt_cache_key, str) else "")
        return Ask(
            self.model, source, self.stream, sampling, max_tokens, strings, logprobs, session
        )

    def thinking_options(self, effort: object, enabled: bool | None = None) -> Json:
        """A conversation's fields. The template's own switch wins, then the API's, then effort."""
        effort = effort if isinstance(effort, str) else None
        switch = self.chat_template_kwargs.get("enable_thinking")
        if isinstance(switch, bool):
            enabled = switch
        elif enabled is None and effort:
            enabled = effort not in ("none", "minimal")
        return {
            "thinking": enabled,
            "effort": effort,
            "thinking_budget": self.thinking_budget,
            "variables": self.chat_template_kwargs,
        }


class Dialect(ABC):
    """The methods that return `str` give server-sent events."""

    ask: Ask

    @abstractmethod
    def __init__(self, body: Json) -> None:
        """Set `ask`, or raise `ApiError`."""

    def attach(self, model: ServedModel, reply: Reply) -> None:
        self.model, self.reply = model, reply
        self.id, self.created = new_id(), int(time.time())
        self._scored: list[Token] = []

    def scored(self, tokens: list[Token]) -> None:
        if self.ask.logprobs is not None:
            stops = self.model.tokenizer.stop_ids
            self._scored += [token for token in tokens if token.id not in stops]

    def take_scored(self) -> list[Token]:
        """The tokens whose log-probabilities have not been sent yet."""
        tokens, self._scored = self._scored, []
        return tokens

    @abstractmethod
    def opening(self) -> str: ...

    @abstractmethod
    def keep_alive(self) -> str:
        """A real event that says nothing. Some clients do not count comments as signs of life."""

    @abstractmethod
    def step(self, step: Step) -> str: ...

    @abstractmethod
    def closing(self) -> str: ...

    @abstractmethod
    def failure(self, error: ApiError) -> str: ...

    @abstractmethod
    def whole(self) -> Json:
        """The reply when it is not streamed."""


def data(value: Json) -> str:
    return f"data: {to_json(value)}\n\n"


def event(kind: str, **fields: object) -> str:
    return f"event: {kind}\n{data({'type': kind, **fields})}"
