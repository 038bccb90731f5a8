"""Whose work a request is."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Person:
    """The holder of a key, or else an account. The default is mag's owner.

    Weights and limits may change between requests, so they play no part in equality.
    """

    name: str = ""  # only the holder of a key has one, and a later holder may get it again
    id: str = ""  # never another's. The owner's is empty
    weight: float = field(default=1.0, compare=False)  # its share of a busy device
    max_running: int | None = field(default=None, compare=False)  # in one model's batch
    max_requests: int | None = field(default=None, compare=False)  # running or waiting
    in_team: bool = field(default=False, compare=False)  # it must leave room in the queue


OWNER = Person()
