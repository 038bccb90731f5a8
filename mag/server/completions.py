"""OpenAI's Completions: a raw prompt, as text or as token ids."""

from typing import Any, Literal

from mag.server.body import validate
from mag.server.chat_completions import (
    DONE,
    FINISH_REASONS,
    Alternatives,
    OpenAiFields,
    finite,
    usage,
)
from mag.server.dialect import Dialect, data
from mag.server.errors import ApiError, Json
from mag.server.reply import Step

_DEFAULT_TOKENS = 16  # as the API defines it


class _Fields(OpenAiFields):
    prompt: Any
    logprobs: Alternatives | None = None
    echo: Literal[False] = False
    suffix: Literal[""] = ""
    best_of: Literal[1] = 1


class Completions(Dialect):
    def __init__(self, body: Json) -> None:
        fields = validate(_Fields, body)
        prompt = fields.prompt
        if isinstance(prompt, list) and len(prompt) == 1 and isinstance(prompt[0], str | list):
            prompt = prompt[0]
        ids = isinstance(prompt, list) and all(type(token) is int for token in prompt)
        if not prompt or not (ids or isinstance(prompt, str)):
            raise ApiError(400, "prompt: give one text or one list of token ids", "prompt")
        self._with_usage = bool(fields.stream_options.get("include_usage"))
        self._offset = len(prompt) if isinstance(prompt, str) else 0
        limit = fields.max_tokens or _DEFAULT_TOKENS
        self.ask = fields.ask(prompt, limit, stop=fields.stop, logprobs=fields.logprobs)

    def opening(self) -> str:
        return ""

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
        return self._completion(self.reply.text("text"), finish) | {"usage": usage(self.reply)}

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
