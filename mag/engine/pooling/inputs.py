"""Texts to the tokens that an embedding model or a reranker reads. It runs on the caller's thread.

Users' text is always plain: the special tokens around it are the model's own.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from mag.engine.errors import InputTooLongError, InvalidRequestError
from mag.engine.spec import ModelSpec
from mag.errors import MagError
from mag.formats.files import quoted
from mag.formats.tokenizer import Tokenizer
from mag.kernels.ir.ops.packed_inputs import packed
from mag.models.pooling import recipe

MAX_INPUTS = 2048  # of one request
MAX_TOKENS = 1 << 20  # likewise
_AT_ONCE = 128  # texts, between two looks at the limits
_UNSETTLED = 64  # last tokens of a text's beginning, which its rest might change
_LETTERS = 8  # that are tried first for each token that is wanted

Packed = npt.NDArray[np.int32]


@dataclass(frozen=True)
class _Frame:
    """The special tokens before, between and after an input's texts."""

    runs: tuple[list[int], ...]  # one more than the texts
    second_from: int = 0  # if not 0, type 1 begins so many tokens after the first text's

    @classmethod
    def of(cls, tokenizer: Tokenizer, texts: int) -> _Frame:
        """As the tokenizer frames a probe."""
        probe = tokenizer.backend.encode("a", "a" if texts == 2 else None)
        runs: list[list[int]] = [[]]
        for i, (token, added) in enumerate(zip(probe.ids, probe.special_tokens_mask, strict=True)):
            if added:
                runs[-1].append(token)
            elif not i or probe.special_tokens_mask[i - 1]:
                runs.append([])
        if len(runs) != texts + 1:
            raise MagError("the model's tokenizer has no special token to part a pair of texts")
        own = [i for i, added in enumerate(probe.special_tokens_mask) if not added]
        first = [i for i in own if not probe.type_ids[i]]
        return cls(tuple(runs), probe.type_ids.index(1) - first[-1] if first != own else 0)

    @property
    def size(self) -> int:
        return sum(map(len, self.runs))

    def around(self, *texts: list[int]) -> list[int]:
        tokens = list(self.runs[0])
        for text, run in zip(texts, self.runs[1:], strict=True):
            tokens += text + run
        if not tokens:
            raise InvalidRequestError("an input is empty")
        first = len(self.runs[0]) + len(texts[0]) + self.second_from - 1
        types = [0] * first + [1] * (len(tokens) - first) if self.second_from else []
        return packed(tokens, types)


def embedding_inputs(
    model: ModelSpec,
    inputs: Sequence[str] | Sequence[Sequence[int]],
    *,
    truncate: bool | int = False,
    prompt_name: str | None = None,
) -> list[Packed]:
    """Texts get the model's prompt and special tokens. Lists of tokens are taken as they are.

    `truncate` cuts an input to the model's limit, or to so many tokens.
    """
    _check_count(inputs, "input")
    limit, prompt = _limit(model, truncate), _prompt(model, prompt_name)
    if not isinstance(inputs[0], str):
        lists = (_given(model, each, n, limit, truncate) for n, each in enumerate(inputs))
        return _within_total(lists)
    frame = _Frame.of(model.tokenizer, 1)
    room = _room(limit, frame)

    def framed() -> Iterator[list[int]]:
        for n, tokens in enumerate(_tokenised(model, [f"{prompt}{i}" for i in inputs], room)):
            if len(tokens) > room and not truncate:
                raise InputTooLongError(f"input {n}", model.id, limit)
            yield frame.around(tokens[:room])

    return _within_total(framed())


