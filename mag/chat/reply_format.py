"""How a reply is opened, parsed, labelled and constrained, where markers set its parts off."""

from collections.abc import Sequence
from itertools import takewhile

from mag.chat.conversation import Conversation
from mag.chat.parser import ReplyParser
from mag.chat.structured_output.constraint import ReplyConstraint
from mag.chat.structured_output.grammars import Grammars
from mag.chat.templates.template import Template
from mag.chat.templates.traits import Thinking, Traits
from mag.engine.request import Constraint
from mag.engine.status.preview import Markers, OutputKind
from mag.formats.tokenizer import Tokenizer


class ReplyFormat:
    """Reasoning between two markers, and then text and calls.

    `opened` says that the prompt ends inside the thinking block.
    """

    def __init__(self, tokenizer: Tokenizer, template: Template, traits: Traits) -> None:
        self.grammars = Grammars(tokenizer, traits.syntax)
        self.can_bar_calls = all(opener in tokenizer.special for opener in traits.syntax.openers)
        self._template, self._traits = template, traits

    def open(self, text: str, conversation: Conversation) -> tuple[str, bool]:
        """A rendered prompt with the conversation's `reply_start`, and `opened`."""
        template, thinking = self._template, self._traits.thinking
        opened = thinking is not None and (
            template.plain(text[-64:]).rstrip().endswith(thinking.opener.rstrip())
        )
        if not conversation.reply_start:
            return text, opened
        closing = template.own(thinking.closer) if thinking and opened else ""
        return text + closing + template.foreign(conversation.reply_start), False

    def loop_start(
        self, conversation: Conversation, users: list[int], replies: list[int]
    ) -> list[int]:
        """Of the reply headers' places, that of the first since the user's last message."""
        loop = takewhile(lambda message: message.role != "user", reversed(conversation.messages))
        return replies[-sum(message.role == "assistant" for message in loop) - 1 :][:1]

    def parser(self, conversation: Conversation, opened: bool, stops: Sequence[str]) -> ReplyParser:
        return ReplyParser(
            self._traits.syntax,
            conversation.callable_tools,
            self._thinking(conversation),
            opened=opened,
            stops=stops,
            verbatim=conversation.grammar is not None,
            several=conversation.parallel_calls,
        )

    def markers(self, conversation: Conversation, opened: bool) -> Markers:
        syntax, switches = self._traits.syntax, list[tuple[str, OutputKind]]()
        if thinking := self._traits.thinking:
            switches += [(thinking.opener, "think"), (thinking.closer, "say")]
        if conversation.callable_tools:
            switches += [(opener, "tool") for opener in syntax.openers]
            switches.append((syntax.closer, "say"))
        return Markers("think" if opened else "say", tuple(switches))

    def constraint(self, conversation: Conversation, opened: bool) -> Constraint:
        thinking = self._thinking(conversation)
        return ReplyConstraint(conversation, self.grammars, thinking, opened=opened)

    def _thinking(self, conversation: Conversation) -> Thinking | None:
        return None if conversation.reply_start else self._traits.thinking
