"""Where each system expects a program's files."""

import os
import sys
from pathlib import Path
from typing import Literal

import platformdirs

Kind = Literal["config", "data", "cache", "state"]

# Windows allows symbolic links only to administrators, or in Developer Mode.
HAS_SYMLINKS = sys.platform != "win32"


def usual_folder(kind: Kind) -> Path:
    """Windows has one place for all four, so there they lie side by side."""
    if sys.platform == "win32":
        return platformdirs.user_data_path("mag", appauthor=False) / kind
    folder: Path = getattr(platformdirs, f"user_{kind}_path")("mag")
    return folder


def program_folder(in_home: str, in_app_data: str | None) -> Path:
    """Another program's. Some leave the home on Windows, for `%LOCALAPPDATA%`."""
    if sys.platform == "win32" and in_app_data:
        return Path(os.environ.get("LOCALAPPDATA") or Path.home() / "AppData/Local", in_app_data)
    return Path.home() / in_home
