"""The version of mag."""

__version__ = "0.1.0"
