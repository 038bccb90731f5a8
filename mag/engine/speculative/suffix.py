"""Drafts what followed the last few tokens elsewhere, in the session or in one of its siblings."""

from __future__ import annotations

from collections import abc, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from mag.engine.cache.units import Tokens
from mag.engine.scheduling.sequence import Sequence
from mag.engine.speculative.drafter import LONGEST_DRAFT, Drafter

GRAM = 3  # the shortest match
_LONGEST_MATCH = 32  # one that is longer earns no more trust, and has no rival looked for
_CANDIDATES, _SIBLINGS = 64, 6
_BACK = np.arange(1, _LONGEST_MATCH + 1)
_MIX, _LOW = 0x9E3779B1, 0xFFFFFFFF


class SuffixIndex:
    """A growing run of tokens, indexed by the `GRAM` tokens before each position."""

    def __init__(self, tokens: Tokens, length: int, salt: str = "") -> None:
        """`tokens` has room for what is still to come. `salt` is its request's cache salt."""
        self.tokens, self.length, self.salt = tokens, length, salt
        keys = np.zeros(max(length - GRAM, 0), np.uint32)
        for i in range(GRAM):
            keys = (keys + tokens[i : i + len(keys)].view(np.uint32)) * np.uint32(_MIX)
        positions = np.arange(GRAM, GRAM + len(keys), dtype=np.int64)
        self._sorted = np.sort((keys >> 1).astype(np.int64) << 32 | positions)
        self._later: dict[int, list[int]] = defaultdict(list)

    def key(self) -> int:
        """Of its last tokens."""
        key = 0
        for token in self.tokens[max(self.length - GRAM, 0) : self.length].tolist():
            key = (key + token) * _MIX & _LOW
        return key >> 1

    def advance(self) -> None:
        if self.length >= GRAM:
            self._later[self.key()].append(self.length)
        self.length += 1

    def find(self, other: SuffixIndex, key: int, near: int | None) -> tuple[int, int]:
        """Length and end of the longest match for `other`'s end; of equals, the one by `near`."""
        near = self.length if near is None else near
        low, middle, high = self._sorted.searchsorted([key << 32, key << 32 | near, key + 1 << 32])
        later = self._later.get(key, [])[-_CANDIDATES:]
        if low == high and not later:
            return 0, 0
        around = self._sorted[max(low, middle - _CANDIDATES) : min(high, middle + _CANDIDATES)]
        ends = np.concatenate([around & _LOW, np.array(later, np.int64)])
        back = _BACK[: other.length]
        at = ends[:, None] - back
        same = (self.tokens[np.maximum(at, 0)] == other.tokens[other.length - back]) & (at >= 0)
        lengths = np.logical_and.accumulate(same, 1).sum(1)
        best = np.argmax((lengths << 32) - np.abs(ends - near))
        return int(lengths[best]), int(ends[best])


@dataclass
class _Cursor:
    own: SuffixIndex
    source: SuffixIndex  # of the match, or of the last one
    at: int | None = None  # of the token that the match predicts
    length: int = 0  # 0 with no match


class SuffixDrafter(Drafter):
    """Prompt lookup, over sibling sessions too.

    While a match holds, following it takes one comparison a token.
    """

    name = "suffix"
    hindsight = True

    def __init__(self) -> None:
        self._cursors: dict[Sequence, _Cursor] = {}
        self._siblings: dict[
            object, SuffixIndex
        ] = {}  # each conversation's latest, the newest last

    def follow(self, seq: Sequence) -> Iterable[tuple[int, bool]]:
        cursor, outcomes = self._cursors.get(seq) or self._begin(seq), []
        own = cursor.own
        while own.length < seq.num_tokens:
            token = own.tokens[own.length]
            own.advance()
            if cursor.length and cursor.at is not None:
                right = bool(cursor.source.tokens[cursor.at] == token)
                outcomes.append((_grade(cursor.length), right))
                cursor.at += 1
                cursor.length = (cursor.length + 1) * (right and cursor.at < cursor.source.length)
            if cursor.length < _LONGEST_MATCH and own.length == seq.num_tokens:
                self._search(cursor)
        return outcomes

    def grades(self, seq: Sequence) -> abc.Sequence[int]:
        cursor = self._cursors[seq]
        return [_grade(cursor.length + i) for i in range(len(self._ahead(cursor)))]

    def draft(self, seqs: abc.Sequence[Sequence], counts: abc.Sequence[int]) -> list[list[int]]:
        return [self._ahead(self._cursors[seq])[:n] for seq, n in zip(seqs, counts, strict=True)]

    def forget(self, seq: Sequence) -> None:
        self._cursors.pop(seq, None)

    def _begin(self, seq: Sequence) -> _Cursor:
        own, name = SuffixIndex(seq.tokens, seq.num_tokens, seq.request.cache_salt), seq.branch
        self._siblings.pop(name, None)
        self._siblings = dict([*self._siblings.items(), (name, own)][-_SIBLINGS - 1 :])
        self._cursors[seq] = cursor = _Cursor(own, own)
        self._search(cursor)
        return cursor

    def _search(self, cursor: _Cursor) -> None:
        own, key = cursor.own, cursor.own.key()
        siblings = (text for text in self._siblings.values() if text.salt == own.salt)
        for text in dict.fromkeys([own, *siblings]):
            length, at = text.find(own, key, cursor.at if text is cursor.source else None)
            if length > max(cursor.length, GRAM - 1):
                cursor.source, cursor.at, cursor.length = text, at, length

    def _ahead(self, cursor: _Cursor) -> list[int]:
        if not cursor.length:
            return []
        source = cursor.source
        ahead = source.tokens[cursor.at : source.length][:LONGEST_DRAFT].tolist()
        repeats = LONGEST_DRAFT if source is cursor.own else 1  # a match that runs into itself
        return list(ahead * repeats)[:LONGEST_DRAFT]


def _grade(length: int) -> int:
    return length if length < 6 else min(length.bit_length(), 6) + 3
