"""The `ReplyFormat` of a model that writes Harmony."""

from collections.abc import Sequence

from mag.chat.calls.harmony import END, NEXT, opening
from mag.chat.conversation import Conversation
from mag.chat.harmony.constraint import HarmonyConstraint, HarmonyGrammars
from mag.chat.harmony.parser import HarmonyParser
from mag.chat.parser import ReplyParser
from mag.chat.reply_format import ReplyFormat
from mag.chat.templates.template import Template
from mag.chat.templates.traits import Traits
from mag.engine.request import Constraint
from mag.engine.status.preview import Markers, OutputKind
from mag.formats.tokenizer import Tokenizer

_SWITCHES: tuple[tuple[str, OutputKind], ...] = (
    (opening("analysis"), "think"),
    (opening("commentary"), "say"),
    (opening("final"), "say"),
    (END + NEXT, "tool"),  # unless one of the above follows
)


class HarmonyFormat(ReplyFormat):
    """A prompt ends before a header, or with `reply_start` inside a message."""

    grammars: HarmonyGrammars

    def __init__(self, tokenizer: Tokenizer, template: Template, traits: Traits) -> None:
        super().__init__(tokenizer, template, traits)
        self.grammars, self.can_bar_calls = HarmonyGrammars(tokenizer, traits.syntax), True

    def open(self, text: str, conversation: Conversation) -> tuple[str, bool]:
        if channel := _opened_channel(conversation):
            text += self._template.own(opening(channel))
        return text + self._template.foreign(conversation.reply_start), False

    def loop_start(
        self, conversation: Conversation, users: list[int], replies: list[int]
    ) -> list[int]:
        return [at for at in replies if at > max(users, default=0)][:1]

    def parser(self, conversation: Conversation, opened: bool, stops: Sequence[str]) -> ReplyParser:
        return HarmonyParser(conversation.callable_tools, _opened_channel(conversation), stops)

    def markers(self, conversation: Conversation, opened: bool) -> Markers:
        return Markers("say" if conversation.reply_start else "tool", _SWITCHES)

    def constraint(self, conversation: Conversation, opened: bool) -> Constraint:
        return HarmonyConstraint(conversation, self.grammars, _opened_channel(conversation))


def _opened_channel(conversation: Conversation) -> str:
    """That of `reply_start`, if there is one. No call can follow a final message."""
    if not conversation.reply_start:
        return ""
    return "commentary" if conversation.tool_choice == "required" else "final"
