"""A GGUF file's settings and tensors, on their way from one layout to another."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mag.errors import MagError
from mag.formats.config import Config
from mag.formats.files import damaged, label, quoted
from mag.formats.tensor import Tensor

OWN_ARCHITECTURES = ("gptoss", "glm4moelite", "nemotron_h_omni")  # which llama.cpp does not know


def from_ollama(settings: Mapping[str, Any]) -> bool:
    """Whether Ollama's converter wrote a file, which does not say so.

    No other converter writes these flags, or gives these kinds of token their ids for scores.
    """
    flags = (f"tokenizer.ggml.add_{role}_token" for role in ("unknown", "padding"))
    scores = settings.get("tokenizer.ggml.scores")
    numbered = isinstance(scores, list) and scores[:3] == [0, 1, 2]
    architecture, model = settings.get("general.architecture"), settings.get("tokenizer.ggml.model")
    unscored = model in ("gpt2", "bert") or architecture == "gemma4"
    return (
        architecture in OWN_ARCHITECTURES
        or any(flag in settings for flag in flags)
        or (numbered and unscored)
    )


@dataclass
class Contents:
    """Its architecture, its settings without that prefix, and its tensors."""

    path: Path
    architecture: str
    settings: dict[str, Any]
    tensors: dict[str, Tensor]

    @property
    def config(self) -> Config:
        return Config(self.path, self.settings)

    def matching(self, pattern: str) -> list[tuple[str, Tensor]]:
        """The tensors whose whole names match."""
        matches = re.compile(pattern).fullmatch
        return [(name, tensor) for name, tensor in self.tensors.items() if matches(name)]

    def rows_of(self, pattern: str) -> int | None:
        """Those of the first such matrix, or of each matrix in the first such stack."""
        return next((t.shape[-2] for _, t in self.matching(pattern) if len(t.shape) > 1), None)

    def put(self, name: str, tensor: Tensor) -> None:
        if self.tensors.setdefault(name, tensor) is not tensor:
            raise damaged(self.path, f"it holds tensor {quoted(name)} under two names")

    def rename(self, pattern: str, replacement: str) -> None:
        for name, _ in self.matching(pattern):
            self.put(re.sub(f"^{pattern}$", replacement, name), self.tensors.pop(name))

    def split(self, name: str, fused: str, parts: Mapping[str, Tensor]) -> None:
        """Each part takes the tensor's name, with its own key in the place of `fused`."""
        del self.tensors[name]
        for key, part in parts.items():
            self.put(name.replace(fused, key), part)

    def unsure(self, what: str) -> MagError:
        return MagError(
            f"{label(self.path)} does not give {what}, which Ollama's converter left out: "
            "use the model's safetensors, or a GGUF file from Hugging Face"
        )

    def misshapen(self, tensor: Tensor) -> MagError:
        found = f"{tensor.encoding.name} of shape {quoted(tensor.shape)}"
        return damaged(self.path, f"tensor {quoted(tensor.name)} cannot be {found}")