def reranking_inputs(
    model: ModelSpec,
    query: str,
    documents: Sequence[str],
    *,
    truncate: bool | int = False,
    document_tokens: int | None = None,
    instruction: str | None = None,
) -> list[Packed]:
    """A pair for each document. `document_tokens` cuts each to so many, whatever `truncate` is."""
    _check_count(documents, "document")
    assert model.pooling
    limit, tokenizer = _limit(model, truncate), model.tokenizer
    if model.pooling.judges:
        edges = recipe.JUDGE_OPENING, recipe.JUDGE_CLOSING
        frame = _Frame(tuple(tokenizer.encode(edge, special=True) for edge in edges))
        instruction = instruction or model.pooling.default_prompt or recipe.JUDGE_INSTRUCTION
        lead = recipe.JUDGE_BODY.format(instruction=instruction, query=query, document="")
        # No token spans the colon and the space after it, so a document is tokenised by itself.
        query, documents = lead.removesuffix(" "), [f" {each}" for each in documents]
    elif instruction is not None:
        raise InvalidRequestError(f"{model.id} takes no instruction")
    else:
        frame, query = _Frame.of(tokenizer, 2), model.pooling.default_prompt + query
    room, judges = _room(limit, frame), model.pooling.judges
    (asked,) = _tokenised(model, [query], room)
    if len(asked) >= room and judges:
        raise InvalidRequestError(f"the query leaves no room in the {limit} tokens of {model.id}")

    def framed() -> Iterator[list[int]]:
        for n, tokens in enumerate(_tokenised(model, documents, room)):
            document = tokens[:document_tokens]
            if len(asked) + len(document) > room and not truncate:
                raise InputTooLongError(f"the query with document {n}", model.id, limit)
            if judges:
                yield frame.around((asked + document)[:room])
            else:
                yield frame.around(*_longest_first(asked, document, room))

    return _within_total(framed())


def _check_count(inputs: Sequence[object], word: str) -> None:
    if not 0 < len(inputs) <= MAX_INPUTS:
        raise InvalidRequestError(f"a request takes 1 to {MAX_INPUTS} {word}s, not {len(inputs)}")


def _limit(model: ModelSpec, truncate: bool | int) -> int:
    return model.context if isinstance(truncate, bool) else min(truncate, model.context)


def _room(limit: int, frame: _Frame) -> int:
    if limit <= frame.size:
        raise InvalidRequestError(f"{limit} tokens leave no room beside {frame.size} special ones")
    return limit - frame.size


def _prompt(model: ModelSpec, name: str | None) -> str:
    assert model.pooling
    prompts = model.pooling.prompts
    if name is not None and name not in prompts:
        known = ", ".join(map(quoted, prompts)) or "none"
        raise InvalidRequestError(f"{model.id} has no prompt {quoted(name)}: it has {known}")
    prompt = model.pooling.default_prompt if name is None else prompts[name]
    if prompt and not model.pooling.pools_prompt:
        raise InvalidRequestError(
            f"{model.id} sets include_prompt to false, which is not supported"
        )
    return prompt


def _tokenised(model: ModelSpec, texts: Sequence[str], room: int) -> Iterator[list[int]]:
    """A text that has far more than `room` tokens is read only until that is certain."""
    assert model.pooling
    lower, enough = model.pooling.lower_case, room + _UNSETTLED

    def encoded(some: Sequence[str], letters: int) -> list[list[int]]:
        starts = [text[:letters].lower() if lower else text[:letters] for text in some]
        return model.tokenizer.encode_plain(starts)

    for first in range(0, len(texts), _AT_ONCE):
        some = texts[first : first + _AT_ONCE]
        for text, start in zip(some, encoded(some, _LETTERS * enough), strict=True):
            tokens, letters = start, _LETTERS * enough
            while len(tokens) <= enough and letters < len(text):
                letters *= 4
                (tokens,) = encoded([text], letters)
            yield tokens


def _given(
    model: ModelSpec, tokens: Sequence[object], number: int, limit: int, truncate: bool | int
) -> list[int]:
    if len(tokens) > limit and not truncate:
        raise InputTooLongError(f"input {number}", model.id, limit)
    size = model.checkpoint.config.integer("vocab_size")
    kept = [token for token in tokens[:limit] if type(token) is int and 0 <= token < size]
    if not kept or len(kept) < min(len(tokens), limit):
        raise InvalidRequestError(f"input {number} must be token ids from 0 to {size - 1}")
    return packed(kept)


def _longest_first(a: list[int], b: list[int], room: int) -> tuple[list[int], list[int]]:
    """The shorter text keeps up to half of the room, and the longer one gets the rest."""
    shorter = min(len(a), len(b), room // 2)
    if len(a) <= len(b):
        return a[:shorter], b[: room - shorter]
    return a[: room - shorter], b[:shorter]


def _within_total(inputs: Iterable[list[int]]) -> list[Packed]:
    arrays, total = [], 0
    for words in inputs:
        if (total := total + len(words)) > MAX_TOKENS:
            raise InvalidRequestError(f"a request takes at most {MAX_TOKENS:,} tokens: split it")
        arrays.append(np.array(words, np.int32))
    return arrays
