"""Names of models on the hub, and what a mistyped one may have meant."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterable

from mag.library import catalog

HUB_NAME = re.compile(r"(\w[\w.-]{0,95}/\w[\w.-]{0,95})(?::([\w.-]{1,96}))?", re.ASCII)
_ALIKE = 0.75


def hub_name(name: str) -> str:
    """A catalog id gives way to its repository. Any other name is left as it is."""
    if not (listed := catalog.lookup(name)):
        return name
    entry, quant = listed
    return f"{entry.repo}:{quant}" if quant else entry.repo


def nearest(name: str, known: Iterable[str]) -> str | None:
    """Case and punctuation do not count, and a name may have left out its owner or its end."""
    spellings = {_plain(s): full for full in known for s in (full.rpartition("/")[2], full)}
    typed = _plain(name[:200])
    begun = sorted((s for s in spellings if len(typed) > 3 and s.startswith(typed)), key=len)
    close = begun or difflib.get_close_matches(typed, spellings, 1, _ALIKE)
    return spellings[close[0]] if close and spellings[close[0]] != name else None


def _plain(name: str) -> str:
    return re.sub(r"[-_. ]", "", name.lower())
