"""Checks a request and fills in its defaults, on the caller's thread."""

from __future__ import annotations

import math
import secrets
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from mag.engine.cache.units import Tokens
from mag.engine.errors import InvalidRequestError, ModelUnavailableError, PromptTooLongError
from mag.engine.request import Request, SamplingOptions
from mag.engine.spec import ModelSpec
from mag.kernels.ir.control import Sampling

MAX_STOP_STRINGS, MAX_STOP_LENGTH, MAX_LOGPROBS = 64, 1024, 20
_LARGEST = 1e4  # of a temperature, penalty or bias, so that float32 logits stay finite
_COLDEST = 1e-5  # below this a temperature means greedy, for the same reason

_FIELDS: dict[str, tuple[float, str, Callable[[float], bool]]] = {  # default and allowed values
    "temperature": (0.8, "between 0 and 10000", lambda x: 0 <= x <= _LARGEST),
    "top_k": (40, "a whole number", lambda x: isinstance(x, int) or x.is_integer()),
    "top_p": (0.95, "between 0 and 1", lambda x: 0 <= x <= 1),
    "min_p": (0.0, "between 0 and 1", lambda x: 0 <= x <= 1),
    "repetition_penalty": (1.0, "between 0.0001 and 10000", lambda x: 1e-4 <= x <= _LARGEST),
    "presence_penalty": (0.0, "between -10000 and 10000", lambda x: abs(x) <= _LARGEST),
    "frequency_penalty": (0.0, "between -10000 and 10000", lambda x: abs(x) <= _LARGEST),
}


def checked_prompt(request: Request, model: ModelSpec) -> Tokens:
    if request.identity not in (None, model.checkpoint.identity):
        raise ModelUnavailableError(f"the files of {model.id} have just changed: ask again")
    count = len(request.prompt)
    if count >= model.context:
        raise PromptTooLongError.past(count, model.context)
    if not count:
        raise InvalidRequestError("the prompt is empty")
    prompt = np.asarray(request.prompt)
    if prompt.dtype.kind not in "iu" or prompt.min() < 0 or prompt.max() >= model.vocabulary:
        raise InvalidRequestError(f"prompt tokens must be between 0 and {model.vocabulary - 1}")
    return prompt.astype(np.int32)


def check_limits(request: Request) -> None:
    if request.max_tokens is not None and request.max_tokens < 1:
        raise InvalidRequestError("max_tokens must be at least 1")
    for name in ("logprobs", "prompt_logprobs"):
        if not 0 <= (getattr(request, name) or 0) <= MAX_LOGPROBS:
            raise InvalidRequestError(f"{name} must be between 0 and {MAX_LOGPROBS}")
    if request.images and (request.prompt_logprobs is not None or request.feed_seed is not None):
        raise InvalidRequestError("a prompt with images can be neither scored nor a benchmark's")
    stops = request.stop_strings
    if len(stops) > MAX_STOP_STRINGS or any(len(stop) > MAX_STOP_LENGTH for stop in stops):
        raise InvalidRequestError(
            f"at most {MAX_STOP_STRINGS} stop strings of {MAX_STOP_LENGTH} characters are allowed"
        )


def resolved_sampling(
    asked: SamplingOptions,
    defaults: Mapping[str, Any],
    vocabulary: int,
    suppressed: Collection[int] = (),
) -> Sampling:
    """The request's value, else the model's own if it is sound, else mag's."""
    values: dict[str, Any] = {}
    for name, (usual, allowed, check) in _FIELDS.items():
        value, own = getattr(asked, name), defaults.get(name)
        if value is None:
            value = own if isinstance(own, int | float) and check(own) else usual
        elif not check(value):
            raise InvalidRequestError(f"{name} must be {allowed}, not {value}")
        values[name] = value
    values["top_k"] = max(0, min(int(values["top_k"]), vocabulary))  # clients send -1 for "all"
    if values["temperature"] < _COLDEST:
        values["temperature"] = 0.0
    bias = {}
    for token, amount in asked.logit_bias.items():
        if not 0 <= token < vocabulary or math.isnan(amount):
            raise InvalidRequestError(
                f"logit_bias takes tokens between 0 and {vocabulary - 1}, each with a number"
            )
        bias[token] = max(-_LARGEST, min(amount, _LARGEST))
    bias |= {token: -_LARGEST for token in suppressed if token < vocabulary}
    seed = secrets.randbits(64) if asked.seed is None else asked.seed
    return Sampling(**values, logit_bias=bias, seed=seed)
