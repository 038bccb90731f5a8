"""Builds the tokenizer that a GGUF file describes, or refuses one that it cannot be sure of.

A wrong tokenizer fails silently: the model reads text cut as it never was in training.
"""

from __future__ import annotations

from collections.abc import Callable, Container
from dataclasses import dataclass, replace

import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers

from mag.errors import MagError
from mag.formats import gguf_encoder_tokenizer as encoders
from mag.formats.config import Config
from mag.formats.files import damaged, label, quoted
from mag.formats.gguf_header import Strings
from mag.formats.ollama.tokenizer import respelled
from mag.formats.tokenizer import Tokenizer

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4  # token types
_NORMALISERS = ("remove_extra_whitespaces", "precompiled_charsmap")
# Published files of Gemma 4 have some of these as normal tokens, so that a reply would not end.
_GEMMA_CONTROL = ("<pad>", "<eos>", "<bos>", "<|turn>", "<turn|>", "<|tool_response>")
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _words(letters: str, digits: str) -> str:
    return (
        rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?[{letters}]+|{digits}"
        rf"| ?[^\s{letters}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


@dataclass(frozen=True)
class _Splitting:
    """How text is cut up before merging. The file gives only a name for it."""

    patterns: tuple[str, ...]
    whole_words: bool = False  # a piece that is in the vocabulary skips merging
    add_bos: bool = False  # unless the file says


_DIGITS_FIRST = _Splitting((r"\p{N}", _GPT2))
_LLAMA3 = _Splitting((_words(r"\p{L}", r"\p{N}{1,3}"),), whole_words=True, add_bos=True)
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def _by_case(ending: str, digits: str) -> str:
    lead = r"[^\r\n\p{L}\p{N}]?"
    return (
        rf"{lead}{_UPPER}*{_LOWER}+{ending}|{lead}{_UPPER}+{_LOWER}*{ending}|{digits}"
        r"| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


_TEKKEN = _Splitting((_by_case("", r"\p{N}"),), whole_words=True, add_bos=True)
_O200K = _Splitting((_by_case("(?i:'s|'t|'re|'ve|'m|'ll|'d)?", r"\p{N}{1,3}"),))
_SPLITTINGS = {
    "gpt-2": _Splitting((_GPT2,)),
    "roberta-bpe": _Splitting((_GPT2,)),
    "smollm": _DIGITS_FIRST,
    "refact": _DIGITS_FIRST,
    "starcoder": _DIGITS_FIRST,
    "llama-bpe": _LLAMA3,
    "llama3": _LLAMA3,
    "lfm2": _LLAMA3,
    "smaug-bpe": replace(_LLAMA3, add_bos=False),
    "glm4": replace(_LLAMA3, add_bos=False),
    "minimax-m2": _O200K,
    "gpt-4o": _O200K,
    "tekken": _TEKKEN,
    "pixtral": _TEKKEN,
    "qwen2": _Splitting((_words(r"\p{L}", r"\p{N}"),)),
    "qwen35": _Splitting((_words(r"\p{L}\p{M}", r"\p{N}"),)),
}


def gguf_tokenizer(
    file: Config,
    architecture: str = "",
    stand_in: Callable[[Container[str]], str | None] | None = None,
) -> Tokenizer:
    """`stand_in` gives a chat template for a file that has none, from its special tokens."""
    tokens = _strings(file, "tokenizer.ggml.tokens")
    file = respelled(file, architecture, tokens)
    model = _model(file)
    types = _numbers(file, "tokenizer.ggml.token_type", len(tokens))
    vocabulary = {token: i for i, token in enumerate(tokens)}
    if len(vocabulary) < len(tokens):
        raise damaged(file.path, "its vocabulary holds a token twice")
    add_bos = file.get("tokenizer.ggml.add_bos_token")
    if model == "gpt2":
        splitting = _SPLITTINGS[file.text("tokenizer.ggml.pre")]
        backend = _byte_level(file, vocabulary, splitting)
        add_bos = splitting.add_bos if add_bos is None else add_bos
    elif model == "bert":
        backend = encoders.word_pieces(file, tokens, [kind == _CONTROL for kind in types])
    elif model == "t5":
        scores = _numbers(file, "tokenizer.ggml.scores", len(tokens))
        backend = encoders.unigram(file, tokens, scores)
    elif model == "gemma4":  # its scores are dummies, and it needs BOS whatever the file says
        backend, add_bos = _pieces(file, vocabulary, _merges(file, vocabulary), prefix=False), True
        for at in (vocabulary[text] for text in _GEMMA_CONTROL if text in vocabulary):
            types[at] = _CONTROL if types[at] == _NORMAL else types[at]
    else:
        prefix = file.get("tokenizer.ggml.add_space_prefix") is not False
        backend = _pieces(file, vocabulary, _ranked(file, vocabulary, types), prefix=prefix)
        add_bos = add_bos is None or add_bos
    added = {
        token: AddedToken(token, special=kind != _USER_DEFINED, normalized=False)
        for token, kind in zip(tokens, types, strict=True)
        if kind in (_UNKNOWN, _CONTROL, _USER_DEFINED) and (model != "bert" or kind == _CONTROL)
    }
    backend.add_tokens(list(added.values()))
    template = file.text("tokenizer.chat_template", default="") or None
    backend.post_processor = encoders.framing(file, model)

    def token_ids(*roles: str) -> list[int]:
        """Ollama lists further tokens of a role under the plural."""
        found = [file.get(f"tokenizer.ggml.{role}_token_id") for role in roles]
        for role in roles:
            more = file.get(f"tokenizer.ggml.{role}_token_ids")
            found += more if isinstance(more, list) else []
        return [i for i in found if type(i) is int and 0 <= i < len(tokens)]

    return Tokenizer(
        backend,
        byte_level=model == "gpt2",
        bos_id=next(iter(token_ids("bos")), None),
        eos_id=next(iter(token_ids("eos")), None),
        stop_ids=token_ids("eos", "eot", "eom"),
        suppressed=file.get("tokenizer.ggml.suppress_tokens"),
        add_bos=bool(add_bos),
        chat_template=template or (stand_in(added) if stand_in else None),
    )


def _model(file: Config) -> str:
    """The kind of tokenizer. Its model and its pre-tokenizer must be a pair that is known."""
    stated = file.get("tokenizer.ggml.model")
    if file.get("general.architecture") == "bert" and stated in ("bert", "t5"):
        return str(stated)  # neither has a choice of pre-tokenizer
    file.expect("tokenizer.ggml.model", "gpt2", "llama", "gemma4")
    model = file.text("tokenizer.ggml.model")
    pre = file.text("tokenizer.ggml.pre", default=None if model == "gpt2" else "default")
    if model == "llama" and "gemma4" in (pre, file.get("general.architecture")):
        model = "gemma4"  # as Ollama spells it, and the first converters did
    known = {"gpt2": _SPLITTINGS, "llama": ("default",), "gemma4": ("default", "gemma4")}
    if pre not in known[model]:
        raise _unsure(file, f"needs the pre-tokenizer {quoted(pre)} on a {quoted(model)} tokenizer")
    for key in _NORMALISERS:
        if file.get(f"tokenizer.ggml.{key}"):
            raise _unsure(file, f"has its tokenizer rewrite text ({key})")
    return model


def _unsure(file: Config, problem: str) -> MagError:
    return MagError(
        f"{label(file.path)} {problem}, which is not supported: use the model's safetensors release"
    )


def _merges(file: Config, vocabulary: dict[str, int]) -> list[tuple[str, str]]:
    merges = []
    for merge in _strings(file, "tokenizer.ggml.merges"):
        left, _, right = merge.partition(" ")
        if not (left in vocabulary and right in vocabulary and left + right in vocabulary):
            raise damaged(file.path, f"its merge {quoted(merge)} is not in its vocabulary")
        merges.append((left, right))
    return merges


def _byte_level(
    file: Config, vocabulary: dict[str, int], splitting: _Splitting
) -> tokenizers.Tokenizer:
    model = models.BPE(vocabulary, _merges(file, vocabulary), ignore_merges=splitting.whole_words)
    backend = tokenizers.Tokenizer(model)
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
    spell = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, spell])
    backend.decoder = decoders.ByteLevel()
    return backend


