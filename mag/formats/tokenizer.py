"""Text to tokens and back, the same for every format."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping, Sequence

import tokenizers
from tokenizers.models import BPE, Unigram, WordPiece
from tokenizers.pre_tokenizers import Metaspace, PreTokenizer

# Files name one end token, and often not the one that ends a turn of chat.
_STOP_TEXTS = (
    *("<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>"),
    *("<eos>", "<turn|>", "<|tool_response>"),  # Gemma 4 awaits a tool's result within its turn
    *("<|return|>", "<|call|>"),  # Harmony's
)
_OLD_END = "</s>"  # stops only as a control token: to Gemma it is an HTML tag
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_SURROGATE = re.compile("[\ud800-\udfff]")


def valid_unicode(text: str) -> str:
    """Lone surrogates become U+FFFD. JSON can carry halves of pairs, and UTF-8 cannot."""
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError:
            return _SURROGATE.sub("\ufffd", text)
    return text


def _byte_alphabet() -> dict[str, bytes]:
    """Byte-level vocabularies spell printable bytes as themselves, and the rest from U+0100 on."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = sorted(set(range(256)) - set(printable))
    codes = [*printable, *range(256, 256 + len(others))]
    return {chr(code): bytes([b]) for code, b in zip(codes, printable + others, strict=True)}


_BYTES = _byte_alphabet()


def _without_added(backend: tokenizers.Tokenizer, splitter: PreTokenizer) -> tokenizers.Tokenizer:
    plain = tokenizers.Tokenizer(backend.model)  # shares the vocabulary
    plain.normalizer, plain.pre_tokenizer = backend.normalizer, splitter
    return plain


class Tokenizer:
    """A model's vocabulary and its special tokens.

    Safe to share between threads. Encoding does not hold the GIL.
    """

    def __init__(
        self,
        backend: tokenizers.Tokenizer,
        *,
        byte_level: bool,
        bos_id: int | None = None,
        eos_id: int | None = None,
        stop_ids: Collection[int] = (),
        suppressed: object = None,
        add_bos: bool = False,
        chat_template: str | None = None,
    ) -> None:
        """Without `byte_level`, tokens are spelt as SentencePiece spells them.

        `suppressed` is the publisher's list of tokens never to be sampled, as the file has it.
        """
        backend.no_padding()
        backend.no_truncation()
        if isinstance(backend.model, BPE | Unigram):
            # Its cache of words outlasts an unload, and BPE's takes up to 70 MiB in each thread.
            backend.model._resize_cache(0)
        added = backend.get_added_tokens_decoder()
        self.backend = backend
        self.vocab_size: int = max(backend.get_vocab_size(False), max(added, default=0) + 1)
        self.special: Mapping[str, int] = {token.content: i for i, token in added.items()}
        self.control_ids: frozenset[int] = frozenset(i for i, t in added.items() if t.special)
        self.bos_id, self.eos_id = bos_id, eos_id
        stops = (eos_id, *stop_ids, *map(self.special.get, _STOP_TEXTS))
        old_end = self.control_ids & {self.special.get(_OLD_END)}
        self.stop_ids = frozenset(i for i in stops if i is not None) | old_end
        if "<|return|>" in self.special:  # in Harmony, a reply goes on after the end of a message
            self.stop_ids -= {self.special.get("<|end|>")}
        listed = suppressed if isinstance(suppressed, list) else ()
        self.suppressed_ids = frozenset(
            i for i in listed if type(i) is int and 0 <= i < self.vocab_size
        )
        self.add_bos = add_bos and bos_id is not None
        self.chat_template = chat_template

        self._byte_level = byte_level
        self._special_ids = frozenset(added)
        if isinstance(backend.model, WordPiece | Unigram):  # plain text may be unknown to them
            self._special_ids -= {token.id for token in backend.model.tokenize("\U0010fffd")}
        self._bytes: dict[int, bytes] = {i: text.encode() for text, i in self.special.items()}
        self._plain = self._following = _without_added(backend, backend.pre_tokenizer)
        spaces = backend.pre_tokenizer
        if isinstance(spaces, Metaspace) and spaces.prepend_scheme == "first":
            unprefixed = Metaspace(spaces.replacement, "never", spaces.split)
            self._following = _without_added(backend, unprefixed)

    def encode(self, text: str, *, special: bool, follows: bool = False) -> list[int]:
        """Without `special`, the text of a special token stays plain text. Never adds BOS.

        Plain text that `follows` a special token lacks the space that some put before a whole text.
        """
        plain = self._following if follows else self._plain
        backend, text = self.backend if special else plain, valid_unicode(text)
        ids: list[int] = backend.encode_batch_fast([text], add_special_tokens=False)[0].ids
        return ids if special else self._harmless(ids)

    def encode_plain(self, texts: Sequence[str]) -> list[list[int]]:
        """`encode` without `special`, for many texts at once."""
        whole = list(map(valid_unicode, texts))
        found = (e.ids for e in self._plain.encode_batch_fast(whole, add_special_tokens=False))
        return [self._harmless(ids) for ids in found]

    def token_bytes(self, token: int) -> bytes:
        """Empty for the ids with which a model pads its vocabulary."""
        if token not in self._bytes:
            if not 0 <= token < self.vocab_size:
                return b""
            self._bytes[token] = self._spelt(self.backend.id_to_token(token) or "")
        return self._bytes[token]

    def decode(self, ids: Iterable[int]) -> str:
        return b"".join(map(self.token_bytes, ids)).decode(errors="replace")

    def _spelt(self, piece: str) -> bytes:
        if self._byte_level:
            return b"".join(_BYTES.get(letter) or letter.encode() for letter in piece)
        if match := _BYTE_TOKEN.fullmatch(piece):
            return bytes.fromhex(match[1])
        return piece.replace("\u2581", " ").encode()

    def _harmless(self, ids: list[int]) -> list[int]:
        if self._special_ids.isdisjoint(ids):
            return ids
        return [part for token in ids for part in self._unmerged(token)]

    def _unmerged(self, token: int) -> list[int]:
        """A special token that the merges happen to reach goes back to its letters."""
        if token not in self._special_ids:
            return [token]
        model = self._plain.model
        return [part.id for letter in model.id_to_token(token) for part in model.tokenize(letter)]
