"""The parts of a request that follow its reply token by token, in a form that can be pickled.

A constraint or a parser holds native state, so another process builds its own from these.
"""

from __future__ import annotations

import contextlib
import threading
from dataclasses import dataclass, replace
from functools import cached_property

from mag.chat import ChatFormat, Conversation, RenderedPrompt
from mag.chat.conversation import Schema, TextGrammar
from mag.chat.structured_output.constraint import raw_constraint
from mag.chat.structured_output.grammars import Grammars
from mag.engine import ModelSpec, Request
from mag.engine.request import PromptImage, PromptImages
from mag.errors import MagError
from mag.models.vision import VisionEncoder, find_encoder


@dataclass(frozen=True)
class ChatRules:
    """Of a chat's reply."""

    conversation: Conversation  # without its messages
    thinking: bool  # the prompt ends inside an open thinking block

    @classmethod
    def of(cls, conversation: Conversation, prompt: RenderedPrompt) -> ChatRules:
        return cls(replace(conversation, messages=(), images={}), prompt.thinking)

    def applied(self, request: Request, chat: ChatFormat) -> Request:
        """The engine gets a parser of its own, so that it stops at the very token."""
        conversation, stops = self.conversation, request.stop_strings
        prompt = RenderedPrompt([], thinking=self.thinking)
        return replace(
            request,
            rules=self,
            constraint=chat.constraint(conversation, prompt),
            stop_finder=chat.parser(conversation, prompt, stops).find_stop if stops else None,
        )


@dataclass(frozen=True)
class RawRules:
    """Of a raw prompt's reply."""

    wanted: Schema | TextGrammar

    def applied(self, request: Request, grammars: Grammars) -> Request:
        return replace(request, rules=self, constraint=raw_constraint(grammars, self.wanted))


def can_travel(request: Request) -> bool:
    return request.rules is not None or not (request.constraint or request.stop_finder)


@dataclass(frozen=True)
class PackedRequest:
    """A request on its way to another process."""

    request: Request
    images: tuple[PromptImage, ...]

    @classmethod
    def of(cls, request: Request) -> PackedRequest:
        bare = replace(request, constraint=None, stop_finder=None, images=None)
        return cls(bare, request.images.images if request.images else ())


class Unpacker:
    """Makes one model's requests whole again. Any thread may use it."""

    def __init__(self, model: ModelSpec) -> None:
        self._model, self._lock = model, threading.Lock()

    def unpack(self, packed: PackedRequest) -> Request:
        request = packed.request
        if packed.images:
            with self._lock:
                request = replace(request, images=PromptImages(self._encoder, packed.images))
        if isinstance(request.rules, ChatRules):
            return request.rules.applied(request, self._chat)
        if isinstance(request.rules, RawRules):
            return request.rules.applied(request, self._grammars)
        return request

    def warm_up(self) -> None:
        """Index the vocabulary, or the first request with tools would wait for that."""
        with contextlib.suppress(MagError):  # as of a model with no template
            _ = self._chat.grammars.vocabulary

    @cached_property
    def _chat(self) -> ChatFormat:
        return ChatFormat(self._model.tokenizer)

    @cached_property
    def _grammars(self) -> Grammars:
        return Grammars(self._model.tokenizer)

    @cached_property
    def _encoder(self) -> VisionEncoder:
        return find_encoder(self._model.checkpoint, self._model.graph)
