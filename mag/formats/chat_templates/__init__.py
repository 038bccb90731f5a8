"""mag's own chat templates, for GGUF files that have none.

Ollama writes several families' prompts in Go, and its converter does not read chat_template.jinja.
These lay a conversation out as the family's published template does. Where that explains tools in
prose, they do so in other words.
"""

from __future__ import annotations

from collections.abc import Container, Iterator
from dataclasses import dataclass
from pathlib import Path

from mag.formats.config import Config


@dataclass(frozen=True)
class Prompts:
    """What a manifest of Ollama's says of a model's prompts."""

    renderer: str = ""
    go_template: str = ""


@dataclass(frozen=True)
class Style:
    """A family's way of chatting."""

    markers: tuple[str, ...]  # special tokens that it needs. The first is in every prompt
    files: tuple[str, ...]  # which are joined
    switches: tuple[str, ...] = ()  # variables that are set in them

    @property
    def source(self) -> str:
        texts = (
            Path(__file__).with_name(f"{name}.jinja").read_text("utf-8") for name in self.files
        )
        return "".join([*(f"{{%- set {name} = true %}}" for name in self.switches), *texts])


_CHATML = "<|im_start|>", "<|im_end|>"
_QWEN = *_CHATML, "<tool_call>"
_GEMMA = "<|turn>", "<turn|>"
_MISTRAL = "[INST]", "[SYSTEM_PROMPT]"
STYLES = {
    "qwen3": Style((*_QWEN, "<think>"), ("qwen3",)),
    "qwen3-coder": Style(_QWEN, ("tags", "qwen3-coder")),
    "qwen3.5": Style(_QWEN, ("tags", "qwen3.5")),
    "qwen3.8": Style(_QWEN, ("tags", "qwen3.8", "qwen3.5"), ("keeps_thoughts", "json_scalars")),
    "nemotron3": Style(_QWEN, ("tags", "nemotron"), ("spaced",)),
    "nemotron3.5": Style(_QWEN, ("tags", "nemotron")),
    "gemma4": Style(_GEMMA, ("gemma4",), ("closes_thought",)),
    "gemma4-edge": Style(_GEMMA, ("gemma4",)),
    "glm4.7": Style(("<|user|>", "[gMASK]", "<arg_key>"), ("glm4.7",)),
    "gpt-oss": Style(("<|start|>", "<|channel|>", "<|message|>", "<|end|>"), ("harmony",)),
    "lfm2.5": Style((*_CHATML, "<|tool_call_start|>"), ("lfm2",)),
    "mistral": Style((*_MISTRAL, "[ARGS]"), ("mistral",), ("calls",)),
    "mistral-without-calls": Style(_MISTRAL, ("mistral",)),
    "llama3": Style(("<|start_header_id|>", "<|eot_id|>"), ("llama3",)),
}
_BY_ARCHITECTURE = {
    **dict.fromkeys(("qwen3", "qwen3moe", "qwen3next"), ("qwen3",)),
    **dict.fromkeys(("qwen35", "qwen35moe"), ("qwen3.5",)),
    **dict.fromkeys(("nemotron_h", "nemotron_h_moe"), ("nemotron3",)),
    **dict.fromkeys(("lfm2", "lfm2moe"), ("lfm2.5",)),
    "gemma4": ("gemma4",),
    "deepseek2": ("glm4.7",),
    "gpt-oss": ("gpt-oss",),
    "mistral3": ("mistral", "mistral-without-calls"),
    "llama": ("llama3", "mistral", "mistral-without-calls"),
}
_BY_RENDERER = {  # by the start of its name, where the architecture does not tell
    "qwen3-coder": "qwen3-coder",
    "qwen3.8": "qwen3.8",
    "nemotron-3.5": "nemotron3.5",
    "glm-4.7": "glm4.7",
}


def stand_in_template(
    architecture: str, settings: Config, prompts: Prompts, special: Container[str]
) -> str | None:
    """`None` where the family's way is not known, or a Modelfile shows another."""
    for style in map(STYLES.__getitem__, _candidates(architecture, settings, prompts.renderer)):
        same = (
            prompts.renderer or not prompts.go_template or style.markers[0] in prompts.go_template
        )
        if same and all(marker in special for marker in style.markers):
            return style.source
    return None


def _candidates(architecture: str, settings: Config, renderer: str) -> Iterator[str]:
    yield from (name for start, name in _BY_RENDERER.items() if renderer.startswith(start))
    if architecture == "gemma4" and settings.get("embedding_length_per_layer_input"):
        yield "gemma4-edge"
    yield from _BY_ARCHITECTURE.get(architecture, ())
