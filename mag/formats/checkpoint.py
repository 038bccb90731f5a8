"""What every format is opened as."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, get_args

from mag.formats.config import Config
from mag.formats.files import label
from mag.formats.sentence_modules import Module
from mag.formats.tensor import Tensor
from mag.formats.tokenizer import Tokenizer
from mag.formats.versions import FileSet

Quantize = Literal["none", "q8", "q4"]
QUANTIZE: tuple[Quantize, ...] = get_args(Quantize)

_SAMPLING_RANGES = {
    "temperature": (0, 100),
    "top_k": (0, 2**31 - 1),
    "top_p": (1e-6, 1),
    "min_p": (0, 1),
    "repetition_penalty": (1e-3, 100),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
}


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """One version of a model's files. Settings and tensors go by their format's names.

    Tensors and the tokenizer are read when they are needed. If their file has been written to,
    replaced or deleted by then, that raises `FileChangedError`.
    """

    path: Path  # a GGUF file, a folder of safetensors, or a manifest of Ollama's
    format: Literal["gguf", "hf"]
    architecture: str  # GGUF's `general.architecture`, or `model_type` of config.json
    config: Config = field(repr=False)
    tensors: Mapping[str, Tensor] = field(repr=False)
    quantize: Quantize  # what to do to float matrices on reading them
    quant: str  # a label, such as "Q4_K_M" or "q8"
    identity: str  # differs whenever the content of any of its files may
    sampling_defaults: Mapping[str, Any]  # by the field names of `SamplingOptions`
    load_tokenizer: Callable[[], Tokenizer] = field(repr=False)
    files: FileSet = field(default_factory=FileSet, repr=False, kw_only=True)
    # Of a folder: what sentence-transformers runs after the model, and with which settings.
    modules: tuple[Module, ...] = field(default=(), repr=False, kw_only=True)
    module_settings: Callable[[], Config] | None = field(default=None, repr=False, kw_only=True)
    projector: Path | None = field(default=None, kw_only=True)  # an `mmproj` file that is its own

    @property
    def label(self) -> str:
        """What a message calls it."""
        return label(self.path)

    def changed(self) -> bool:
        """Whether any file is no longer what was opened. It costs a `stat` for each."""
        return self.files.changed()

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return self.load_tokenizer()


def usable_sampling(advice: Mapping[str, Any]) -> dict[str, Any]:
    """The publisher's sampling advice, less whatever is unknown or out of range."""
    usable = {}
    for name, (low, high) in _SAMPLING_RANGES.items():
        value: Any = advice.get(name)
        if type(value) in (int, float) and low <= value <= high:
            usable[name] = int(value) if name == "top_k" else round(float(value), 6)
    return usable
