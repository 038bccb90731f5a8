"""The end of a reply, for showing, with where its thinking, speech and tool calls lie.

This goes by markers alone. What a client receives comes from the parser in `mag.chat`.
"""

import re
from dataclasses import dataclass
from typing import Literal

LENGTH = 2000  # characters

OutputKind = Literal["think", "say", "tool"]


@dataclass(frozen=True)
class Markers:
    """The texts at which a reply turns between thinking, speech and tool calls."""

    first: OutputKind = "say"
    switches: tuple[tuple[str, OutputKind], ...] = ()  # each marker, and what follows it


@dataclass(frozen=True)
class OutputSpan:
    """A stretch of the tail between two markers."""

    kind: OutputKind
    start: int
    end: int


class OutputPreview:
    """The last characters of a reply, in labelled spans."""

    def __init__(self, markers: Markers) -> None:
        self._kinds = {marker: kind for marker, kind in markers.switches if marker}
        self._pattern = re.compile("|".join(map(re.escape, self._kinds)) or "(?!)")
        self._text, self._first = "", markers.first
        self._parts: tuple[OutputSpan, ...] | None = None

    def add(self, text: str) -> None:
        self._text += text
        self._parts = None

    def read(self) -> tuple[str, tuple[OutputSpan, ...]]:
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
                parts.append(OutputSpan(kind, start, match.start()))
                kind, start = self._kinds[match[0]], match.end()
            parts.append(OutputSpan(kind, start, len(self._text)))
            self._parts = tuple(part for part in parts if part.end > part.start)
        return self._text, self._parts
