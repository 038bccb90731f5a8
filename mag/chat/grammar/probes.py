"""Asks llguidance about a grammar over plain bytes, with no model's vocabulary."""

from functools import cache, lru_cache

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from mag.chat.grammar import patterns

EMPTY = "no text matches it"
# The defaults end a reply in an object with some hundreds of optional properties.
LIMITS = LLParserLimits(
    max_items_in_row=50_000,
    initial_lexer_fuel=5_000_000,
    step_lexer_fuel=2_000_000,
    step_max_items=500_000,
    verbose_errors=False,
)


@cache
def _bytes() -> LLTokenizer:
    return LLTokenizer("byte")


@lru_cache(maxsize=32)
def _matcher(source: str) -> LLMatcher:
    """In its first state, so callers copy it."""
    return LLMatcher(_bytes(), LLMatcher.grammar_from_lark(source), log_level=0, limits=LIMITS)


def error_of(matcher: LLMatcher) -> str:
    return matcher.get_error().partition("\n")[0]


@lru_cache(maxsize=1024)
def fault(source: str) -> str:
    """Why no text can be written with a Lark grammar, or "" if one can."""
    matcher = _matcher(source).deep_copy()
    matcher.compute_bitmask()
    return EMPTY if error_of(matcher) == "NoExtensionBias" else error_of(matcher)


def matches(source: str, text: str) -> bool:
    matcher = _matcher(source).deep_copy()
    return matcher.consume_tokens(list(text.encode(errors="replace"))) and matcher.is_accepting()


def compiles(pattern: str) -> bool:
    """Whether a grammar can hold a schema's pattern. It cannot look ahead or refer back."""
    try:
        return not fault(f"start: {patterns.searching(pattern)}")
    except ValueError:
        return False
