"""Model files of every format, as one `Checkpoint`. Opening one reads its headers only."""

from pathlib import Path

from mag.errors import MagError
from mag.formats.checkpoint import QUANTIZE, Checkpoint, Quantize
from mag.formats.files import ollama_name
from mag.formats.gguf_checkpoint import open_gguf, open_manifest
from mag.formats.hf_checkpoint import open_folder

__all__ = ["Checkpoint", "Quantize", "open_checkpoint"]


def open_checkpoint(path: Path | str, quantize: Quantize = "q8") -> Checkpoint:
    """Open a GGUF file (any shard of a split one), a Hugging Face folder or an Ollama manifest.

    `quantize` applies to float safetensors. GGUF and MLX's quantised files keep their types.
    """
    if quantize not in QUANTIZE:
        raise MagError(f"unknown quantisation {quantize!r}: use {', '.join(QUANTIZE)}")
    path = Path(path)
    try:
        if ollama_name(path):
            return open_manifest(path, quantize)
        if path.is_dir():
            return open_folder(path, quantize)
        if path.suffix == ".safetensors" and path.exists():
            return open_folder(path.parent, quantize)
        return open_gguf(path, quantize)
    except OSError as error:
        name = ollama_name(path) or error.filename or path
        raise MagError(f"cannot read {name}: {error.strerror}") from error
