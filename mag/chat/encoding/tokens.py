"""Segments to tokens, at the cost of the new ones only.

A tokenizer cuts text at special tokens first and treats each part alone. So the tokens of each
segment can be remembered, and together they equal those of the whole text.
"""

import hashlib
import threading
from array import array
from collections import OrderedDict
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from mag.chat.encoding.overflow import refuse_far_too_long
from mag.chat.encoding.replies import Replies, Spelling
from mag.chat.templates.template import Segment
from mag.formats.tokenizer import Tokenizer

_MEMO_TOKENS = 2 << 20  # some thirty agents at 64k tokens, in about 10 MB


class Encoder:
    """A tokenizer of prompts that remembers the segments and replies it has seen."""

    def __init__(self, tokenizer: Tokenizer, replies_file: Path | None = None) -> None:
        self._tokenizer = tokenizer
        self.replies = Replies(tokenizer, replies_file)
        self._memo: OrderedDict[bytes, array[int]] = OrderedDict()  # by the digest of a text
        self._size = 0
        self._lock = threading.Lock()
        added = tokenizer.backend.get_added_tokens_decoder()
        self._eats_left = {token for token, entry in added.items() if entry.lstrip}
        self._eats_right = {token for token, entry in added.items() if entry.rstrip}

    def encode(self, segments: Sequence[Segment]) -> tuple[list[list[int]], bytes]:
        """The tokens of each segment, and the key under which to remember a reply to them."""
        pieces: list[list[int]] = []
        before = hashlib.blake2b(digest_size=16)  # of the segments so far
        key = b""
        following: list[tuple[Spelling, int]] = []  # replies that match so far, and up to where
        for segment in self._stripped(segments):
            key = before.digest()
            following += [(reply, 0) for reply in self.replies.after(key)]
            content = segment.encode() if isinstance(segment, str) else segment
            before.update(content if isinstance(content, bytes) else b"\xff%d\xff" % content)
            spans = [(reply, at, reply.match(content, at)) for reply, at in following]
            following = [(reply, end) for reply, _, end in spans if end is not None]
            if isinstance(segment, int):
                pieces.append([segment])
            elif following:
                reply, start, end = next(span for span in spans if span[2] is not None)
                pieces.append(reply.tokens[start:end].tolist())
            elif pieces:
                pieces.append(self._text(segment))
            else:  # some tokenizers put a space before a prompt's first text alone
                pieces.append(self._tokenizer.encode(segment, special=False))
        return pieces, key

    def put_away(self) -> None:
        """Free all that it remembers, but for what the replies' file keeps."""
        with self._lock:
            self._memo, self._size = OrderedDict(), 0
        self.replies.put_away()

    def refuse_far_too_long(self, segments: Sequence[Segment], limit: int) -> None:
        texts = [segment for segment in segments if isinstance(segment, str)]
        refuse_far_too_long(texts, limit, self._text)

    def _stripped(self, segments: Sequence[Segment]) -> Sequence[Segment]:
        """Some special tokens take the white space beside them."""
        if not self._eats_left and not self._eats_right:
            return segments
        result = list(segments)
        for index, segment in enumerate(segments):
            if isinstance(segment, str):
                if index and segments[index - 1] in self._eats_right:
                    segment = segment.lstrip()
                if index + 1 < len(segments) and segments[index + 1] in self._eats_left:
                    segment = segment.rstrip()
                result[index] = segment
        return result

    def _text(self, text: str) -> list[int]:
        key = hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=16).digest()
        with self._lock:
            if (known := self._memo.get(key)) is not None:
                self._memo.move_to_end(key)
                return known.tolist()
        tokens = self._tokenizer.encode(text, special=False, follows=True)
        with self._lock:
            if key not in self._memo:
                self._memo[key] = array("i", tokens)
                self._size += _weight(tokens)
            while self._size > _MEMO_TOKENS:
                self._size -= _weight(self._memo.popitem(last=False)[1])
        return tokens


def raw_prompt(tokenizer: Tokenizer, text: str, limit: int) -> list[int]:
    """For a caller who applies the template itself, so special tokens are read as such."""
    encode = partial(tokenizer.encode, special=True)
    refuse_far_too_long([text], limit, encode)
    tokens, bos = encode(text), tokenizer.bos_id
    lacks_bos = tokenizer.add_bos and tokens[:1] != [bos]
    return [bos, *tokens] if lacks_bos and bos is not None else tokens


def _weight(tokens: Sequence[int]) -> int:
    return len(tokens) + 64  # an entry takes as much as so many tokens
