"""OpenAI's Completions: raw prompts, as text or as token ids, or code around a gap."""

import codecs
from dataclasses import replace
from typing import Any

from pydantic import Field

from mag.chat.infill import Gap
from mag.engine import ModelSpec, Token
from mag.formats.tokenizer import Tokenizer
from mag.server.api.chat_completions import DONE, FINISH_REASONS, usage
from mag.server.api.dialect import MAX_CHOICES, Alternatives, Dialect, Fields, Source, data
from mag.server.api.fields import Api
from mag.server.api.logprobs import completion_logprobs
from mag.server.errors import ApiError, Json
from mag.server.reply import Reply, Step

_DEFAULT_TOKENS = 16  # as the API defines it


class _Fields(Fields):
    prompt: Any
    suffix: str = ""
    logprobs: Alternatives | None = None
    echo: bool = False
    stream_options: Json = Field(default_factory=dict)


class Completions(Dialect):
    """One request to `/v1/completions`."""

    def __init__(self, body: Json) -> None:
        fields = _Fields.read(body, Api.COMPLETIONS)
        self._prompts = _prompts(fields.prompt, may_be_empty=bool(fields.suffix))
        self._with_usage = bool(fields.stream_options.get("include_usage"))
        self._echo = fields.echo
        if fields.max_tokens is None:
            fields.max_tokens = _DEFAULT_TOKENS
        fields.top_logprobs = fields.logprobs or fields.top_logprobs
        sources = self._gaps(fields.suffix) if fields.suffix else self._prompts
        ask = fields.ask(*sources, logprobs=fields.logprobs is not None, may_only_prefill=True)
        self.ask = replace(ask, prompt_logprobs=ask.logprobs) if fields.echo else ask

    def attach(self, model: ModelSpec, *replies: Reply) -> None:
        super().attach(model, *replies)
        self._unechoed = {reply.choice for reply in replies if self._echo}
        self._offsets: dict[int, _Offsets] = {}  # of each reply's own tokens
        # Harnesses score a prompt by dropping the last entry, so an end token must have one too.
        self.scores_stop_token = self._echo

    def opening(self) -> str:
        return "".join(self._chunk(reply, "") for reply in self.replies if self._may_echo(reply))

    def keep_alive(self) -> str:
        return self._chunk(self.unfinished(), "")

    def step(self, step: Step) -> str:
        return self._chunk(self.replies[step.choice], step.text) if step.text else ""

    def ended(self, reply: Reply) -> str:
        return self._chunk(reply, "", FINISH_REASONS[reply.finish or "stop"])

    def closing(self) -> str:
        counts = self._completion([]) | {"usage": usage(self)}
        return (data(counts) if self._with_usage else "") + DONE

    def failure(self, error: ApiError) -> str:
        return data(error.for_openai()) + DONE

    def whole(self) -> Json:
        choices = [
            self._choice(reply, reply.text("text"), FINISH_REASONS[reply.finish or "stop"])
            for reply in self.replies
        ]
        return self._completion(choices) | {"usage": usage(self)}

    def _gaps(self, suffix: str) -> list[Source]:
        if self._echo:
            raise ApiError(400, "echo: a prompt with a suffix cannot be repeated", "echo")
        texts = [prompt for prompt in self._prompts if isinstance(prompt, str)]
        if len(texts) < len(self._prompts):
            raise ApiError(400, "suffix: the prompt before it must be text", "suffix")
        return [Gap(text, suffix) for text in texts]

    def _chunk(self, reply: Reply, text: str, finish: str | None = None) -> str:
        return data(self._completion([self._choice(reply, text, finish)]))

    def _completion(self, choices: list[Json]) -> Json:
        return {
            "id": f"cmpl-{self.id}",
            "object": "text_completion",
            "created": self.created,
            "model": self.model.id,
            "choices": choices,
        }

    def _may_echo(self, reply: Reply) -> bool:
        return reply.choice in self._unechoed and not reply.awaits_scores

    def _choice(self, reply: Reply, text: str, finish: str | None) -> Json:
        """With the prompt in front, the first time that it can be."""
        echoing = self._may_echo(reply)
        if echoing:
            self._unechoed.remove(reply.choice)
            text = self._prompt_text(reply) + text
        logprobs = None if self.ask.logprobs is None else self._logprobs(reply, echoing)
        return {"index": reply.choice, "text": text, "logprobs": logprobs, "finish_reason": finish}

    def _prompt_text(self, reply: Reply) -> str:
        prompt = self._prompts[reply.choice // self.ask.n]
        if isinstance(prompt, str):
            return prompt
        return self.model.tokenizer.decode(prompt) if self._echo else ""

    def _logprobs(self, reply: Reply, echoing: bool) -> Json:
        tokenizer, tokens = self.model.tokenizer, self.take_scored(reply.choice)
        if reply.choice not in self._offsets:
            self._offsets[reply.choice] = _Offsets(tokenizer, len(self._prompt_text(reply)))
        offsets = self._offsets[reply.choice].of(tokens)
        if echoing and reply.scores:
            prompt = reply.scores.tokens
            offsets[:0] = _prompt_offsets(prompt, self._prompt_text(reply), tokenizer)
            tokens[:0] = prompt
        logprobs = completion_logprobs(tokens, tokenizer)
        if echoing:  # nothing comes before the first token to predict it
            logprobs["token_logprobs"][0] = logprobs["top_logprobs"][0] = None
        return logprobs | {"text_offset": offsets}


class _Offsets:
    """Where tokens begin in their text, in characters. The bytes of one share its place."""

    def __init__(self, tokenizer: Tokenizer, start: int) -> None:
        self._tokenizer, self._at = tokenizer, start
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def of(self, tokens: list[Token]) -> list[int]:
        offsets = []
        for token in tokens:
            offsets.append(self._at)
            self._at += len(self._decoder.decode(self._tokenizer.token_bytes(token.id)))
        return offsets


def _prompt_offsets(tokens: list[Token], text: str, tokenizer: Tokenizer) -> list[int]:
    """What tokenizing put before the text, such as BOS or a space, has no width in it."""
    spelt = tokenizer.decode(token.id for token in tokens)
    added = spelt.find(text[:32]) if not spelt.endswith(text) else len(spelt) - len(text)
    return [min(max(at, 0), len(text)) for at in _Offsets(tokenizer, -max(added, 0)).of(tokens)]


def _prompts(given: object, *, may_be_empty: bool) -> list[str | list[int]]:
    several = isinstance(given, list) and bool(given) and type(given[0]) is not int
    prompts: list[Any] = given if several and isinstance(given, list) else [given]
    if len(prompts) > MAX_CHOICES:
        raise ApiError(400, f"prompt: at most {MAX_CHOICES} prompts", "prompt")
    for prompt in prompts:
        ids = isinstance(prompt, list) and all(type(token) is int for token in prompt)
        if not (ids or isinstance(prompt, str)) or not (prompt or may_be_empty):
            problem = "give a text, a list of token ids, or a list of those, and none that is empty"
            raise ApiError(400, f"prompt: {problem}", "prompt")
    return prompts
