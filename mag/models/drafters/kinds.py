"""Tells a drafter's file from a model's."""

from __future__ import annotations

from typing import Literal

from mag.formats import Checkpoint
from mag.formats.config import Config

Kind = Literal["mtp", "dflash", "dflash2", "dspark", "assistant"]

_ASSISTANTS = "gemma4-assistant", "gemma4_assistant", "gemma4_unified_assistant"
ARCHITECTURES = ("dflash", *_ASSISTANTS)
_MTP_INPUTS = ".eh_proj.weight", "mtp.fc.weight", "mtp.fc_hidden.weight"


def describes_drafter(config: Config) -> bool:
    """DFlash's config.json gives the architecture of its layers, which is a model's too."""
    architecture = config.get("general.architecture", "model_type")
    return architecture in ARCHITECTURES or bool(config.get("dflash_config", "target_layer_ids"))


def holds_mtp(checkpoint: Checkpoint) -> bool:
    return any(name.endswith(_MTP_INPUTS) for name in checkpoint.tensors)


def kind_of(checkpoint: Checkpoint) -> Kind | None:
    """`None` for a model, with or without an MTP head."""

    def holds(part: str) -> bool:
        return any(part in name for name in checkpoint.tensors)

    if checkpoint.architecture in _ASSISTANTS:
        return "assistant"
    if describes_drafter(checkpoint.config):
        return "dspark" if holds("markov_w1") else "dflash2" if holds("selector") else "dflash"
    without_layers = checkpoint.format == "gguf" and not holds("blk.0.")
    return "mtp" if without_layers and holds_mtp(checkpoint) else None
