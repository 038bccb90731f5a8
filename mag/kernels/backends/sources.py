"""A backend's source files, which its fingerprint stands for."""

import hashlib
from pathlib import Path


def source_files(folder: Path, *suffixes: str) -> list[Path]:
    """At any depth, in a fixed order."""
    return sorted(path for path in folder.rglob("*") if path.suffix in suffixes)


def source_digest(folder: Path, *suffixes: str) -> str:
    """It changes with the content of any of them."""
    content = b"".join(path.read_bytes() for path in source_files(folder, *suffixes))
    return hashlib.sha256(content).hexdigest()
