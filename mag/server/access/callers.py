"""Who sent a request, and so what it may see. Control belongs to mag's owner."""

from dataclasses import dataclass, replace

from starlette.types import Scope

from mag.engine import Snapshot
from mag.engine.person import OWNER, Person


@dataclass(frozen=True)
class Caller:
    """The sender of a request, as far as its key, the system and the headers tell."""

    cache_salt: str = ""  # callers share cached prefixes only if it is equal. The owner's is empty
    refusal: str | None = None  # why the owner's routes are closed to it
    person: Person = OWNER  # whose sessions and stored responses these are, whatever the salt
    sees_all: bool = True  # False: of people's names, sessions and figures, only `person`'s

    def view(self, snapshot: Snapshot) -> Snapshot:
        """Without the sessions that it may not know of."""
        if self.sees_all:
            return snapshot
        own = (session for session in snapshot.sessions if session.person_id == self.person.id)
        return replace(snapshot, sessions=tuple(own))


def caller_of(scope: Scope) -> Caller:
    """Of a request that has passed the guards."""
    caller: Caller = scope["mag.caller"]
    return caller
