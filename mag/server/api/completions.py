"""OpenAI's Completions: a raw prompt, as text or as token ids."""

from typing import Any

from pydantic import Field

from mag.server.api.chat_completions import DONE, FINISH_REASONS, usage
from mag.server.api.dialect import Alternatives, Dialect, Fields, data
from mag.server.api.fields import Api
from mag.server.api.logprobs import finite
from mag.server.errors import ApiError, Json
from mag.server.reply import Step

_DEFAULT_TOKENS = 16  # as the API defines it


class _Fields(Fields):
    prompt: Any
    logprobs: Alternatives | None = None
    echo: bool = False
    stream_options: Json = Field(default_factory=dict)


class Completions(Dialect):
    """One request to `/v1/completions`."""

    def __init__(self, body: Json) -> None:
        fields = _Fields.read(body, Api.COMPLETIONS)
        prompt = fields.prompt
        if isinstance(prompt, list) and len(prompt) == 1 and isinstance(prompt[0], str | list):
            prompt = prompt[0]
        ids = isinstance(prompt, list) and all(type(token) is int for token in prompt)
        if not prompt or not (ids or isinstance(prompt, str)):
            raise ApiError(400, "prompt: give one text or one list of token ids", "prompt")
        self._with_usage = bool(fields.stream_options.get("include_usage"))
        self._offset = len(prompt) if isinstance(prompt, str) else 0
        if fields.max_tokens is None:
            fields.max_tokens = _DEFAULT_TOKENS
        fields.top_logprobs = fields.logprobs or fields.top_logprobs
        self.ask = fields.ask(prompt, logprobs=fields.logprobs is not None)
        self._echo: str | list[int] = prompt if fields.echo else ""
        if fields.echo and self.ask.logprobs is not None:
            raise ApiError(400, "echo: mag has no log-probabilities for the prompt", "echo")

    def opening(self) -> str:
        return data(self._completion(self._echoed())) if self._echo else ""

    def keep_alive(self) -> str:
        return data(self._completion(""))

    def step(self, step: Step) -> str:
        return data(self._completion(step.text)) if step.text else ""

    def closing(self) -> str:
        last = self._completion("", FINISH_REASONS[self.reply.finish or "stop"])
        counts = last | {"choices": [], "usage": usage(self.reply)}
        return data(last) + (data(counts) if self._with_usage else "") + DONE

    def failure(self, error: ApiError) -> str:
        return data(error.for_openai()) + DONE

    def whole(self) -> Json:
        finish = FINISH_REASONS[self.reply.finish or "stop"]
        text = self._echoed() + self.reply.text("text")
        return self._completion(text, finish) | {"usage": usage(self.reply)}

    def _echoed(self) -> str:
        return (
            self._echo if isinstance(self._echo, str) else self.model.tokenizer.decode(self._echo)
        )

    def _completion(self, text: str, finish: str | None = None) -> Json:
        choice = {"index": 0, "text": text, "logprobs": self._logprobs(), "finish_reason": finish}
        return {
            "id": f"cmpl-{self.id}",
            "object": "text_completion",
            "created": self.created,
            "model": self.model.id,
            "choices": [choice],
        }

    def _logprobs(self) -> Json | None:
        if self.ask.logprobs is None:
            return None
        tokens, decode = self.take_scored(), self.model.tokenizer.decode
        texts = [decode([token.id]) for token in tokens]
        offsets = []
        for text in texts:
            offsets.append(self._offset)
            self._offset += len(text)
        return {
            "tokens": texts,
            "token_logprobs": [finite(token.logprob) for token in tokens],
            "top_logprobs": [
                {decode([other]): finite(logprob) for other, logprob in token.alternatives}
                for token in tokens
            ],
            "text_offset": offsets,
        }
