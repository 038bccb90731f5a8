"""Moved to `mag.database`. This goes once its last importers have followed."""

from mag.database import StorageError

__all__ = ["StorageError"]
