"""The tokens of past replies.

A model may split text differently from its tokenizer. When such a reply comes back in a prompt,
only the tokens that were generated match the cache.
"""

import io
import threading
import zipfile
from array import array
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate
from pathlib import Path

import numpy as np

from mag.formats.tokenizer import Tokenizer
from mag.paths import write_atomically

_VERSION = 1
_MAX_TOKENS = 2 << 20
_PER_PROMPT = 4


class Spelling:
    """The tokens of a prompt's last segment and of the reply that followed."""

    def __init__(self, tokens: Sequence[int], tokenizer: Tokenizer) -> None:
        self.tokens = array("i", tokens)
        self._tokenizer = tokenizer

    @cached_property
    def _layout(self) -> tuple[bytes, Sequence[int]]:
        """The text, and each token's offset in it."""
        parts = [self._tokenizer.token_bytes(token) for token in self.tokens]
        return b"".join(parts), array("i", accumulate(map(len, parts), initial=0))

    def match(self, segment: bytes | int, at: int) -> int | None:
        """Where the tokens from `at` that spell exactly `segment` end, if they do."""
        if isinstance(segment, int):
            return at + 1 if at < len(self.tokens) and self.tokens[at] == segment else None
        text, offsets = self._layout
        if not text.startswith(segment, offsets[at]):
            return None
        end = bisect_left(offsets, offsets[at] + len(segment), at)
        return end if offsets[end] == offsets[at] + len(segment) else None


class Replies:
    """A cache of the tokens in which the model wrote its recent replies.

    Keyed by a digest of all of the prompt but its last segment; least recently used go first.
    Without its `file`, a prefix that was saved to disk would not match after a restart.
    """

    def __init__(self, tokenizer: Tokenizer, file: Path | None = None) -> None:
        self._tokenizer, self._file = tokenizer, file
        self._unread = file
        self._replies: OrderedDict[bytes, tuple[Spelling, ...]] = OrderedDict()
        self._size = 0
        self._lock = threading.Lock()

    def after(self, key: bytes) -> tuple[Spelling, ...]:
        """Newest first."""
        with self._lock:
            self._read()
            if key not in self._replies:
                return ()
            self._replies.move_to_end(key)
            return self._replies[key]

    def add(self, key: bytes, tokens: Sequence[int]) -> None:
        with self._lock:
            self._read()
            self._add(key, tokens)

    def put_away(self) -> None:
        """Free their memory. The next use reads them from the file, if there is one."""
        with self._lock:
            if self._file and self._replies:
                self._write(self._file)
            self._replies, self._size, self._unread = OrderedDict(), 0, self._file

    def _add(self, key: bytes, tokens: Sequence[int]) -> None:
        old = self._replies.pop(key, ())
        new = (Spelling(tokens, self._tokenizer), *old)[:_PER_PROMPT]
        self._replies[key] = new
        self._size += _weight(new) - _weight(old)
        while self._size > _MAX_TOKENS:
            self._size -= _weight(self._replies.popitem(last=False)[1])

    def _write(self, path: Path) -> None:
        entries = [(key, s.tokens) for key, kept in self._replies.items() for s in kept[::-1]]
        content = io.BytesIO()
        np.savez(
            content,
            version=_VERSION,
            keys=np.array([list(key) for key, _ in entries], np.uint8),
            ends=np.cumsum([len(tokens) for _, tokens in entries]),
            tokens=np.concatenate([np.frombuffer(tokens, np.int32) for _, tokens in entries]),
        )
        write_atomically(path, content.getvalue())

    def _read(self) -> None:
        """A missing, damaged or foreign file adds nothing."""
        path, self._unread = self._unread, None
        if not path:
            return
        try:
            with path.open("rb") as file, np.load(file) as saved:
                if saved.zip.testzip() or saved["version"] != _VERSION:  # numpy checks no CRC
                    return
                keys, ends, tokens = saved["keys"], saved["ends"], saved["tokens"]
            if not 0 <= tokens.min() <= tokens.max() < self._tokenizer.vocab_size:
                return
        except (OSError, ValueError, KeyError, EOFError, RuntimeError, zipfile.BadZipFile):
            return
        for key, reply in zip(keys, np.split(tokens, ends[:-1]), strict=False):
            self._add(key.tobytes(), reply.tolist())


def _weight(replies: tuple[Spelling, ...]) -> int:
    return sum(len(reply.tokens) + 64 for reply in replies)
