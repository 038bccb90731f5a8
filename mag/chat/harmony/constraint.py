"""Holds a Harmony reply to well-formed headers, and to its tools' and its answer's schemas."""

import copy
from collections.abc import Sequence

from llguidance import LLMatcher

from mag.chat.calls import harmony
from mag.chat.calls.harmony import MessageHeader, opening_rule
from mag.chat.conversation import Conversation, Tool
from mag.chat.grammar.lark import Lark
from mag.chat.structured_output.grammars import Grammars
from mag.chat.structured_output.masks import Mask, Masks, allows, mask_of, require_sound


class HarmonyGrammars(Grammars):
    """Also the grammars of single messages."""

    def message(self, conversation: Conversation, *, thinks: bool) -> LLMatcher:
        """The header of a message whose text is free, or all of a call or of a formatted answer."""
        wanted, required = conversation.answer_format, conversation.tool_choice == "required"

        def start(lark: Lark, tools: Sequence[Tool]) -> str:
            forms = [opening_rule(lark, "analysis")] * thinks
            if tools:
                forms.append(self._block(lark, tools, False))
            if required:
                return " | ".join(forms)
            if wanted is None:
                forms += [opening_rule(lark, name) for name in ("commentary", "final")]
            else:
                forms.append(f"{opening_rule(lark, 'final')} {self._value(lark, wanted)}")
            return " | ".join(forms)

        return self._kept(("message", wanted, required, thinks), conversation.callable_tools, start)


class HarmonyConstraint:
    """The engine's `Constraint` for one reply. Between `<|end|>` and a text, a grammar governs."""

    def __init__(self, conversation: Conversation, grammars: HarmonyGrammars, channel: str) -> None:
        """`channel` is that of the message in which the prompt ends, if it does."""
        self._tokenizer = tokenizer = grammars.tokenizer
        self._masks, special = Masks(tokenizer), tokenizer.special
        self._end, self._message = special[harmony.END], special[harmony.MESSAGE]
        self._next = tokenizer.encode(harmony.NEXT, special=True)
        markup = harmony.START, harmony.CHANNEL, harmony.CONSTRAIN, harmony.MESSAGE, harmony.CALL
        barred = [special[text] for text in markup if text in special]
        self._in_final = self._masks.all_but([*barred, self._end])
        self._before_more = self._masks.all_but([*barred, *tokenizer.stop_ids])
        self._budget = 0 if conversation.thinking is False else conversation.thinking_budget
        spans = {self._budget != 0, self._budget is None}  # at the start, and once it is spent
        self._grammars = {thinks: grammars.message(conversation, thinks=thinks) for thinks in spans}
        self._forced: list[int] = []
        self._header = b""
        # A grammar governs, or a channel's text is free. With neither, the reply must end.
        self._matcher: LLMatcher | None = None
        self._channel = channel
        self._formatted = conversation.answer_format is not None
        if not channel:
            self._begin()
        elif channel == "final" and self._formatted:
            answer = grammars.answer(conversation.answer_format, (), several=False)
            self._channel, self._matcher = "", answer.deep_copy()

    def mask(self) -> Mask | None:
        if self._forced:
            return self._masks.only(self._forced[:1])
        if self._matcher is not None:
            return mask_of(self._matcher)
        if not self._channel:
            return self._masks.only(self._tokenizer.stop_ids)
        return self._in_final if self._channel == "final" else self._before_more

    def accept(self, token: int) -> None:
        forced, self._forced = self._forced, self._forced[1:]
        if token in self._tokenizer.stop_ids:
            return
        if token == self._end:
            self._begin()
            self._forced = list(self._next)
        elif self._matcher is not None and not forced:
            self._advance(self._matcher, token)
        elif self._channel == "analysis" and self._budget is not None:
            self._budget -= 1
            self._forced = [self._end] * (self._budget <= 0)

    def forced(self) -> list[int]:
        if self._forced or self._matcher is None:
            return list(self._forced)
        return self._matcher.compute_ff_tokens()

    def masks_along(self, draft: Sequence[int]) -> list[Mask | None]:
        """A twin goes ahead. It borrows the matcher, whose lexer would be cold in a copy."""
        twin, masks, borrowed = copy.copy(self), [self.mask()], 0
        for token in draft:
            if token in self._tokenizer.stop_ids or not allows(masks[-1], token):
                break
            borrowed += twin._matcher is self._matcher and not twin._forced
            twin.accept(token)
            masks.append(twin.mask())
        if self._matcher and borrowed:
            self._matcher.rollback(borrowed)
        return masks

    def _begin(self) -> None:
        grammar = self._grammars[self._budget is None or self._budget > 0]
        self._channel, self._matcher, self._header = "", grammar.deep_copy(), b""

    def _advance(self, matcher: LLMatcher, token: int) -> None:
        matcher.consume_token(token)
        require_sound(matcher)
        if not self._header.endswith(harmony.MESSAGE.encode()):
            self._header += self._tokenizer.token_bytes(token)
        if matcher.is_stopped():
            self._matcher, channel = (
                None,
                MessageHeader.of(self._header.decode(errors="replace")).channel,
            )
            if token == self._message and not (self._formatted and channel == "final"):
                self._channel = channel
