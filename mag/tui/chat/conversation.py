"""A conversation, and the commands that can be typed in place of a message."""

import re
import time
from dataclasses import dataclass, field
from typing import Any, Literal

from mag.tui import text

COMMANDS = {
    "/clear": "Start a new conversation",
    "/undo": "Drop the last message and its reply",
    "/reasoning": "Unfold the model's reasoning, or fold it again",
    "/help": "List these commands",
    "/bye": "Leave the chat",
}
_SYNONYMS = {"/?": "/help", "/exit": "/bye", "/quit": "/bye", "/new": "/clear"}
_COMMAND = re.compile(r"(/[a-z?]+)(?: [^\n]*)?")  # which neither a path nor /no_think matches
_WAY_ON = "/clear starts a new conversation, and /undo drops the last turn."
_LEAST_SECONDS = 0.02  # of decoding, below which its rate is noise


def command_in(message: str) -> str | None:
    """It may be an unknown one, which is better refused than sent to the model."""
    match = _COMMAND.fullmatch(message.rstrip())
    return _SYNONYMS.get(match[1], match[1]) if match else None


def unknown_command(command: str) -> str:
    return (
        f"There is no {command}: /help lists the commands. Start with a space to send it as text."
    )


@dataclass(eq=False)
class ChatTurn:
    """A message, and its reply as far as it has come."""

    prompt: str
    reasoning: str = ""
    text: str = ""
    ending: Literal["stop", "length", "stopped", "failed"] | None = None
    problem: str = ""  # why it failed
    prompt_tokens: int = 0  # these two come with the end
    output_tokens: int = 0
    sent: float = field(default_factory=time.monotonic)
    first: float = 0.0  # when the first and the latest text came
    last: float = 0.0

    def add(self, reasoning: str, said: str) -> None:
        if reasoning or said:
            self.last = time.monotonic()
            self.first = self.first or self.last
            self.reasoning += reasoning
            self.text += said

    def fail(self, problem: str) -> None:
        self.ending, self.problem = "failed", problem


@dataclass
class Chat:
    """The turns so far, and what goes with each request."""

    model: str = ""
    context: int = 0  # tokens; 0 if that is not known
    system: str | None = None
    fields: dict[str, Any] = field(default_factory=dict)  # of Chat Completions
    turns: list[ChatTurn] = field(default_factory=list)
    unfolded: bool = False  # whether reasoning shows

    @property
    def answered(self) -> list[ChatTurn]:
        """The turns that the model is reminded of. A stopped reply counts as far as it came."""
        return [turn for turn in self.turns if turn.text and turn.ending not in (None, "failed")]

    def messages(self, turn: ChatTurn) -> list[dict[str, str]]:
        messages = [{"role": "system", "content": self.system}] if self.system else []
        for earlier in self.answered:
            reply = {"role": "assistant", "content": earlier.text}
            thought = {"reasoning_content": earlier.reasoning} if earlier.reasoning else {}
            messages += [{"role": "user", "content": earlier.prompt}, reply | thought]
        return [*messages, {"role": "user", "content": turn.prompt}]

    def undo(self) -> None:
        """Drop the last turn that takes up context, and those after it that failed."""
        answered = self.answered
        del self.turns[self.turns.index(answered[-1]) if answered else 0 :]

    def overflow(self) -> str:
        """For a message that was refused as too long."""
        room = f"the context of {self.context:,} tokens" if self.context else "the context"
        if self.answered:
            return f"The conversation no longer fits in {room}. {_WAY_ON}"
        return f"That message does not fit in {room}. Send a shorter one."

    def figures(self, turn: ChatTurn) -> str:
        """The line under a reply that has ended."""
        seconds, used = turn.last - turn.first, turn.prompt_tokens + turn.output_tokens
        rate = (turn.output_tokens - 1) / seconds if seconds >= _LEAST_SECONDS else 0
        return text.joined(
            "stopped" if turn.ending == "stopped" else None,
            text.counted(turn.output_tokens, "token") if used else None,
            f"{text.rate(rate)} tok/s" if rate > 0 else None,
            f"first token {text.seconds(turn.first - turn.sent)}" if turn.first else None,
            f"context {text.tokens(used)} of {text.tokens(self.context)}"
            if used and self.context
            else None,
        )

    def warning(self, turn: ChatTurn) -> str:
        """Why a reply is missing or incomplete."""
        if turn.ending != "length":
            return turn.problem
        if self.context and turn.prompt_tokens + turn.output_tokens >= self.context - 1:
            return f"The reply was cut off, as the context is full. {_WAY_ON}"
        return "The reply was cut off at the token limit."
