"""The end of a reply, for showing, with where its thinking, speech and tool calls lie.

This goes by markers alone. What a client receives comes from the parser in `mag.chat`.
"""

import re
from dataclasses import dataclass
from typing import Literal

LENGTH = 2000  # characters

Kind = Literal["think", "say", "tool"]


@dataclass(frozen=True)
class Markers:
    first: Kind = "say"
    switches: tuple[tuple[str, Kind], ...] = ()  # each marker, and what follows it


@dataclass(frozen=True)
class Part:
    """A stretch of the tail between two markers."""

    kind: Kind
    start: int
    end: int


class Tail:
    def __init__(self, markers: Markers) -> None:
        self._kinds = {marker: kind for marker, kind in markers.switches if marker}
        self._pattern = re.compile("|".join(map(re.escape, self._kinds)) or "(?!)")
        self._text, self._first = "", markers.first
        self._parts: tuple[Part, ...] | None = None

    def add(self, text: str) -> None:
        self._text += text
        self._parts = None

    def read(self) -> tuple[str, tuple[Part, ...]]:
        """Drops all but the last `LENGTH` characters, and remembers the kind that it cut into."""
        if self._parts is None:
            if (cut := len(self._text) - LENGTH) > 0:
                for match in self._pattern.finditer(self._text):
                    if match.start() >= cut:
                        break
                    self._first, cut = self._kinds[match[0]], max(cut, match.end())
                self._text = self._text[cut:]
            parts, kind, start = [], self._first, 0
            for match in self._pattern.finditer(self._text):
                parts.append(Part(kind, start, match.start()))
                kind, start = self._kinds[match[0]], match.end()
            parts.append(Part(kind, start, len(self._text)))
            self._parts = tuple(part for part in parts if part.end > part.start)
        return self._text, self._parts
