"""Calls as tags around untyped text: Qwen3.5 and later, and Nemotron.

<tool_call>\\n<function=f>\\n<parameter=k>\\nvalue\\n</parameter>\\n</function>\\n</tool_call>
"""

import re
from collections.abc import Callable, Mapping
from functools import partial

from mag.chat.bounds import too_deep
from mag.chat.calls.reader import MismatchError, Reader, Waiting
from mag.chat.calls.syntax import (
    STEPS,
    CallSyntax,
    Emit,
    dumps,
    escaped,
    from_json,
    from_python,
    read_json,
)
from mag.chat.conversation import Tool
from mag.chat.events import Arguments, CallEnd, CallStart
from mag.chat.grammar import numbers, patterns, scalars, text_grammars
from mag.chat.grammar.lark import ANY, Lark
from mag.chat.grammar.schemas import SchemaReader
from mag.chat.grammar.values import JsonValues, MemberStyle
from mag.chat.grammar.variants import Schemas, SchemaVariant, kind_of

_NAME = re.compile(r"[^<>\n]*")
_END = "</parameter>"
# In the grammar a value ends with the next tag's `<`, so that it can hold XML that has this tag.
_CLOSING = f"{_END}\n<"
_FRAMED_END = f"\n{_CLOSING}"
_STYLE = MemberStyle('"parameter="', '">\\n"', "", bare=r'[^<>\s"]([^<>\n]*[^<>\s])?')


class _TaggedValues(JsonValues):
    """JSON, but for a custom tool's input, which is raw."""

    def custom_input(self, tool: Tool) -> str | None:
        if tool.grammar is None:
            return None
        if tool.grammar.syntax == "regex":
            whole = patterns.whole(tool.grammar.definition)
            return self.lark.text_until([whole], _CLOSING, frame="\n")
        inner = text_grammars.before(tool.grammar, _FRAMED_END)
        return inner and f"{self.lark.embedded(inner)} {self.lark.text(_FRAMED_END)}"


class XmlCalls(CallSyntax):
    """Calls in the tagged format, where only the schema tells the type of a value."""

    opener, closer, gap = "<tool_call>", "</tool_call>", "\n"
    values = _TaggedValues

    def parse(self, reader: Reader, tools: Mapping[str, Tool], emit: Emit) -> Waiting[None]:
        yield from reader.expect("<function=")
        name = yield from _read_name(reader)
        schema = SchemaReader(tools[name].parameters if name in tools else {}, STEPS)
        roots, separator = schema.arguments(), ""
        texts: dict[str, str] = {}
        held: list[str] = []  # from the first key whose type depends on the other arguments
        emit(CallStart(name))
        emit(Arguments("{"))
        while True:
            yield from reader.space()
            if not (yield from reader.accept("<parameter=")):
                break
            key, parts = (yield from _read_name(reader)), list[str]()
            members = [schema.member(root, key) for root in roots]
            possible = [one for one in members if False not in one] or members
            variants = schema.variants(possible[0])
            text_only = _all_strings(schema, possible)
            if held or not (text_only or all(one == possible[0] for one in possible)):
                held.append(key)
                yield from _read_text(reader, parts.append)
            elif text_only:
                emit(Arguments(f'{separator}{dumps(key)}: "'))
                yield from _read_text(reader, partial(_stream, parts, emit))
                emit(Arguments('"'))
                separator = ", "
            else:
                emit(Arguments(f"{separator}{dumps(key)}: "))
                yield from _read_text(reader, parts.append)
                emit(Arguments(_typed("".join(parts), variants, schema)[1]))
                separator = ", "
            texts[key] = "".join(parts)
        if not (yield from reader.sees(self.closer)):
            yield from reader.expect("</function>")
        typed = _typed_together(texts, roots, schema) if held else {}
        rest = ", ".join(f"{dumps(key)}: {typed[key][1]}" for key in held)
        emit(Arguments(f"{separator if held else ''}{rest}}}"))
        emit(CallEnd())
        yield from self.close(reader)

    def call_rule(self, values: JsonValues, tool: Tool) -> str | None:
        members = values.arguments(tool, _STYLE, partial(_value_rule, values))
        head = values.lark.literal(f"<function={tool.name}>\n<")
        return members and f'{head} {members} "/function>"'

    def block_rule(self, lark: Lark, call: str, *, several: bool) -> str:
        return f'"\\n" {call} "\\n" {lark.literal(self.closer)}'


