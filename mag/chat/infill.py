"""Fill-in-the-middle: the prompt for a gap in a file, and where an editor wants its reply ended."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from mag.chat.encoding.overflow import refuse_far_too_long
from mag.chat.format import RenderedPrompt
from mag.engine import InvalidRequestError, ModelSpec

# The tokens before the prefix, the suffix and the middle, as vocabularies spell them.
_SPELLINGS = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, CodeGemma
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite
    ("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),  # SantaCoder
    tuple(f"<\uff5cfim\u2581{word}\uff5c>" for word in ("begin", "hole", "end")),  # DeepSeek
    ("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM
    ("\u2581<PRE>", "\u2581<SUF>", "\u2581<MID>"),  # CodeLlama
    ("<PRE>", "<SUF>", "<MID>"),
)
_MISTRAL = ("[PREFIX]", "[SUFFIX]")  # its suffix comes first, and the middle just goes on
_REPOSITORY = ("<|repo_name|>", "<repo_name>", "<|fim_repo|>")
_FILE = ("<|file_sep|>", "<file_sep>", "<|file_separator|>")
_ENDS = (
    *("<|fim_pad|>", "<fim_pad>", "<fim-pad>", "\u2581<EOT>", "<EOT>", "<|EOT|>"),
    *("<reponame>", "<filename>", "[MIDDLE]"),
)
_SENTINEL = "\0"  # merges with nothing


class Snippet(NamedTuple):
    """Text from elsewhere in the project."""

    filename: str
    text: str


@dataclass(frozen=True)
class Gap:
    """The place in a file that is to be filled."""

    prefix: str
    suffix: str
    snippets: tuple[Snippet, ...] = ()


class InfillFormat:
    """One model's fill-in tokens: those that a GGUF file names, or else known spellings."""

    def __init__(self, model: ModelSpec) -> None:
        """Raises `InvalidRequestError` for a model that has none."""
        tokenizer, config = model.tokenizer, model.checkpoint.config
        self._tokenizer, spelt = tokenizer, tokenizer.backend.token_to_id

        def named(*roles: str) -> int | None:
            token = config.get(*(f"tokenizer.ggml.{role}_token_id" for role in roles))
            return token if type(token) is int and 0 <= token < tokenizer.vocab_size else None

        def first(role: str, spellings: tuple[str, ...]) -> int | None:
            found = (named(role), *map(tokenizer.special.get, spellings))
            return next((token for token in found if token is not None), None)

        stated = [
            named("fim_pre", "prefix"),
            named("fim_suf", "suffix"),
            named("fim_mid", "middle"),
        ]
        mistral = [tokenizer.special.get(text) for text in _MISTRAL]
        choices = [stated, *([spelt(text) for text in texts] for texts in _SPELLINGS), mistral]
        marks = next((ids for ids in choices if None not in ids), None)
        if marks is None:
            raise InvalidRequestError(
                f"{model.id} has no fill-in-the-middle tokens: use a model that was trained for "
                "code completion, or send only the text before the cursor to /v1/completions"
            )
        self._marks = [token for token in marks if token is not None]
        self._suffix_first = marks[:2] == mistral
        self._repository, self._file = first("fim_rep", _REPOSITORY), first("fim_sep", _FILE)
        ends = (*marks, self._repository, self._file, named("fim_pad"), *map(spelt, _ENDS))
        self.ends = frozenset(token for token in ends if token is not None)  # of a reply
        self._adds_space = tokenizer.decode(tokenizer.encode("a", special=False)) == " a"

    def prompt(self, gap: Gap, limit: int) -> RenderedPrompt:
        """What changes least from one keystroke to the next comes first, for the prefix cache."""
        texts = [gap.prefix, gap.suffix, *(text for snippet in gap.snippets for text in snippet)]
        refuse_far_too_long(texts, limit, self._text)
        bos = self._tokenizer.bos_id
        tokens = [bos] if self._tokenizer.add_bos and bos is not None else []
        tokens += self._snippets(gap.snippets)
        resume_points = {len(tokens)} if gap.snippets else set()
        prefix = [self._marks[0], *self._plain(gap.prefix)]  # as the start of a text, with a space
        suffix = [self._marks[1], *self._text(gap.suffix)]
        if self._suffix_first:
            tokens += suffix
        resume_points.add(len(tokens) + self._last_line(prefix))
        tokens += prefix if self._suffix_first else [*prefix, *suffix, self._marks[2]]
        return RenderedPrompt(tokens, resume_points=tuple(sorted(resume_points - {0})))

    def _snippets(self, snippets: tuple[Snippet, ...]) -> list[int]:
        """As the files of a repository, where the model has tokens for that."""
        if self._file is None or not snippets:
            return [t for name, text in snippets for t in self._text(f"{name}\n{text}\n")]
        tokens = [] if self._repository is None else [self._repository, *self._text("project\n")]
        for name, text in (*snippets, Snippet("", "")):  # the last is the file with the gap
            tokens += [self._file, *self._text(f"{name or 'untitled'}\n{text}")]
        return tokens

    def _last_line(self, tokens: list[int]) -> int:
        """The place of the last line break. Typing changes nothing before it."""
        places = range(len(tokens) - 1, 0, -1)
        return next((at for at in places if b"\n" in self._tokenizer.token_bytes(tokens[at])), 0)

    def _text(self, text: str) -> list[int]:
        """Without the space that SentencePiece puts before a text."""
        if not self._adds_space:
            return self._plain(text)
        return self._plain(_SENTINEL + text)[len(self._plain(_SENTINEL)) :]

    def _plain(self, text: str) -> list[int]:
        """Some files list fill-in tokens as ordinary ones, which go back to their letters."""
        tokens, model = self._tokenizer.encode(text, special=False), self._tokenizer.backend.model
        if self.ends.isdisjoint(tokens):
            return tokens

        def letters(token: int) -> list[int]:
            return [part.id for one in model.id_to_token(token) for part in model.tokenize(one)]

        return [part for t in tokens for part in (letters(t) if t in self.ends else [t])]


class LineLimits:
    """A `TextLimit`: the block that the cursor is in, and the time that a typist will wait.

    A reply ends at the first line after its first that is indented less than `indent` characters,
    and at the first line break more than `seconds` after its first token. 0 turns either off.
    """

    def __init__(
        self, indent: int, seconds: float, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.reached = False
        self._indent, self._seconds, self._clock = indent, seconds, clock
        self._began: float | None = None
        self._owed = 0  # of the indentation of the line that has just begun

    def push(self, text: str) -> str:
        if self.reached:
            return ""
        for at, character in enumerate(text):
            if self._owed and character not in " \t":
                self.reached = True
                return text[:at]
            self._owed = self._indent if character == "\n" else max(self._owed - 1, 0)
        now = self._clock()
        if self._began is None:
            self._began = now
        self.reached = "\n" in text and 0 < self._seconds < now - self._began
        return text
