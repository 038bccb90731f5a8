"""Regular expressions from clients, rewritten for the library that is to run them."""

import math
import re
from collections.abc import Iterator
from functools import lru_cache

import regex
from llguidance import regex_to_lark

_PART = re.compile(
    r"""(?P<group>\((?:\?(?:[a-zA-Z-]*[:)]|<?[=!]|P?<\w+>))?)
    |(?P<count>\{\d*,?\d*\})
    |(?P<anchor>[$^]|\\[bBAzZ])
    |(?P<operator>[)|*+?])
    |(?P<atom>\[\^?\]?(?:\\.|\[:\w+:\]|[^]\\])*\]
        |\\(?:[pPxu]\{[^{}]*\}|[pP]\w|x\w{2}|u\w{4}|U\w{8}|.)|.)""",
    re.VERBOSE | re.DOTALL,
)
_LONGEST = 10_000  # characters
_MOST_UNROLLED = 100_000  # atoms; `regex` copies a group once for each repeat that it must make
# Beside a `~`, llguidance may go through every state of a counted repeat, whatever its limits say.
MOST_NEGATED = 10_000
_COUNT = re.compile(r"(?<!\\[pPxu])\{\s*+(?:\d*\s*,\s*)?(\d+)[\s,]*\}|~\s*(?:\d+\s*\.\.\s*)?(\d+)")
_ESCAPES = {'"': '"', "\\": "\\\\", "\n": "n", "\r": "r", "\t": "t", "\b": "b", "\f": "f"}
_ASCII = {r"\d": "0-9", r"\w": "0-9_A-Za-z"}


def _parts(pattern: str) -> Iterator[tuple[str, str]]:
    if len(pattern) > _LONGEST:
        raise ValueError(f"it has over {_LONGEST:,} characters")
    return ((match.lastgroup or "", match[0]) for match in _PART.finditer(pattern))


@lru_cache(maxsize=256)
def compiled(pattern: str) -> "regex.Pattern[str]":
    """A schema's pattern with JavaScript's meaning, for searching with a timeout."""
    sizes, last, written = [0], 0, []  # sizes: of the open groups
    for kind, text in _parts(pattern):
        if kind == "group" and not text.endswith(")"):
            sizes.append(0)
        elif text == ")" and len(sizes) > 1:
            last = sizes.pop()
            sizes[-1] += last
        elif kind == "count":
            times = max(int(text[1:-1].partition(",")[0] or 0), 1)
            sizes[-1], last = sizes[-1] + last * (times - 1), last * times
        elif kind == "atom":
            sizes[-1], last = sizes[-1] + 1, 1
            if text.lower() in _ASCII:
                text = f"(?a:{text})"
            elif text.startswith("["):
                text = re.sub(r"\\.", lambda match: _ASCII.get(match[0], match[0]), text)
        if kind == "group" and text[-1] in ":)" and set(text) - set("(?ims-:)"):
            raise ValueError(f"the flags {text} are not JavaScript's")
        if sizes[-1] > _MOST_UNROLLED:
            raise ValueError("it repeats too much")
        written.append(r"\Z" if text == "$" else text)
    try:
        return regex.compile("".join(written))
    except (regex.error, RecursionError, OverflowError) as error:
        raise ValueError(str(error)) from None


def negatable(source: str) -> bool:
    """Whether the counted repeats of a pattern or a grammar are few enough, even if all nest."""
    counts = (float(braced or ranged) for braced, ranged in _COUNT.findall(source))
    return math.prod(max(count, 1) for count in counts) <= MOST_NEGATED


def whole(pattern: str) -> str:
    """A terminal for the texts that a pattern matches from end to end."""
    return f"/{'|'.join(body for _, body, _ in _branches(pattern))}/"


def searching(pattern: str) -> str:
    """A terminal for the texts in which a schema's pattern matches anywhere."""
    anything = "(?s:.*)"
    branches = (
        f"{'' if start else anything}(?:{body}){'' if end else anything}"
        for start, body, end in _branches(pattern)
    )
    return f"/{'|'.join(branches)}/"


