"""Finds the `mmproj` file that holds a GGUF model's vision encoder.

No file names its partner. An encoder of the right width that was trained with another model
would give fluent nonsense, so a doubtful one is refused.
"""

from __future__ import annotations

import re
from collections.abc import Container
from dataclasses import replace
from pathlib import Path

from mag.errors import MagError
from mag.formats.checkpoint import Checkpoint
from mag.formats.config import Config
from mag.formats.gguf_checkpoint import model_name, named_quant, open_gguf
from mag.formats.ollama.manifest import naming
from mag.formats.ollama.vision import encoder_within

_NOT_A_MODEL = re.compile(r"mmproj|imatrix|^mtp-", re.I)
_PREFERRED = ("F16", "BF16", "F32")  # and then quantised ones


def is_mmproj(name: str) -> bool:
    return "mmproj" in name.lower() and name.lower().endswith(".gguf")


def preference(name: str) -> tuple[int, str]:
    """Of several files of one encoder, the least is the one to take."""
    quant = named_quant(Path(name))
    return _PREFERRED.index(quant) if quant in _PREFERRED else len(_PREFERRED), name


def find_mmproj(model: Checkpoint, projectors: Container[str]) -> Checkpoint | None:
    """Its own, or one beside it, or one above a folder that is named for its quantisation."""
    folder, width = model.path.parent, model.config.integer("embedding_length")

    def fits(encoder: Checkpoint) -> bool:
        kind = encoder.config.get("vision.projector_type", "projector_type")
        return kind in projectors and encoder.config.get("vision.projection_dim") == width

    if own_encoder := _own(model):
        if not fits(own_encoder):
            raise MagError(f"{model.label} comes with a projector of another kind or width")
        return own_encoder
    folders = [folder, *[folder.parent] * (folder.name.upper() == model.quant)]
    files = [path for each in folders for path in each.glob("*.gguf")]
    paths = sorted((p for p in files if is_mmproj(p.name)), key=lambda path: preference(path.name))
    fitting = list(filter(fits, (open_gguf(path, "none") for path in paths)))
    own = {_title(model), _stem(model.path)} - {""}
    if named := [each for each in fitting if own & {_title(each), _stem(each.path)}]:
        return named[0]
    models = {_stem(path) for path in files if not _NOT_A_MODEL.search(path.name)}
    nameless = [each for each in fitting if _stem(each.path) in ("", "model")]
    if fitting and (len(models) > 1 or len(set(map(_title, nameless))) != 1):
        raise MagError(
            f"{fitting[0].path} may belong to another model: name it "
            f"mmproj-{model_name(model.path)}.gguf, or give the two a folder of their own"
        )
    return next(iter(nameless), None)


def _own(model: Checkpoint) -> Checkpoint | None:
    """Ollama keeps it in the model's file, or in a further layer."""
    if not model.projector:
        return encoder_within(model)
    with naming(model.path, [model.projector]):
        encoder = open_gguf(model.projector, "none")
    return replace(encoder, path=model.path, config=Config(model.path, encoder.config.values))


def _title(checkpoint: Checkpoint) -> str:
    return _letters(str(checkpoint.config.get("general.name") or ""))


def _stem(path: Path) -> str:
    """What a file's name says of its model."""
    name = model_name(path).upper().removesuffix(named_quant(path) or "")
    return _letters(name.replace("MMPROJ", ""))


def _letters(text: str) -> str:
    return re.sub(r"[\W_]", "", text.lower())
