"""What goes into the engine, and what comes out."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, NamedTuple, Protocol

import numpy as np
import numpy.typing as npt

from mag.engine.detokenizer import StopFinder
from mag.engine.person import Person
from mag.engine.status.preview import Markers
from mag.errors import MagError

if TYPE_CHECKING:
    from PIL.Image import Image

    from mag.models.vision import Size, VisionEncoder

FinishReason = Literal["stop", "stop_string", "length", "cancelled", "error"]


@dataclass(frozen=True)
class SamplingOptions:
    """How tokens are sampled. `None` means the model's own default; no seed, a random one."""

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None


class Constraint(Protocol):
    """Limits what may be sampled. Called on the engine's thread, once a token."""

    def mask(self) -> npt.NDArray[np.int32] | None:
        """Bit `token % 32` of word `token // 32` allows a token; missing words allow none."""

    def accept(self, token: int) -> None: ...

    def masks_along(self, draft: Sequence[int]) -> list[npt.NDArray[np.int32] | None]:
        """`mask` now and after each token of a draft, up to the first that it would not allow."""

    def forced(self) -> list[int]:
        """The next tokens, as far as there is no choice."""


class TextLimit(Protocol):
    """Ends a reply by its text, as `length`. Called on the engine's thread, once a token."""

    reached: bool

    def push(self, text: str) -> str:
        """As much of the reply's next text as lies before the limit."""


@dataclass(frozen=True)
class PromptImage:
    """An image of a prompt. It is decoded again only if the cache lacks it."""

    digest: bytes  # of its pixels
    size: Size
    open: Callable[[], Image]  # in RGB. It is called off the engine's thread
    runs: tuple[tuple[int, int], ...] = ()  # of tokens that its embeddings replace: start and count

    @property
    def start(self) -> int:
        return self.runs[0][0]

    @property
    def end(self) -> int:
        return sum(self.runs[-1])


class PromptImages(NamedTuple):
    """A prompt's images in order, and the encoder that laid their tokens out."""

    encoder: VisionEncoder
    images: tuple[PromptImage, ...]


class MessageDigest(NamedTuple):
    """Enough of a message to tell whether it has changed."""

    role: str
    digest: int


@dataclass(frozen=True)
class PromptOutline:
    """What a chat prompt was made of, without its text. It names the place of a cache miss."""

    system: int | None  # a digest of the leading system messages, if there are any
    tools: int
    messages: tuple[MessageDigest, ...]  # the others
    first_question: int | None = None  # where the template's first turn of the user begins
    reply_starts: frozenset[int] = frozenset()  # where its turns of the assistant do

    @property
    def has_replies(self) -> bool:
        return any(message.role == "assistant" for message in self.messages)


@dataclass(frozen=True)
class Request:
    """A prompt as tokens, and how to continue it."""

    model: str  # a `ModelSpec.id`
    prompt: Sequence[int]
    max_tokens: int | None = None  # clamped to the room left in the context
    sampling: SamplingOptions = field(default_factory=SamplingOptions)
    stop_strings: tuple[str, ...] = ()
    stop_finder: StopFinder | None = None  # looks for `stop_strings` where only some text counts
    constraint: Constraint | None = None
    rules: object = None  # from which another replica makes those two again
    logprobs: int | None = None  # the number of alternatives to report with each token
    person: Person = field(default_factory=Person)
    agent: str = ""
    session: str = ""  # requests with the same agent and session are turns of one conversation
    message_starts: tuple[int, ...] = ()  # where each message begins, the reply's header last
    outline: PromptOutline | None = None
    resume_points: tuple[int, ...] = ()  # prompt lengths at which a later prompt may branch off
    markers: Markers = field(default_factory=Markers)  # only for labels in the snapshot
    cache_salt: str = ""  # prefixes and drafts are shared only between requests with the same one
    identity: str | None = None  # of the checkpoint whose tokenizer made `prompt`, if that matters
    reuse_prefix: bool = True  # False: take nothing from the cache and leave nothing in it
    prompt_logprobs: int | None = None  # like `logprobs`; such a prompt is computed, cached or not
    stop_tokens: frozenset[int] = frozenset()  # that end the reply, beside the model's own
    text_limit: TextLimit | None = None
    images: PromptImages | None = None
    feed_seed: int | None = None  # for benchmarks: sample, but feed random tokens and never stop


@dataclass(frozen=True)
class Usage:
    """A request's counts of tokens."""

    prompt_tokens: int
    cached_tokens: int
    output_tokens: int  # a stop token counts


@dataclass(frozen=True)
class Started:
    """The request has left the queue."""

    cached_tokens: int


@dataclass(frozen=True)
class Token:
    """A sampled token.

    `text` has only whole characters and no part of a stop string, so it may lag or be empty.
    Control tokens come as their text, except the one that ends the reply.
    """

    id: int
    text: str
    logprob: float | None = None
    alternatives: tuple[tuple[int, float], ...] = ()


@dataclass(frozen=True)
class Scored:
    """The prompt's next tokens with their log-probabilities, for `Request.prompt_logprobs`.

    Each token but the first comes once, in order and without text, before any sampled token.
    """

    tokens: Sequence[Token]


@dataclass(frozen=True)
class Finished:
    """The last event of every request."""

    reason: FinishReason
    usage: Usage
    text: str = ""  # what was still held back
    stop_string: str | None = None
    error: str | None = None
    refusal: MagError | None = None  # the error itself, where its kind tells a client what to do
    queue_seconds: float = 0.0  # these four add up to the time from submission to the end
    load_seconds: float = 0.0
    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0


Event = Started | Scored | Token | Finished
Sink = Callable[[Sequence[Event]], None]  # called on the engine's thread, and must not block
