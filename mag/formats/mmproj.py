"""Finds the `mmproj` file that holds a GGUF model's vision encoder.

No file names its partner. An encoder of the right width that was trained with another model
would give fluent nonsense, so a doubtful one is refused.
"""

from __future__ import annotations

import re
from collections.abc import Container
from pathlib import Path

from mag.errors import MagError
from mag.formats.checkpoint import Checkpoint
from mag.formats.gguf_checkpoint import model_name, named_quant, open_gguf

_NOT_A_MODEL = re.compile(r"mmproj|imatrix|^mtp-", re.I)
_PREFERRED = ("F16", "BF16", "F32")  # and then quantised ones


def is_mmproj(name: str) -> bool:
    return "mmproj" in name.lower() and name.lower().endswith(".gguf")


def preference(name: str) -> tuple[int, str]:
    """Of several files of one encoder, the least is the one to take."""
    quant = named_quant(Path(name))
    return _PREFERRED.index(quant) if quant in _PREFERRED else len(_PREFERRED), name


def find_mmproj(model: Checkpoint, projectors: Container[str]) -> Checkpoint | None:
    """Beside the model, or one folder up from one that is named for its quantisation."""
    folder, width = model.path.parent, model.config.integer("embedding_length")
    folders = [folder, *[folder.parent] * (folder.name.upper() == model.quant)]
    files = [path for each in folders for path in each.glob("*.gguf")]
    paths = sorted((p for p in files if is_mmproj(p.name)), key=lambda path: preference(path.name))
    fitting = [
        each
        for each in (open_gguf(path, "none") for path in paths)
        if each.config.get("vision.projector_type", "projector_type") in projectors
        and each.config.get("vision.projection_dim") == width
    ]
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


def _title(checkpoint: Checkpoint) -> str:
    return _letters(str(checkpoint.config.get("general.name") or ""))


def _stem(path: Path) -> str:
    """What a file's name says of its model."""
    name = model_name(path).upper().removesuffix(named_quant(path) or "")
    return _letters(name.replace("MMPROJ", ""))


def _letters(text: str) -> str:
    return re.sub(r"[\W_]", "", text.lower())
