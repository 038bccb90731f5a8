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
    def __init__(self) -> None:
        self.text = ""
        self.at = 0  # a parser may set it back to any earlier value
        self.ended = False
        self.starved = False  # more text might have changed an answer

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
            if match := characters.match(self.text, self.at):
                self.at = match.end()
            if self.at < len(self.text) or self.ended:
                self.starved |= self.at == len(self.text)
                return self.text[start : self.at]
            yield

    def space(self) -> Waiting[str]:
        return self.run(_SPACE)

    def until(self, markers: tuple[str, ...], take: Callable[[str], object]) -> Waiting[str]:
        """Pass on the text up to the first marker, and consume that. Returns "" at the end."""
        whole, begun = _patterns(markers)
        while True:
            found = whole.search(self.text, self.at)
            end = found.start() if found else len(self.text)
            if not found and not self.ended:
                tail = max(self.at, end - max(map(len, markers), default=0))
                if partial := begun.search(self.text, tail):
                    end = partial.start()
            if end > self.at:
                take(self.text[self.at : end])
            self.at = found.end() if found else end
            if found or self.ended:
                self.starved |= not found
                return found[0] if found else ""
            yield


@lru_cache(maxsize=64)
def _patterns(markers: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """For a whole marker, and for the beginning of one at the end of the text."""
    starts = [marker[:length] for marker in markers for length in range(1, len(marker))]
    whole, begun = ("|".join(map(re.escape, texts)) or "(?!)" for texts in (markers, starts))
    return re.compile(whole), re.compile(rf"(?:{begun})\Z")