def _value_rule(values: JsonValues, schemas: Schemas) -> str | None:
    """A value and its closing tag."""
    lark, variants, forms = values.lark, values.reader.variants(schemas), list[str | None]()
    end = lark.text(_FRAMED_END)
    # The lexer follows a string as far as it can, and could not go back to read a list instead.
    brackets = {"array": r"\[", "object": r"\{"}
    openers = "".join(brackets[kind] for kind in brackets if any(v.kind == kind for v in variants))
    for variant in variants:
        if variant.kind not in brackets and (choices := values.choices(variant)) is not None:
            texts = [one if isinstance(one, str) else dumps(one) for one in choices]
            texts += map(repr, choices) if variant.kind in ("boolean", "null") else ()
            forms.append(lark.lazy(f"{lark.one_of(texts)} {end}") if texts else None)
        elif variant.kind in ("integer", "number") and not variant.steps:
            number = numbers.terminal(variant.kind, *variant.bounds)
            forms.append(number and lark.lazy(f"({number}) {end}"))
        elif variant.kind != "string":
            forms.append((value := values.variant(variant)) and f"{value} {end}")
        elif limits := scalars.raw_limits(variant, values.reader.given_up):
            limits += [f"~(/[{openers}]/ {ANY})"] if openers else []
            forms.append(lark.text_until(limits, _CLOSING, frame="\n"))
        elif limits is not None:
            return lark.text_until([], _CLOSING)
    return values.either(forms)


def _all_strings(schema: SchemaReader, members: list[Schemas]) -> bool:
    return {variant.kind for one in members for variant in schema.variants(one)} == {"string"}


def _stream(parts: list[str], emit: Emit, text: str) -> None:
    parts.append(text)
    emit(Arguments(escaped(text)))


def _read_name(reader: Reader) -> Waiting[str]:
    quoted = yield from reader.sees('"')
    name = (yield from read_json(reader)) if quoted else (yield from reader.run(_NAME)).strip()
    if not (name or quoted) or not (yield from reader.accept(">")):
        raise MismatchError
    return str(name)


def _read_text(reader: Reader, take: Callable[[str], object]) -> Waiting[None]:
    """A value without its one framing newline at each end. It may mention the closing tag."""
    yield from reader.accept("\n")
    while marker := (yield from reader.until((f"\n{_END}", _END), take)):
        after = reader.at
        yield from reader.space()
        for follower in ("<parameter=", "</function>", "</tool_call>"):
            if (yield from reader.sees(follower)):
                return
        if reader.ended and len(reader.text) - reader.at < len("</function>"):
            return
        take(marker)
        reader.at = after
    raise MismatchError


def _typed(text: str, variants: list[SchemaVariant], schema: SchemaReader) -> tuple[object, str]:
    """What a text means, and that as JSON. Where a string would do, Python's `None` is a string."""
    as_text, as_json = (text, dumps(text)), from_json(text)
    as_python = None if as_json else from_python(text)
    variants = variants or schema.variants(())
    clear = as_python if text in ("True", "False") else as_json
    if clear and not isinstance(clear[0], dict | list) and text != text.strip():
        clear = None
    if any(one and too_deep(one[0]) for one in (as_json, as_python)):
        return as_text
    other = [one for one in (as_json, as_python) if one and not isinstance(one[0], str)]
    first = [clear] if clear and not isinstance(clear[0], str) else []
    for value, written in [*first, as_text, *other]:
        if any(schema.admits(variant, value) for variant in variants):
            return value, written
    kinds = {variant.kind for variant in variants}  # it breaks the schema, and the client decides
    for value, written in other:
        if "integer" in kinds and isinstance(value, float) and value.is_integer():
            return int(value), dumps(int(value))
        if kind_of(value) in kinds or (kind_of(value) == "integer" and "number" in kinds):
            return value, written
    return as_text


def _typed_together(
    texts: dict[str, str], roots: list[SchemaVariant], schema: SchemaReader
) -> dict[str, tuple[object, str]]:
    """By the first variant of the tool's schema that all the arguments fit."""

    def typed(root: SchemaVariant) -> dict[str, tuple[object, str]]:
        variants = {key: schema.variants(schema.member(root, key)) for key in texts}
        return {key: _typed(text, variants[key], schema) for key, text in texts.items()}

    for root in roots:
        found = typed(root)
        if schema.admits(root, {key: value for key, (value, _) in found.items()}):
            return found
    return typed(roots[0])
