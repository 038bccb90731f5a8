"""Where mag keeps its files. `MAG_HOME` moves them all."""

import os
import tempfile
from pathlib import Path

import platformdirs


def _folder(name: str, usual: Path) -> Path:
    home = os.environ.get("MAG_HOME")
    return Path(home).expanduser() / name if home else usual


def config_dir() -> Path:
    """Settings that the user may edit."""
    return _folder("config", platformdirs.user_config_path("mag"))


def data_dir() -> Path:
    """What took time to measure: tuning and benchmark results."""
    return _folder("data", platformdirs.user_data_path("mag"))


def cache_dir() -> Path:
    """What mag can make again: compiled kernels and saved prefixes."""
    return _folder("cache", platformdirs.user_cache_path("mag"))


def state_dir() -> Path:
    """Logs and the record of a running server."""
    return _folder("state", platformdirs.user_state_path("mag"))


def models_dir() -> Path:
    """The Hugging Face cache, which other programs share and `MAG_HOME` does not move."""
    from huggingface_hub import constants  # slow to import

    return Path(constants.HF_HUB_CACHE)


def write_atomically(path: Path, content: bytes) -> None:
    """Replace `path` so that a crash leaves the old file or the new one, private to the user."""
    path.parent.mkdir(parents=True, exist_ok=True)
    handle, name = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    try:
        with os.fdopen(handle, "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        Path(name).replace(path)
    finally:
        Path(name).unlink(missing_ok=True)
