"""Failures that a user can act on."""


class MagError(Exception):
    """A failure that a user can act on.

    Its message is one line that names the cause and, where there is one, the fix.
    """


class OutOfMemoryError(MagError):
    """The device or the operating system refused an allocation."""


class FileChangedError(MagError):
    """A model's file is no longer the one that was opened. Opening it again gives the new one."""
