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
    """Case does not count, and a name may have left out its owner."""
    spellings = {s.lower(): full for full in known for s in (full.rpartition("/")[2], full)}
    close = difflib.get_close_matches(name[:200].lower(), spellings, 1, _ALIKE)
    return spellings[close[0]] if close and spellings[close[0]] != name else None
