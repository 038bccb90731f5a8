"""The grammar of tagged arguments."""

from mag.chat.calls.syntax import dumps
from mag.chat.calls.tagged import Tags
from mag.chat.conversation import Tool
from mag.chat.grammar import numbers, patterns, scalars, text_grammars
from mag.chat.grammar.lark import ANY
from mag.chat.grammar.values import JsonValues, MemberStyle
from mag.chat.grammar.variants import Schemas


class TagRules:
    """Writes the rules of one call.

    Where the tags are plain text, a value ends with the next tag's `<`, so that it can hold the
    closer. Where they are special tokens, it has no frame and needs no such care.
    """

    def __init__(self, tags: Tags, values: JsonValues) -> None:
        self._tags, self._values, self._lark = tags, values, values.lark
        self._tokens = self._lark.is_token(tags.closer)
        self._closing = f"{tags.closer}{tags.spacing}<"
        self._end = self._lark.text(tags.frame + self._closing)
        if self._tokens:
            self._end = f"{self._lark.closing(tags.closer)} {self._markup(tags.spacing)}"

    def call(self, tool: Tool, head: str) -> str | None:
        """From `head` to the usual ender."""
        tags, lark, barred = self._tags, self._lark, self._tags.barred
        middle = [text for part in tags.middle for text in (tags.spacing, part)][1:]
        if self._tokens:
            first, between = lark.text(head + tags.spacing), self._markup(*middle)
            opener, last = lark.literal(tags.opener), lark.literal(tags.enders[0])
        else:
            first, between = lark.text(f"{head}{tags.spacing}<"), "".join(middle) + tags.frame
            opener, between, last = map(lark.text, (tags.opener[1:], between, tags.enders[0][1:]))
        style = MemberStyle(opener, between, "", rf'[^{barred}\s"]([^{barred}\n]*[^{barred}\s])?')
        members = self._values.arguments(tool, style, self._value, self._custom_input(tool))
        return members and f"{first} {members} {last}"

    def _markup(self, *parts: str) -> str:
        return " ".join(map(self._lark.literal, filter(None, parts)))

    def _closed(self, terminal: str) -> str:
        if self._tokens:
            return f"{self._lark.terminal(terminal)} {self._end}"
        return self._lark.lazy(f"({terminal}) {self._end}")

    def _text(self, limits: list[str]) -> str:
        if self._tokens:
            return self._closed(" & ".join(limits) or ANY)
        return self._lark.text_until(limits, self._closing, frame=self._tags.frame)

    def _custom_input(self, tool: Tool) -> str | None:
        if tool.grammar is None:
            return None
        if tool.grammar.syntax == "regex":
            return self._text([patterns.whole(tool.grammar.definition)])
        if self._tokens:
            inner: str | None = text_grammars.source(tool.grammar)
        else:
            inner = text_grammars.before(tool.grammar, self._tags.frame + self._closing)
        return inner and f"{self._lark.embedded(inner)} {self._end}"

    def _value(self, schemas: Schemas) -> str | None:
        """A value and its closing tag."""
        values, forms = self._values, list[str | None]()
        variants = values.reader.variants(schemas)
        # The lexer follows a string as far as it can, and could not go back to read a list instead.
        brackets, kinds = {"array": r"\[", "object": r"\{"}, {variant.kind for variant in variants}
        openers = "".join(brackets[kind] for kind in brackets if kind in kinds)
        for variant in variants:
            if variant.kind not in brackets and (choices := values.choices(variant)) is not None:
                texts = [one if isinstance(one, str) else dumps(one) for one in choices]
                texts += map(repr, choices) if variant.kind in ("boolean", "null") else ()
                forms.append(self._closed(self._lark.one_of(texts)) if texts else None)
            elif variant.kind in ("integer", "number") and not variant.steps:
                number = numbers.terminal(variant.kind, *variant.bounds)
                forms.append(number and self._closed(number))
            elif variant.kind != "string":
                forms.append((value := values.variant(variant)) and f"{value} {self._end}")
            elif limits := scalars.raw_limits(variant, values.reader.given_up):
                # With `~`, llguidance would go through a counted repeat's states without a bound.
                unopened = f"(/[^{openers}]/ {ANY})?"
                forms.append(self._text([*limits, *[unopened] * bool(openers)]))
            elif limits is not None:
                return self._text([])
        return values.either(forms)
