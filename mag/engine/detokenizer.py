"""Turns a reply's bytes into text that is safe to stream."""

import codecs
from collections.abc import Callable, Sequence

StopFinder = Callable[[str], str | None]  # takes a reply's next text; gives the stop string, if met


class StopStrings:
    """Passes on text up to a stop string, and holds back anything that may yet become one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.found: str | None = None
        self._stops = [stop for stop in stops if stop]
        self._held = ""

    def push(self, text: str) -> str:
        if not self._stops:
            return text
        text = self._held + text
        # The stop string that is completed first wins, however the text was cut into tokens.
        found = [(at + len(stop), at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            _, at, self.found = min(found)
            self._held = ""
            return text[:at]
        safe = min(_unfinished(text, stop) for stop in self._stops)
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


class Detokenizer:
    """A reply's text in whole characters, up to its stop string.

    A `finder` takes the place of `stops` where they count in only a part of the reply. All text is
    then passed on, and whoever parses it cuts the stop string off.
    """

    def __init__(self, stops: Sequence[str] = (), finder: StopFinder | None = None) -> None:
        self.stopped_by: str | None = None
        self._stops, self._finder = StopStrings(() if finder else stops), finder
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def push(self, data: bytes) -> str:
        text = self._stops.push(self._decoder.decode(data))
        self.stopped_by = self._finder(text) if self._finder else self._stops.found
        return text

    def flush(self) -> str:
        """The rest, at the end of the reply. Half a character becomes U+FFFD."""
        self._finder = None
        if self.stopped_by is not None:
            return ""
        return self._stops.flush() + self._decoder.decode(b"", final=True)


def _unfinished(text: str, stop: str) -> int:
    """Where the longest end of `text` that begins `stop` starts."""
    at = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return len(text) if at < 0 else at
