"""A reply as it is parsed, in no API's terms."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Reasoning:
    """The next part of the model's reasoning."""

    text: str


@dataclass(frozen=True)
class Text:
    """The next part of the answer."""

    text: str


@dataclass(frozen=True)
class CallStart:
    """The start of a tool call."""

    name: str


@dataclass(frozen=True)
class Arguments:
    """The next part of the open call's arguments."""

    text: str  # the next part of the open call's JSON object


@dataclass(frozen=True)
class CallEnd:
    """The end of the open call. One that was cut off never gets this."""


Delta = Reasoning | Text | CallStart | Arguments | CallEnd
