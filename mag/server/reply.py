"""A reply as blocks of reasoning, text and calls. Streamed or not, it is built the same way."""

import secrets
from dataclasses import dataclass, field
from typing import Literal

from mag.chat import Message, ToolCall
from mag.chat.events import Arguments, CallEnd, CallStart, Delta, Reasoning
from mag.engine import Token, Usage

Kind = Literal["reasoning", "text", "call"]
Finish = Literal["stop", "stop_string", "calls", "length"]


def new_id() -> str:
    return secrets.token_hex(12)


@dataclass
class Block:
    """A stretch of reasoning or text, or one tool call."""

    kind: Kind
    index: int
    name: str = ""  # of the tool
    call_index: int = 0  # among the calls
    id: str = field(default_factory=new_id)
    parts: list[str] = field(default_factory=list)
    cut_off: bool = False

    @property
    def text(self) -> str:
        """For a call, its arguments."""
        return "".join(self.parts)


@dataclass(frozen=True)
class Step:
    """What a stream reports: a block opens, grows by `text`, or closes."""

    action: Literal["open", "grow", "close"]
    block: Block
    text: str = ""
    choice: int = 0  # the reply's


class PromptScores:
    """A prompt's tokens with their log-probabilities, as far as the engine has come."""

    def __init__(self, prompt: list[int]) -> None:
        self.tokens, self._length = [Token(prompt[0], "")], len(prompt)

    @property
    def complete(self) -> bool:
        return len(self.tokens) == self._length


@dataclass
class Reply:
    """The blocks so far, and how the reply ended."""

    usage: Usage
    choice: int = 0  # among the replies to one request
    scores: PromptScores | None = None  # if they were asked for; one prompt's replies share them
    blocks: list[Block] = field(default_factory=list)
    finish: Finish | None = None  # None until it has ended well
    stop_string: str | None = None
    reasoning_tokens: int = 0
    calls: list[Block] = field(default_factory=list)  # those of the blocks
    hidden: tuple[type[Delta], ...] = ()  # what the client asked not to get
    load_seconds: float = 0.0
    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0
    _open: Block | None = None

    @property
    def awaits_scores(self) -> bool:
        return self.scores is not None and not self.scores.complete

    def add(self, delta: Delta) -> list[Step]:
        if isinstance(delta, self.hidden):
            return []
        if isinstance(delta, CallEnd):
            return self.close(whole=True)
        if isinstance(delta, CallStart):
            return self._begin("call", delta.name)
        steps = []
        if not isinstance(delta, Arguments):
            kind: Kind = "reasoning" if isinstance(delta, Reasoning) else "text"
            if self._open is None or self._open.kind != kind:
                steps = self._begin(kind)
        self.blocks[-1].parts.append(delta.text)
        return [*steps, Step("grow", self.blocks[-1], delta.text, self.choice)]

    def close(self, *, whole: bool = False) -> list[Step]:
        block, self._open = self._open, None
        if block is None:
            return []
        block.cut_off = block.kind == "call" and not whole
        return [Step("close", block, choice=self.choice)]

    def text(self, kind: Kind) -> str:
        return "".join(block.text for block in self.blocks if block.kind == kind)

    def message(self) -> Message:
        """As a client will send it back."""
        calls = tuple(ToolCall(block.id, block.name, block.text) for block in self.calls)
        return Message("assistant", self.text("text"), self.text("reasoning"), calls)

    def _begin(self, kind: Kind, name: str = "") -> list[Step]:
        steps = self.close()
        self._open = Block(kind, len(self.blocks), name, len(self.calls))
        self.blocks.append(self._open)
        if kind == "call":
            self.calls.append(self._open)
        return [*steps, Step("open", self._open, choice=self.choice)]
