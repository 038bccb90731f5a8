"""Clients' grammars for plain text, in Lark, GBNF or as one pattern, as llguidance's Lark."""

import json
import re
from functools import lru_cache

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from mag.chat import patterns, probes
from mag.chat.conversation import TextGrammar
from mag.engine import InvalidRequestError

MAX_LENGTH = 1 << 18  # characters

_STRING = r'"(?:\\.|[^"\\\n])*"'
_PART = re.compile(
    rf"""(?://|\#)[^\n]*
    |%llguidance\s*\{{[^{{}}]*\}}
    |(?P<first>{_STRING})\s*\.\.\s*(?P<last>{_STRING})
    |(?P<string>{_STRING})
    |/(?P<pattern>(?:\\.|[^/\\])+)/(?P<flags>[imslux]*)
    |(?P<opaque>%json|%regex|%lark|~(?!\s*\d)|<[^\s<>]+>)""",
    re.VERBOSE,
)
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
        fault = probes.fault(text)
    except Exception as error:  # the GBNF converter raises plain exceptions
        fault = str(error)
    if fault:
        raise InvalidRequestError(f"the {grammar.syntax} grammar cannot be enforced: {fault}")
    return text


def in_json_string(grammar: TextGrammar) -> str | None:
    """The grammar of the same texts with JSON's escapes. `None` if it cannot be rewritten."""

    def rewrite(part: re.Match[str]) -> str:
        if part["opaque"]:
            raise ValueError(part[0])
        if part["string"]:
            return json.dumps(json.dumps(_literal(part[0]), ensure_ascii=False)[1:-1])
        if part["first"]:
            first, last = (ord(_literal(part[end])) for end in ("first", "last"))
            return "/" + patterns.as_json_text(rf"[\U{first:08x}-\U{last:08x}]") + "/"
        if part["pattern"]:
            text = patterns.as_json_text(part["pattern"], part["flags"])
            return f"/{regex_to_lark(text, '')}/{part['flags']}"
        return part[0]

    try:
        text = _PART.sub(rewrite, _without_imports(grammar))
    except (ValueError, TypeError):
        return None
    return None if probes.fault(text) else text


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
