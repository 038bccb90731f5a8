"""Turns a reply's bytes into text that is safe to stream."""

import codecs
from collections.abc import Sequence


class TextStream:
    """Holds back part of a character, and anything that may yet become a stop string."""

    def __init__(self, stops: Sequence[str] = ()) -> None:
        self.stopped_by: str | None = None
        self._stops = [stop for stop in stops if stop]
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""

    def push(self, data: bytes) -> str:
        text = self._held + self._decoder.decode(data)
        if not self._stops:
            return text
        # The stop string that is completed first wins, however the text was cut into tokens.
        found = [(at + len(stop), at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            _, at, self.stopped_by = min(found)
            self._held = ""
            return text[:at]
        safe = min(_unfinished(text, stop) for stop in self._stops)
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        """The rest, at the end of the reply. Half a character becomes U+FFFD."""
        if self.stopped_by is not None:
            return ""
        held, self._held = self._held, ""
        return held + self._decoder.decode(b"", final=True)


def _unfinished(text: str, stop: str) -> int:
    """Where the longest end of `text` that begins `stop` starts."""
    at = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return len(text) if at < 0 else at
