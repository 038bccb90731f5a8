"""A reply as it is parsed, in no API's terms."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Reasoning:
    text: str


@dataclass(frozen=True)
class Text:
    text: str


@dataclass(frozen=True)
class CallStart:
    name: str


@dataclass(frozen=True)
class Arguments:
    text: str  # the next part of the open call's JSON object


@dataclass(frozen=True)
class CallEnd:
    """The open call is complete. One that was cut off never gets this."""


Delta = Reasoning | Text | CallStart | Arguments | CallEnd
