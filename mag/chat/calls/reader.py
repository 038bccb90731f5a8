"""Text that arrives in pieces, for parsers written as generators.

A parser yields when the text so far cannot decide its next move. It never sees where the pieces
were cut, so its result cannot depend on that.
"""

import re
from collections.abc import Callable, Generator
from functools import lru_cache
from typing import TypeVar

T = TypeVar("T")
Waiting = Generator[None, None, T]

_SPACE = re.compile(r"\s*")


class MismatchError(Exception):
    """The text is not what the parser expected, or ends too soon."""


class Reader:
    """A cursor over text that is still arriving."""

    def __init__(self) -> None:
        self.text = ""
        self.at = 0  # a parser may set it back to any earlier value
        self.ended = False
        self.starved = False  # more text might have changed an answer

    def extend(self, more: str) -> None:
        """CPython grows a string in place only while one local name alone refers to it.

        So no parser may keep a match, which refers to it too, while it waits.
        """
        text, self.text = self.text, ""
        text += more
        self.text = text

    def peek(self) -> Waiting[str]:
        """The next character, or "" at the end."""
        while self.at == len(self.text) and not self.ended:
            yield
        self.starved |= self.at == len(self.text)
        return self.text[self.at : self.at + 1]

    def next(self) -> Waiting[str]:
        if not (character := (yield from self.peek())):
            raise MismatchError
        self.at += 1
        return character

    def sees(self, literal: str) -> Waiting[bool]:
        while not self.text.startswith(literal, self.at):
            if not literal.startswith(self.text[self.at : self.at + len(literal)]):
                return False
            if self.ended:
                self.starved = True
                return False
            yield
        return True

    def accept(self, literal: str) -> Waiting[bool]:
        if found := (yield from self.sees(literal)):
            self.at += len(literal)
        return found

    def expect(self, *literals: str) -> Waiting[None]:
        """Each in turn, with any white space before it."""
        for literal in literals:
            yield from self.space()
            if not (yield from self.accept(literal)):
                raise MismatchError

    def run(self, characters: re.Pattern[str]) -> Waiting[str]:
        """The longest run that matches a pattern of the form `[...]*`."""
        start = self.at
        while True:
            self.at = max(self.at, _span(characters.match(self.text, self.at), 0)[1])
            if self.at < len(self.text) or self.ended:
                self.starved |= self.at == len(self.text)
                return self.text[start : self.at]
            yield

    def space(self) -> Waiting[str]:
        return self.run(_SPACE)

    def until(self, markers: tuple[str, ...], take: Callable[[str], object]) -> Waiting[str]:
        """Pass on the text up to the first marker, and consume that. Returns "" at the end."""
        whole, begun, longest = _patterns(markers)
        while True:
            end, after = _span(whole.search(self.text, self.at), len(self.text))
            marker = self.text[end:after]
            if not marker and not self.ended:
                tail = max(self.at, end - longest)
                end = after = _span(begun.search(self.text, tail), end)[0]
            if end > self.at:
                take(self.text[self.at : end])
            self.at = after
            if marker or self.ended:
                self.starved |= not marker
                return marker
            yield


def _span(match: re.Match[str] | None, otherwise: int) -> tuple[int, int]:
    return match.span() if match else (otherwise, otherwise)


@lru_cache(maxsize=64)
def _patterns(markers: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str], int]:
    """For a whole marker, and for the start of one at the end of the text; and the most length."""
    starts = [marker[:length] for marker in markers for length in range(1, len(marker))]
    whole, begun = ("|".join(map(re.escape, texts)) or "(?!)" for texts in (markers, starts))
    return re.compile(whole), re.compile(rf"(?:{begun})\Z"), max(map(len, markers), default=0)
