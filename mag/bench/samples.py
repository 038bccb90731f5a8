"""The kinds of text that the `quality` workload scores. All come with Python or with mag."""

import functools
import inspect
import json
import shlex
import textwrap
from collections.abc import Callable, Mapping
from importlib import metadata
from pathlib import Path

from mag.bench import text
from mag.errors import MagError

PROSE_ENDING = 150  # paragraphs, which is more than can be scored


def _prose() -> list[str]:
    return list(text.paragraphs()[:PROSE_ENDING])


def _code() -> list[str]:
    return "\n\n".join(map(inspect.getsource, (shlex, textwrap))).split("\n\n")


def _legal() -> list[str]:
    """The Apache licence, which models recite. Small errors then tip their recall over."""
    try:
        licence = metadata.distribution("mag-engine").read_text("licenses/LICENSE") or ""
    except metadata.PackageNotFoundError:
        raise MagError("the legal text is mag's licence, so mag must be installed") from None
    return licence.split("\n\n")


def _tools() -> list[str]:
    """An agent's calls and their results, as it looks through a package."""
    turns = []
    for path in sorted(Path(json.__file__).parent.glob("*.py")):
        lines = list(enumerate(path.read_text(encoding="utf-8").splitlines(), 1))
        name, found = f"json/{path.name}", [(n, line) for n, line in lines if "def " in line]
        first = found[-1][0]
        shown = [f"{n:6}\t{line}" for n, line in lines[first - 1 : first + 11]]
        turns += [
            _call("grep", {"pattern": "def ", "path": name}, [f"{n}:{line}" for n, line in found]),
            _call("read", {"path": name, "offset": first, "limit": len(shown)}, shown),
        ]
    return turns


def _call(name: str, arguments: Mapping[str, object], result: list[str]) -> str:
    call = json.dumps({"name": name, "arguments": arguments})
    return "\n".join(
        ["<tool_call>", call, "</tool_call>", "<tool_response>", *result, "</tool_response>"]
    )


_KINDS: Mapping[str, Callable[[], list[str]]] = {
    "prose": _prose,
    "code": _code,
    "legal": _legal,
    "tools": _tools,
}
KINDS = tuple(_KINDS)


@functools.cache
def paragraphs_of(kind: str) -> tuple[str, ...]:
    return tuple(_KINDS[kind]())
