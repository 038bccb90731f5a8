"""The caller's side of a sequence: its tokens as text, and the events that it owes."""

from __future__ import annotations

from mag.engine.detokenizer import Detokenizer
from mag.engine.request import Event, Finished, FinishReason, Request, Sink, Started, Token, Usage
from mag.engine.scheduling.timings import TimeSplit
from mag.engine.spec import ModelSpec
from mag.engine.status.preview import OutputPreview
from mag.errors import MagError

Alternatives = tuple[tuple[int, float], ...]  # tokens with their log-probabilities


class OutputProcessor:
    """Turns sampled tokens into events, and finds the stop token or string that ends a reply."""

    def __init__(self, request: Request, model: ModelSpec, sink: Sink | None) -> None:
        self.sink = sink
        self.events: list[Event] = []  # not yet delivered
        self.preview = OutputPreview(request.markers)
        self.cached_tokens: int | None = None  # known once it has been admitted
        self.finish_reason: FinishReason | None = None
        self._tokenizer = model.tokenizer
        endless = request.feed_seed is not None
        self.stops = frozenset() if endless else self._tokenizer.stop_ids | request.stop_tokens
        self._limit = request.text_limit
        self._text = (
            Detokenizer() if endless else Detokenizer(request.stop_strings, request.stop_finder)
        )

    @property
    def cut(self) -> bool:
        """Whether the request's `text_limit` has ended the reply."""
        return bool(self._limit and self._limit.reached)

    def start(self, cached: int) -> None:
        """A sequence that is preempted and resumed starts only once."""
        if self.cached_tokens is None:
            self.cached_tokens = cached
            self.events.append(Started(cached))

    def add(
        self, token: int, logprob: float | None, alternatives: Alternatives
    ) -> FinishReason | None:
        if token in self.stops:
            self.events.append(Token(token, "", logprob, alternatives))
            return "stop"
        padding = token >= self._tokenizer.vocab_size
        text = self._text.push(b"" if padding else self._tokenizer.token_bytes(token))
        text = self._within_limit(text)
        self.events.append(Token(token, text, logprob, alternatives))
        self.preview.add(text)
        if self.cut:
            return "length"
        return None if self._text.stopped_by is None else "stop_string"

    def finish(
        self,
        reason: FinishReason,
        error: MagError | str | None,
        usage: Usage,
        seconds: TimeSplit,
    ) -> None:
        self.finish_reason, text = reason, self._within_limit(self._text.flush())
        self.preview.add(text)
        message = None if error is None else str(error)
        refusal = error if isinstance(error, MagError) else None
        self.events.append(
            Finished(reason, usage, text, self._text.stopped_by, message, refusal, *seconds)
        )

    def _within_limit(self, text: str) -> str:
        return self._limit.push(text) if self._limit else text
