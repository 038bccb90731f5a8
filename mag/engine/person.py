"""Whose work a request is."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Person:
    """The holder of a key. Without keys, nobody has a name."""

    name: str = ""
