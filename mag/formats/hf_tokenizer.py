"""The tokenizer of a Hugging Face folder."""

from __future__ import annotations

import contextlib
import io
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers.normalizers import BertNormalizer

from mag.errors import MagError
from mag.formats.config import Config
from mag.formats.files import damaged, open_file, quoted, read_object
from mag.formats.tokenizer import Tokenizer, valid_unicode
from mag.formats.versions import FileSet

TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "chat_template.json",
)
_TOKEN_FLAGS = ("special", "normalized", "lstrip", "rstrip", "single_word")
_GENERIC = ("PreTrainedTokenizerFast", "TokenizersBackend")
_BERT_SETTINGS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}


def hf_tokenizer(
    folder: Path, files: FileSet, config: Config, generation: Mapping[str, Any]
) -> Tokenizer:
    try:
        backend = _backend(folder / "tokenizer.json", files)
        settings = read_object(folder / "tokenizer_config.json", files)
        template = _template(folder, files, settings)
    except OSError as error:
        raise MagError(f"cannot read {error.filename or folder}: {error.strerror}") from error
    _add_declared(folder, backend, settings.get("added_tokens_decoder"))
    _follow_bert_settings(backend, settings)
    size = config.integer("vocab_size")

    def token_ids(role: str) -> list[int]:
        """The tokenizer's own choice first: config.json often names the base model's."""
        named = settings.get(f"{role}_token")
        text = named.get("content") if isinstance(named, dict) else named
        found = [backend.token_to_id(valid_unicode(text)) if isinstance(text, str) else None]
        for value in (generation.get(f"{role}_token_id"), config.get(f"{role}_token_id")):
            found += value if isinstance(value, list) else [value]
        return [i for i in found if type(i) is int and 0 <= i < size]

    bos, ends = next(iter(token_ids("bos")), None), token_ids("eos")
    tokenizer = Tokenizer(
        backend,
        byte_level="ByteLevel" in f"{backend.decoder}{backend.pre_tokenizer}",
        bos_id=bos,
        eos_id=next(iter(ends), None),
        stop_ids=ends,
        suppressed=generation.get("suppress_tokens"),
        add_bos=bool(settings.get("add_bos_token")) or backend.encode("").ids[:1] == [bos],
        chat_template=template,
    )
    count = max(tokenizer.vocab_size, max(backend.get_vocab(False).values(), default=0) + 1)
    if count > size:
        raise MagError(
            f"{folder} has a tokenizer of {count:,} tokens for a model of {size:,}: "
            "use the model's own tokenizer.json"
        )
    return tokenizer


def _backend(path: Path, files: FileSet) -> tokenizers.Tokenizer:
    text = open_file(path, files).read()
    try:
        backend = tokenizers.Tokenizer.from_str(text.decode(json.detect_encoding(text)))
        backend.no_padding()
        backend.no_truncation()
        backend.encode("A probe: \0é\U0001f642\n")  # some faults show only in use
    except KeyboardInterrupt:
        raise
    except BaseException as error:  # a panic in Rust is no `Exception`
        raise damaged(path, quoted(str(error))) from error
    return backend


def _add_declared(folder: Path, backend: tokenizers.Tokenizer, declared: object) -> None:
    """Special tokens that only tokenizer_config.json has. Left out, they would be cut as text."""
    entries = declared.items() if isinstance(declared, dict) else ()
    numbered = {int(i): t for i, t in entries if i.isascii() and i.isdigit() and len(i) < 10}
    added = backend.get_added_tokens_decoder()
    for number, entry in sorted(numbered.items()):
        text = entry.get("content") if isinstance(entry, dict) else None
        if not isinstance(text, str) or (number in added and added[number].content == text):
            continue
        flags = {flag: bool(entry.get(flag)) for flag in _TOKEN_FLAGS}
        backend.add_tokens([tokenizers.AddedToken(text := valid_unicode(text), **flags)])
        if backend.token_to_id(text) != number:
            raise MagError(
                f"{folder} has a tokenizer_config.json in which token {number} is {quoted(text)}, "
                "and a tokenizer.json in which it is not: use both from the same model"
            )


def _follow_bert_settings(backend: tokenizers.Tokenizer, settings: Mapping[str, Any]) -> None:
    """In transformers they override tokenizer.json, unless the tokenizer's class is generic."""
    normalizer = backend.normalizer
    if isinstance(normalizer, BertNormalizer) and settings.get("tokenizer_class") not in _GENERIC:
        for key, field in _BERT_SETTINGS.items():
            if isinstance(value := settings.get(key), bool):
                setattr(normalizer, field, value)


def _template(folder: Path, files: FileSet, settings: Mapping[str, Any]) -> str | None:
    if files.has(path := folder / "chat_template.jinja"):
        content = io.BytesIO(open_file(path, files).read())
        with contextlib.suppress(UnicodeDecodeError):
            if "\0" not in (text := io.TextIOWrapper(content, "utf-8-sig").read()):
                return text
        raise MagError(f"{path} is not UTF-8 text: save it as UTF-8")
    template = settings.get("chat_template")
    if isinstance(template, list):  # several, by name
        named = (t for t in template if isinstance(t, dict) and t.get("name") == "default")
        template = next(named, {}).get("template")
    template = template or read_object(folder / "chat_template.json", files).get("chat_template")
    return template if isinstance(template, str) else None
