"""What Ollama's files leave out of a tokenizer's settings, or spell in another way."""

from __future__ import annotations

import base64
import re
from collections.abc import Sequence
from typing import Any

from mag.formats.config import Config
from mag.formats.files import damaged
from mag.formats.gguf_header import Strings
from mag.formats.ollama.contents import from_ollama

# Its converter knows few pre-tokenizers, and calls the others "default". These families have one.
_PRE = {
    "gpt-oss": "gpt-4o",
    "mistral3": "tekken",
    "qwen3next": "qwen2",
    **dict.fromkeys(("nemotron_h", "nemotron_h_moe"), "pixtral"),
    **dict.fromkeys(("lfm2", "lfm2moe"), "lfm2"),
}
# Llama-style models differ, so there the vocabulary must tell: its size, and a token at its place.
_PRE_BY_VOCABULARY = {
    (128256, 128009, "<|eot_id|>"): "llama-bpe",
    (131072, 3, "[INST]"): "tekken",
    (49152, 1, "<|im_start|>"): "smollm",
}
_PADDING = re.compile(r"\[PAD\d+\]")
_USER_DEFINED, _UNUSED = 4, 5  # token types


def respelled(file: Config, architecture: str, tokens: Sequence[str]) -> Config:
    """With llama.cpp's values. `architecture` is llama.cpp's too."""
    own, changes = from_ollama(file.values), dict[str, Any]()
    unnamed = file.get("tokenizer.ggml.pre") in (None, "", "default")
    if file.get("tokenizer.ggml.model") == "gpt2":
        if own and architecture in _PRE:
            changes["pre"] = _PRE[architecture]
        elif unnamed and architecture == "llama":
            for (size, at, text), pre in _PRE_BY_VOCABULARY.items():
                if len(tokens) == size and tokens[at] == text:
                    changes["pre"] = pre
    if own and isinstance(types := file.get("tokenizer.ggml.token_type"), list):
        changes["token_type"] = types = [*types]
        for at, (token, kind) in enumerate(zip(tokens, types, strict=False)):
            if kind == _USER_DEFINED and _PADDING.fullmatch(token):
                types[at] = _UNUSED
    if isinstance(letters := file.get("tokenizer.ggml.precompiled_charsmap"), Strings):
        try:
            changes["precompiled_charsmap"] = base64.b64decode("".join(letters.read()))
        except ValueError as error:
            raise damaged(file.path, "its table of characters is not base64") from error
    spelt = {f"tokenizer.ggml.{key}": value for key, value in changes.items()}
    return Config(file.path, {**file.values, **spelt})
