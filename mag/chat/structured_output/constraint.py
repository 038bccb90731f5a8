"""Follows a reply token by token, and limits what may be sampled only where something must hold.

Reasoning and prose are free, so they cost no mask. A grammar takes over inside a tool call, or
for the whole answer when that must be JSON or a call.
"""

import copy
from collections.abc import Sequence
from typing import Literal

from llguidance import LLMatcher

from mag.chat.conversation import Conversation, Schema, TextGrammar
from mag.chat.structured_output.grammars import Grammars
from mag.chat.structured_output.masks import Mask, Masks, allows, mask_of, require_sound
from mag.chat.templates.traits import Thinking
from mag.formats.tokenizer import Tokenizer


class _Marker:
    """Spots markup in a stream of tokens: its special token if it has one, or else its text."""

    def __init__(self, text: str, tokenizer: Tokenizer) -> None:
        self.tokens = tokenizer.encode(text, special=True)
        self.token = self.tokens[0] if self.tokens[0] in tokenizer.special.values() else None
        self._text, self._tokenizer = text.encode(), tokenizer
        self._tail = b""

    def ends(self, token: int) -> bytes | None:
        """If `token` completes the marker, the bytes of it that come after."""
        if self.token is not None:
            return b"" if token == self.token else None
        text = self._tail + self._tokenizer.token_bytes(token)
        _, found, rest = text.partition(self._text)
        self._tail = b"" if found else text[-len(self._text) :]
        return rest if found else None


class ReplyConstraint:
    """The engine's `Constraint` for one reply."""

    def __init__(
        self,
        conversation: Conversation,
        grammars: Grammars,
        thinking: Thinking | None,
        *,
        opened: bool,
    ) -> None:
        """`opened`: the prompt ends inside the thinking block."""
        self._tokenizer = tokenizer = grammars.tokenizer
        self._grammars, self._masks = grammars, Masks(tokenizer)
        tools, self._several = conversation.callable_tools, conversation.parallel_calls
        self._answer = self._call = None
        required = conversation.tool_choice == "required"
        if required or conversation.answer_format is not None:
            wanted = None if required else conversation.answer_format
            self._answer = grammars.answer(wanted, tools, several=self._several)
        elif tools:
            self._call = grammars.call(tools, several=self._several)
        self._openers = [_Marker(opener, tokenizer) for opener in grammars.syntax.openers]
        barred = [opener.token for opener in self._openers if opener.token is not None]
        self._in_prose = self._masks.all_but(barred) if conversation.tools and not tools else None
        # A reply that owes an answer may not end while it is thinking.
        self._in_thought = self._masks.all_but(tokenizer.stop_ids) if self._answer else None

        self._budget = 0 if conversation.thinking is False else conversation.thinking_budget
        self._matcher: LLMatcher | None = None
        self._forced: list[int] = []
        self._state: Literal["start", "thought", "answer", "end"] = "answer"
        if thinking:
            self._think = _Marker(thinking.opener, tokenizer)
            self._unthink = _Marker(thinking.closer, tokenizer)
            self._state = "thought" if opened else "start"
        if self._state != "thought" and self._answer:
            self._matcher = self._answer.deep_copy()
        self._spend(0)

    def mask(self) -> Mask | None:
        if self._forced:
            return self._masks.only(self._forced[:1])
        if self._state == "end":
            return self._masks.only(self._tokenizer.stop_ids)
        if self._state == "thought":
            return self._in_thought
        if self._matcher is None:
            return self._in_prose
        mask = mask_of(self._matcher)
        if self._state == "start" and self._think.token is not None and self._budget != 0:
            mask[: self._masks.words] |= self._masks.only([self._think.token])
        return mask

    def accept(self, token: int) -> None:
        if self._forced:
            del self._forced[0]
        if token in self._tokenizer.stop_ids:
            return
        if self._state == "thought":
            if (rest := self._unthink.ends(token)) is None:
                self._spend(1)
            else:
                self._state, self._forced = "answer", []
                self._begin(self._answer, rest)
        elif self._state == "start" and self._think.ends(token) is not None:
            self._state, self._matcher = "thought", None
            self._spend(0)
        elif self._matcher is not None:
            self._state = "answer"
            self._advance(self._matcher, [token])
        else:
            if self._state == "start" and not self._may_yet_think(token):
                self._state = "answer"
            for opener in self._openers if self._call else ():
                if (rest := opener.ends(token)) is not None:
                    self._state = "answer"
                    self._begin(self._call, rest)

    def forced(self) -> list[int]:
        if self._forced or self._matcher is None or self._state != "answer":
            return list(self._forced)
        return self._matcher.compute_ff_tokens()

    def masks_along(self, draft: Sequence[int]) -> list[Mask | None]:
        """A twin goes ahead. It borrows the matcher, whose lexer would be cold in a copy."""
        twin, masks, borrowed = copy.copy(self), [self.mask()], 0
        twin._forced, twin._openers = list(self._forced), list(map(copy.copy, self._openers))
        if self._state in ("start", "thought"):
            twin._think, twin._unthink = copy.copy(self._think), copy.copy(self._unthink)
        for token in draft:
            if token in self._tokenizer.stop_ids or not allows(masks[-1], token):
                break
            lent = self._matcher is not None and twin._matcher is self._matcher
            twin.accept(token)
            borrowed += lent and twin._state != "thought"
            masks.append(twin.mask())
        if self._matcher and borrowed:
            self._matcher.rollback(borrowed)
        return masks

    def _may_yet_think(self, token: int) -> bool:
        text = self._tokenizer.token_bytes(token).strip()
        return not text or (self._think.token is None and token in self._think.tokens)

    def _spend(self, tokens: int) -> None:
        if self._state == "thought" and self._budget is not None and not self._forced:
            self._budget -= tokens
            if self._budget <= 0:
                newline = self._tokenizer.encode("\n", special=False, follows=True)
                self._forced = newline + self._unthink.tokens

    def _begin(self, grammar: LLMatcher | None, text: bytes) -> None:
        if grammar:
            self._matcher = grammar.deep_copy()
            if not text:
                return
            tokens = self._grammars.vocabulary.tokenize_bytes(text)
            if grammar is self._call and self._matcher.validate_tokens(tokens) < len(tokens):
                self._matcher = None  # the opener was only mentioned
            else:
                self._advance(self._matcher, tokens)

    def _advance(self, matcher: LLMatcher, tokens: list[int]) -> None:
        matcher.consume_tokens(tokens)
        require_sound(matcher)
        if matcher.is_stopped():
            self._matcher = None
            if self._answer or not self._several:
                self._state = "end"


def raw_constraint(grammars: Grammars, wanted: Schema | TextGrammar) -> ReplyConstraint:
    """For a raw prompt, whose whole reply is JSON that fits a schema, or text of a grammar."""
    if isinstance(wanted, TextGrammar):
        return ReplyConstraint(Conversation((), grammar=wanted), grammars, None, opened=False)
    return ReplyConstraint(Conversation((), schema=wanted), grammars, None, opened=False)
