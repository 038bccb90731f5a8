"""Compiled grammars for one model: its tool calls, and answers that fit a JSON schema."""

import logging
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property

from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from mag.chat.calls import JSON, CallSyntax
from mag.chat.conversation import Schema, TextGrammar, Tool
from mag.chat.grammar import probes, text_grammars
from mag.chat.grammar.lark import MAX_SECONDS, Lark, TooLargeError
from mag.chat.grammar.schemas import mapping
from mag.chat.grammar.values import MAX_OPTIONAL, JsonValues
from mag.chat.structured_output.validation import require_checkable
from mag.engine import InvalidRequestError
from mag.formats.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_KEPT = 32
_LONGEST_TOKEN = 1000  # bytes; llguidance panics at about 1,024, and never allows an empty token


class _EmptyError(Exception):
    """No value fits a schema."""


class _Vocabulary:
    """A tokenizer in the shape that llguidance asks for."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        spelt = map(tokenizer.token_bytes, range(tokenizer.vocab_size))
        self.tokens = [text if len(text) <= _LONGEST_TOKEN else b"" for text in spelt]
        self.special_token_ids = sorted({*tokenizer.special.values(), *tokenizer.stop_ids})
        self.eos_token_id, self.bos_token_id = min(tokenizer.stop_ids), tokenizer.bos_id

    def __call__(self, text: bytes) -> list[int]:
        return self._tokenizer.encode(text.decode(), special=False, follows=True)


class Grammars:
    """One model's compiled grammars, of which it keeps the latest. Any thread may use it."""

    def __init__(self, tokenizer: Tokenizer, syntax: CallSyntax = JSON) -> None:
        self.tokenizer, self.syntax = tokenizer, syntax
        self._matchers: OrderedDict[str, LLMatcher] = OrderedDict()
        self._lock = threading.Lock()

    @cached_property
    def vocabulary(self) -> LLTokenizer:
        if not (stops := sorted(self.tokenizer.stop_ids)):
            raise InvalidRequestError("this model has no stop token, so it cannot be constrained")
        return LLTokenizer(TokenizerWrapper(_Vocabulary(self.tokenizer)), eos_token=stops)

    def call(self, tools: Sequence[Tool], *, several: bool) -> LLMatcher:
        """From after the opener to the end of the block."""
        return self._kept(
            ("call", several), tools, lambda lark, tools: self._block(lark, tools, several)
        )

    def answer(
        self, wanted: Schema | TextGrammar | None, tools: Sequence[Tool], *, several: bool
    ) -> LLMatcher:
        """A whole answer: JSON that fits a schema, text of a grammar, or calls to `tools`."""

        def start(lark: Lark, tools: Sequence[Tool]) -> str:
            syntax, forms = self.syntax, [] if wanted is None else [self._value(lark, wanted)]
            if tools:
                opener = " | ".join(map(lark.literal, syntax.openers))
                block = f"({opener}) {self._block(lark, tools, several)}"
                more = f"({lark.text(syntax.gap)} {block})*" if several else ""
                space = "" if isinstance(wanted, TextGrammar) else lark.SPACE
                forms.append(f"{space} {block} {'' if syntax.listed else more}")
            return " | ".join(forms)

        return self._kept(("answer", wanted, several), tools, start)

    def _value(self, lark: Lark, wanted: Schema | TextGrammar) -> str:
        if isinstance(wanted, TextGrammar):
            return lark.embedded(text_grammars.source(wanted))
        require_checkable(wanted)
        if not (value := JsonValues(lark, wanted, ordered=True).value((wanted,))):
            raise _EmptyError
        return f"{lark.SPACE} {value}"

    def _block(self, lark: Lark, tools: Sequence[Tool], several: bool) -> str:
        call = lark.rule(" | ".join(lark.rule(self._call(lark, tool)) for tool in tools))
        return lark.rule(self.syntax.block_rule(lark, call, several=several))

    def _call(self, lark: Lark, tool: Tool) -> str:
        values = self.syntax.values(lark, tool.parameters)
        if (rule := self.syntax.call_rule(values, tool)) is None:
            raise _EmptyError
        if given_up := values.reader.given_up - {"format"}:
            then = "checked only afterwards" if tool.strict or tool.grammar else "not enforced"
            log.warning("in tool %r, %s: %s", tool.name, then, ", ".join(sorted(given_up)))
        return rule

    def _kept(
        self, kind: object, tools: Sequence[Tool], start: Callable[[Lark, Sequence[Tool]], str]
    ) -> LLMatcher:
        """A matcher in its first state, which callers copy before they advance it."""
        key = repr([kind, [replace(tool, description="") for tool in tools]])
        with self._lock:
            if key in self._matchers:
                self._matchers.move_to_end(key)
                return self._matchers[key]
        matcher = self._compile(lambda lark: start(lark, tools))
        if isinstance(matcher, str) and tools:
            deadline = time.thread_time() + 2 * MAX_SECONDS
            usable = [self._usable(tool, deadline) for tool in tools]
            matcher = self._compile(lambda lark: start(lark, usable))
        if isinstance(matcher, str):
            raise InvalidRequestError(f"the JSON schema cannot be enforced: {matcher}")
        with self._lock:
            self._matchers[key] = matcher
            if len(self._matchers) > _KEPT:
                self._matchers.popitem(last=False)
        return matcher

    def _usable(self, tool: Tool, deadline: float) -> Tool:
        """One odd schema must not end a session, so the arguments that are at fault go free."""

        def fault(candidate: Tool) -> str:
            if time.thread_time() > deadline:
                return "the tools take too long to compile"
            result = self._compile(lambda lark: self._block(lark, [candidate], False))
            return result if isinstance(result, str) else ""

        if not (cause := fault(tool)):
            return tool
        if tool.strict and not tool.grammar:
            message = f"the schema of strict tool {tool.name!r} cannot be enforced: {cause}"
            raise InvalidRequestError(message)
        log.warning("the schema of tool %r is enforced only in part: %s", tool.name, cause)
        root, declared = tool.parameters, mapping(tool.parameters, "properties")
        shared = {key: root[key] for key in ("$defs", "definitions") if key in root}

        def having(properties: Schema, required: object) -> Tool:
            schema = {**shared, "properties": properties, "required": required}
            return replace(tool, parameters=schema, grammar=None)

        sound: Schema = {
            key: {} if fault(having({key: one}, [key])) else one
            for key, one in list(declared.items())[: MAX_OPTIONAL + 1]
        }
        loose = having(sound, root.get("required"))
        return replace(loose, parameters={}) if not sound or fault(loose) else loose

    def _compile(self, start: Callable[[Lark], str]) -> LLMatcher | str:
        """The matcher, or why there is none."""
        syntax = self.syntax
        lark = Lark(self.tokenizer.special, (*syntax.openers, syntax.closer, *syntax.markers))
        try:
            grammar = lark.grammar(start(lark))
            matcher = LLMatcher(self.vocabulary, grammar, log_level=0, limits=probes.LIMITS)
        except TooLargeError as error:
            return str(error)
        except _EmptyError:
            return "no value fits it"
        except (TypeError, ValueError, RecursionError) as error:
            return f"it is malformed ({error})"
        return probes.error_of(matcher) or matcher