def _ranked(file: Config, vocabulary: dict[str, int], types: list[float]) -> list[tuple[str, str]]:
    """SentencePiece joins the pair that makes the best-scored token, so scores rank the merges.

    A converter that had only a tokenizer.json writes dummies: one number, or each token's id.
    """
    scores = _numbers(file, "tokenizer.ggml.scores", len(vocabulary))
    normal = {i: score for i, score in enumerate(scores) if types[i] == _NORMAL}
    if len(set(normal.values())) < 2 or all(i == score for i, score in normal.items()):
        if not file.get("tokenizer.ggml.merges"):
            raise _unsure(file, "has a tokenizer with dummy scores and no merges")
        return _merges(file, vocabulary)
    return [
        (token[:cut], token[cut:])
        for token in sorted(vocabulary, key=lambda token: -scores[vocabulary[token]])
        for cut in range(1, min(len(token), 256))
        if token[:cut] in vocabulary and token[cut:] in vocabulary
    ]


def _pieces(
    file: Config, vocabulary: dict[str, int], merges: list[tuple[str, str]], *, prefix: bool
) -> tokenizers.Tokenizer:
    """Merges over whole texts, spelt as SentencePiece does. `prefix` puts a space before one."""
    if any(f"<0x{byte:02X}>" not in vocabulary for byte in range(128, 192)):
        raise _unsure(file, "has a vocabulary without byte tokens, which would drop rare letters")
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    steps: list[normalizers.Normalizer] = [normalizers.Replace(" ", "\u2581")]
    if prefix:
        steps.append(normalizers.Prepend("\u2581"))
    backend.normalizer = normalizers.Sequence(steps)
    backend.decoder = decoders.Sequence(
        [decoders.Replace("\u2581", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    return backend


def _strings(file: Config, key: str) -> list[str]:
    value = file.get(key)
    if not isinstance(value, Strings):
        raise damaged(file.path, f"it has no list {key}")
    return value.read()


def _numbers(file: Config, key: str, count: int) -> list[float]:
    value = file.get(key)
    listed = isinstance(value, list) and all(isinstance(first, int | float) for first in value[:1])
    if not listed or len(value) != count:
        raise damaged(file.path, f"{key} does not have a number for each token")
    return list(value)
