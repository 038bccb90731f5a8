"""llama.cpp's `/infill`, which llama.vim and llama.vscode ask for code at the cursor."""

from dataclasses import replace
from typing import Annotated, Any

from pydantic import BaseModel, Field

from mag.chat.infill import Gap, Snippet
from mag.engine import SamplingOptions, Token
from mag.server.api.dialect import Dialect, Fields, Strings, data
from mag.server.api.fields import Api
from mag.server.api.logprobs import token_logprobs
from mag.server.errors import ApiError, Json
from mag.server.reply import Reply, Step

MAX_SNIPPETS, MAX_RESPONSE_FIELDS = 1024, 64
_Path = Annotated[str, Field(max_length=256)]  # of a field of the reply

_SAMPLERS: dict[str, Json] = {  # in mag's order, each with the options that turn it off
    "penalties": {"repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0},
    "temperature": {"temperature": 1.0},
    "top_k": {"top_k": 0},
    "top_p": {"top_p": 1.0},
    "min_p": {"min_p": 0.0},
}
_STOP_TYPES = {"stop": "eos", "stop_string": "word", "length": "limit"}


class _Snippet(BaseModel):
    text: str
    filename: str = ""


class _Fields(Fields):
    input_prefix: str
    input_suffix: str
    input_extra: Annotated[list[_Snippet], Field(max_length=MAX_SNIPPETS, fail_fast=True)] = Field(
        default_factory=list
    )
    prompt: str = ""  # the cursor's line, up to the cursor
    n_indent: int = 0
    t_max_predict_ms: Annotated[float, Field(le=1e18)] = 0
    samplers: Strings | None = None
    response_fields: Annotated[list[_Path], Field(max_length=MAX_RESPONSE_FIELDS)] = Field(
        default_factory=list
    )


class Infill(Dialect):
    """One request to `/infill`."""

    def __init__(self, body: Json) -> None:
        fields = _Fields.read(body, Api.INFILL)
        snippets = tuple(Snippet(extra.filename, extra.text) for extra in fields.input_extra)
        gap = Gap(fields.input_prefix + fields.prompt, fields.input_suffix, snippets)
        ask = fields.ask(gap, may_only_prefill=True)
        self.ask = replace(
            ask,
            sampling=_with_samplers(ask.sampling, fields.samplers),
            least_indent=max(fields.n_indent, 0),
            line_seconds=max(fields.t_max_predict_ms, 0) / 1000,
        )
        self._paths = fields.response_fields

    def opening(self) -> str:
        return ""

    def keep_alive(self) -> str:
        return data(self._part(self.unfinished(), ""))

    def step(self, step: Step) -> str:
        return data(self._part(self.replies[step.choice], step.text)) if step.text else ""

    def ended(self, reply: Reply) -> str:
        return data(self._result(reply, ""))

    def closing(self) -> str:
        return ""

    def failure(self, error: ApiError) -> str:
        return data(error.for_openai())

    def whole(self) -> Json | list[Json]:
        results = [self._result(reply, reply.text("text")) for reply in self.replies]
        return results if len(results) > 1 else results[0]

    def _part(self, reply: Reply, text: str) -> Json:
        part: Json = {"index": reply.choice, "content": text, "stop": False}
        if tokens := self.take_scored(reply.choice):
            part["completion_probabilities"] = list(map(self._probabilities, tokens))
        return part

    def _probabilities(self, token: Token) -> Json:
        entry = token_logprobs(token, self.model.tokenizer)
        for other, (number, _) in zip(entry["top_logprobs"], token.alternatives, strict=True):
            other["id"] = number
        return {"id": token.id} | entry

    def _result(self, reply: Reply, text: str) -> Json:
        counts = reply.usage
        result = self._part(reply, text) | {
            "stop": True,
            "model": self.model.id,
            "stop_type": _STOP_TYPES[reply.finish or "stop"],
            "stopping_word": reply.stop_string if reply.finish == "stop_string" else "",
            "has_new_line": "\n" in reply.text("text"),
            "truncated": False,  # a prompt that is too long is refused
            "tokens_evaluated": counts.prompt_tokens,
            "tokens_predicted": counts.output_tokens,
            # As llama.cpp counts it: what is in the cache afterwards. `cache_n` is what was reused.
            "tokens_cached": (counts.prompt_tokens + max(counts.output_tokens - 1, 0))
            * self.ask.reuse_prefix,
            "generation_settings": {"n_ctx": self.model.context},
            "timings": {
                "cache_n": counts.cached_tokens,
                **_timing(
                    "prompt", counts.prompt_tokens - counts.cached_tokens, reply.prefill_seconds
                ),
                **_timing("predicted", counts.output_tokens, reply.decode_seconds),
            },
        }
        return _picked(result, self._paths) if self._paths else result


def _with_samplers(sampling: SamplingOptions, names: list[str] | None) -> SamplingOptions:
    """Those that a list leaves out are off. `infill` keeps only very likely tokens: here, one."""
    if names is None:
        return sampling
    chain = [name for name in names if name != "infill"]
    if chain != [name for name in _SAMPLERS if name in chain]:
        known = ", ".join([*_SAMPLERS, "infill"])
        raise ApiError(400, f"samplers: give any of {known}, in that order", "samplers")
    for name, off in _SAMPLERS.items():
        sampling = sampling if name in chain else replace(sampling, **off)
    return replace(sampling, temperature=0.0) if "infill" in names else sampling


def _timing(name: str, tokens: int, seconds: float) -> Json:
    return {
        f"{name}_n": tokens,
        f"{name}_ms": 1000 * seconds,
        f"{name}_per_token_ms": 1000 * seconds / tokens if tokens else 0.0,
        f"{name}_per_second": tokens / seconds if seconds else 0.0,
    }


def _picked(result: Json, paths: list[str]) -> Json:
    """Each value under its whole path, such as `timings/prompt_n`. Absent ones are left out."""
    picked = {}
    for path in paths:
        value: Any = result
        for key in path.split("/"):
            value = value.get(key) if isinstance(value, dict) else None
        if value is not None:
            picked[path] = value
    return picked
