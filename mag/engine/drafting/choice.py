"""Finds the weights that `--draft` means for a model. It reads headers only, and needs no torch."""

from __future__ import annotations

from mag import library
from mag.engine.options import EngineOptions
from mag.engine.served import ServedDrafter, ServedModel
from mag.errors import MagError
from mag.formats import Checkpoint, open_checkpoint
from mag.models import trace

_PROBE = "def parse(path: str) -> list[int]:\n\treturn [12345, 'naïve 你好']  # The end.\n"


def choose(model: ServedModel, options: EngineOptions) -> ServedDrafter | None:
    if options.draft in ("auto", "off", "suffix"):
        return None
    return _smaller(model, open_checkpoint(library.resolve(options.draft).path, options.quantize))


def _smaller(model: ServedModel, checkpoint: Checkpoint) -> ServedDrafter:
    traced = trace(checkpoint)
    ours, theirs = (
        t.encode(_PROBE, special=False) for t in (model.tokenizer, checkpoint.tokenizer)
    )
    if ours != theirs:
        raise MagError(
            f"{checkpoint.path} cannot draft for {model.id}, since their vocabularies differ: "
            "name a smaller model of the same family, or use --draft suffix"
        )
    return ServedDrafter("model", traced.graph, checkpoint, min(traced.context, model.context))