def _branches(pattern: str) -> Iterator[tuple[bool, str, bool]]:
    """The outermost alternatives: whether each has `^`, its body, and whether it has `$`."""
    branches: list[list[str]] = [[]]
    depth = 0
    for kind, text in _parts(pattern):
        depth += (kind == "group" and not text.endswith(")")) - (text == ")")
        if text == "|" and not depth:
            branches.append([])
        else:
            branches[-1].append(text)
    for branch in branches:
        start, end = branch[:1] == ["^"], branch[-1:] == ["$"]
        body = "".join(branch[start : len(branch) - end])
        yield start, regex_to_lark(body, "dw") or "(?:)", end


def as_json_terminal(pattern: str, flags: str = "") -> str:
    """A terminal for the same texts as they are spelt between the quotes of a JSON string."""
    written = []
    for kind, text, dotall in _with_dotall(pattern, flags):
        if kind == "atom":
            plain, escapes = _in_json(text, dotall)
            text = rf"(?:{plain}|\\[{escapes}])" if escapes else plain
        written.append(text)
    return f"/{regex_to_lark(''.join(written), '')}/{flags}"


def as_json_rule(pattern: str, flags: str = "") -> str:
    """The same as the body of a rule, in which an escape's backslash is a terminal of its own.

    A terminal that had taken the backslash of `\\n` in the hope of `\\t` could not give it back.
    """
    parts, written = list(_with_dotall(pattern, flags)), []
    if not any(_in_json(text, dotall)[1] for kind, text, dotall in parts if kind == "atom"):
        return as_json_terminal(pattern, flags)
    flags = "i" if "i" in flags or "(?i" in pattern else ""
    for at, (kind, text, dotall) in enumerate(parts):
        if kind == "atom":
            plain, escapes = _in_json(text, dotall)
            run = "+" if _runs_out(parts, at) else ""  # a mask is quick only inside a terminal
            escaped = f' | "\\\\" /[{escapes}]/' if escapes else ""
            written.append(f"(/{regex_to_lark(plain, '')}{run}/{flags}{escaped})")
        elif kind == "group":
            written.append("" if text.endswith(")") else "(")
        elif text != "?" or parts[at - 1][1][-1] not in "*+?}" or parts[at - 1][0] == "atom":
            written.append(text)
    return f"({' '.join(written)})"


def _runs_out(parts: list[tuple[str, str, bool]], at: int) -> bool:
    """Whether the atom `at` repeats freely, and what follows needs none of its characters."""
    _, atom, dotall = parts[at]
    after = [text for _, text, _ in parts[at + 1 :] if text != ")"]
    if at + 1 == len(parts) or parts[at + 1][1] not in ("*", "+"):
        return False
    if len(after) == 1:
        return True
    follower = {r"\n": "\n"}.get(after[1], after[1])
    certain = len(follower) == 1 and follower not in "(|*+?." and after[2:3] in ([], ["+"])
    return certain and not _matches(atom, follower, dotall)


def _in_json(atom: str, dotall: bool) -> tuple[str, str]:
    """A class of its characters that need no escape, and the letters that escape the others."""
    inner = (r"\s\S" if dotall else r"[^\n]") if atom == "." else atom
    inner = f"\\{inner}" if inner in ("]", "-", "&", "~") else inner
    escapes = "".join(letter for one, letter in _ESCAPES.items() if _matches(atom, one, dotall))
    return rf'[{inner}&&[^"\\\x00-\x1f]]', escapes


def may_hold(pattern: str, flags: str, characters: str) -> bool:
    """Whether each of `characters` fits somewhere in the pattern."""
    atoms = [(text, all_) for kind, text, all_ in _with_dotall(pattern, flags) if kind == "atom"]
    return all(any(_matches(text, one, all_) for text, all_ in atoms) for one in characters)


def _with_dotall(pattern: str, flags: str) -> Iterator[tuple[str, str, bool]]:
    dotall = ["s" in flags]  # for each open group
    for kind, text in _parts(pattern):
        if kind == "group":
            on, _, off = text.partition("-") if text[-1] in ":)" else ("", "", "")
            now = ("s" in on or dotall[-1]) and "s" not in off
            dotall[len(dotall) - text.endswith(")") :] = [now]
        elif text == ")" and len(dotall) > 1:
            dotall.pop()
        yield kind, text, dotall[-1]


def _matches(atom: str, character: str, dotall: bool) -> bool:
    try:
        return bool(regex.fullmatch(atom, character, regex.DOTALL if dotall else 0))
    except regex.error as error:
        raise ValueError(str(error)) from None
