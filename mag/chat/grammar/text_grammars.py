"""Clients' grammars for plain text, in Lark, GBNF or as one pattern, as llguidance's Lark."""

import json
import re
from functools import lru_cache

from llguidance.gbnf_to_lark import any_to_lark

from mag.chat.conversation import TextGrammar
from mag.chat.grammar import patterns, probes
from mag.engine import InvalidRequestError

MAX_LENGTH = 1 << 18  # characters

_STRING = r'"(?:\\.|[^"\\\n])*"'
_PART = re.compile(
    rf"""(?://|\#)[^\n]*
    |%llguidance\s*\{{[^{{}}]*\}}
    |(?P<first>{_STRING})\s*\.\.\s*(?P<last>{_STRING})
    |(?P<string>{_STRING})
    |/(?P<pattern>(?:\\.|[^/\\])+)/(?P<flags>[imslux]*)
    |(?P<opaque>%json|%regex|%lark|~(?!\s*\d)|<[^\s<>]+>)
    |(?P<unclosed>["/])""",
    re.VERBOSE,
)
_NAMED = re.compile(rf"{_PART.pattern}|(?P<name>[\w-]+)(?P<defined>[ \t]*:)?", re.VERBOSE)
_IMPORT = re.compile(r"%import\s+common(?:\.(\w+)(?:[ \t]*->[ \t]*(\w+))?|\s*\(([\w\s,]+)\))")
_COMMON = {  # those of Lark's own terminals that can hold a character which JSON escapes
    "WS": r"/[ \t\f\r\n]+/",
    "WS_INLINE": r"/[ \t]+/",
    "CR": r"/\r/",
    "LF": r"/\n/",
    "NEWLINE": r"/(\r?\n)+/",
    "ESCAPED_STRING": r'/"([^"\\]|\\.)*"/',
    "SH_COMMENT": r"/#[^\n]*/",
    "CPP_COMMENT": r"/\/\/[^\n]*/",
    "C_COMMENT": r"/\/\*[^*]*\*+([^\/*][^*]*\*+)*\//",
    "SQL_COMMENT": r"/--[^\n]*/",
}


@lru_cache(maxsize=32)
def source(grammar: TextGrammar) -> str:
    """Raises `InvalidRequestError` for a grammar that cannot be enforced."""
    text = grammar.definition
    try:
        if len(text) > MAX_LENGTH:
            raise ValueError(f"it has over {MAX_LENGTH:,} characters")
        if grammar.syntax == "regex":
            text = f"start: {patterns.whole(text)}"
        elif grammar.syntax == "gbnf":
            text = any_to_lark(text)
        # Scanning on past an unclosed string or pattern would take quadratic time.
        negates = any(part["opaque"] == "~" or part["unclosed"] for part in _PART.finditer(text))
        if negates and not patterns.negatable(text):
            raise ValueError(f"it has ~ and counts that multiply to over {patterns.MOST_NEGATED:,}")
        fault = probes.fault(text)
    except Exception as error:  # the GBNF converter raises plain exceptions
        fault = str(error)
    if fault:
        raise InvalidRequestError(f"the {grammar.syntax} grammar cannot be enforced: {fault}")
    return text


def in_json_string(grammar: TextGrammar) -> str | None:
    """The grammar of the same texts with JSON's escapes. `None` if it cannot be rewritten."""
    text = _without_imports(grammar)
    # Only whole terminals can be ignored, and a lone one has no neighbour to take a backslash from.
    split = "%ignore" not in text and grammar.syntax != "regex"
    pattern = patterns.as_json_rule if split else patterns.as_json_terminal

    def rewrite(part: re.Match[str]) -> str:
        if part["opaque"]:
            raise ValueError(part[0])
        if part["string"]:
            spelt = json.dumps(_literal(part[0]), ensure_ascii=False)[1:-1]
            if not split or "\\" not in spelt:
                return json.dumps(spelt, ensure_ascii=False)
            pieces = filter(None, re.split(r"(\\)(.)", spelt))
            return f"({' '.join(json.dumps(piece, ensure_ascii=False) for piece in pieces)})"
        if part["first"]:
            first, last = (ord(_literal(part[end])) for end in ("first", "last"))
            return pattern(rf"[\U{first:08x}-\U{last:08x}]")
        return pattern(part["pattern"], part["flags"]) if part["pattern"] else part[0]

    try:
        text = _PART.sub(rewrite, text)
    except (ValueError, TypeError):
        return None
    text = _as_rules(text) if split else text
    return None if probes.fault(text) else text


def _as_rules(text: str) -> str:
    """Makes a rule of each named terminal that has a backslash in it, or they would merge again."""
    users: dict[str, set[str]] = {}  # by a name or a backslash: the terminals that have it
    defined = ""
    for part in _NAMED.finditer(text):
        if part["defined"]:
            defined = part["name"] if part["name"].isupper() else ""
        elif defined:
            users.setdefault(part[0], set()).add(defined)
    changed, waiting = set[str](), [json.dumps("\\")]
    while waiting:
        found = users.get(waiting.pop(), set()) - changed
        changed |= found
        waiting += found

    def rename(part: re.Match[str]) -> str:
        if part["name"] not in changed:
            return part[0]
        return f"terminal_{part['name'].lower()}{part['defined'] or ''}"

    return _NAMED.sub(rename, text)


def before(grammar: TextGrammar, marker: str) -> str | None:
    """The grammar, unless one of its terminals might run on through the `marker` that follows.

    llguidance's lexer takes all that it can and never goes back, so the text could then not end.
    """
    try:
        greedy = any(
            patterns.may_hold(part["pattern"], part["flags"], marker[:2])
            for part in _PART.finditer(_without_imports(grammar))
            if part["pattern"]
        )
    except ValueError:
        return None
    return None if greedy else source(grammar)


def _literal(quoted: str) -> str:
    as_json = re.sub(r"\\(.)", lambda m: {"x": r"\u00", "'": "'"}.get(m[1], m[0]), quoted)
    return str(json.loads(as_json, strict=False))


def _without_imports(grammar: TextGrammar) -> str:
    def define(name: str, alias: str) -> str:
        if name in _COMMON:
            return f"{alias}: {_COMMON[name]}"
        return f"%import common.{name} -> {alias}"

    def expand(line: re.Match[str]) -> str:
        if line[1]:
            return define(line[1], line[2] or line[1])
        return "\n".join(define(name, name) for name in re.findall(r"\w+", line[3]))

    return _IMPORT.sub(expand, source(grammar))
