"""The WordPiece and Unigram tokenizers that GGUF files describe, which only encoders use."""

from __future__ import annotations

from collections.abc import Sequence

import tokenizers
from tokenizers import Regex, models, normalizers, pre_tokenizers, processors

from mag.formats.config import Config
from mag.formats.files import damaged, quoted

_SPACE = "\u2581"


def word_pieces(
    file: Config, tokens: Sequence[str], control: Sequence[bool]
) -> tokenizers.Tokenizer:
    """The file marks the pieces that begin a word, where BERT marks the others."""
    spelt = [
        token if special else token[1:] if token.startswith(_SPACE) else f"##{token}"
        for token, special in zip(tokens, control, strict=True)
    ]
    unknown = spelt[_token(file, "unknown")]
    backend = tokenizers.Tokenizer(
        models.WordPiece({token: i for i, token in enumerate(spelt)}, unk_token=unknown)
    )
    accents = file.get("tokenizer.ggml.normalizer.strip_accents")
    backend.normalizer = normalizers.BertNormalizer(
        lowercase=file.get("tokenizer.ggml.normalizer.lowercase") is not False,
        strip_accents=accents if isinstance(accents, bool) else None,
    )
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    return backend


def unigram(file: Config, tokens: Sequence[str], scores: Sequence[float]) -> tokenizers.Tokenizer:
    """XLM-RoBERTa's."""
    pieces = list(zip(tokens, map(float, scores), strict=True))
    backend = tokenizers.Tokenizer(models.Unigram(pieces, _token(file, "unknown"), False))
    steps: list[normalizers.Normalizer] = []
    if table := file.get("tokenizer.ggml.precompiled_charsmap"):
        try:
            steps.append(normalizers.Precompiled(bytes(byte & 255 for byte in table)))
            steps[0].normalize_str("A probe: \0é\U0001f642\n")
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # a panic in Rust is no `Exception`
            raise damaged(file.path, f"its table of characters: {quoted(str(error))}") from error
    if file.get("tokenizer.ggml.remove_extra_whitespaces"):
        steps += [normalizers.Strip(), normalizers.Replace(Regex(" {2,}"), " ")]
    backend.normalizer = normalizers.Sequence(steps)
    prefix = file.get("tokenizer.ggml.add_space_prefix") is not False
    backend.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, "always" if prefix else "never")
    return backend


def framing(file: Config, model: str) -> processors.PostProcessor | None:
    """The special tokens around an input, or a pair. None for a model that generates."""
    if file.get("general.architecture") != "bert":
        pools = file.get(f"{file.get('general.architecture')}.pooling_type")
        if not (pools and file.get("tokenizer.ggml.add_eos_token")):
            return None
        return processors.TemplateProcessing("$A end", None, [("end", _token(file, "eos"))])
    first, end = ("first", _token(file, "cls", "bos")), ("end", _token(file, "seperator", "eos"))
    pair = "first $A end $B:1 end:1" if model == "bert" else "first $A end end $B end"
    return processors.TemplateProcessing("first $A end", pair, [first, end])


def _token(file: Config, *roles: str) -> int:
    keys = [f"tokenizer.ggml.{role}_token_id" for role in roles]
    token = file.integer(*keys, least=0)
    if token >= len(file.get("tokenizer.ggml.tokens")):
        raise damaged(file.path, f"{keys[-1]} is not in its vocabulary")
    return token
