"""Arguments as tags around untyped text, which several formats of calls spell in their own ways."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from mag.chat.calls.reader import MismatchError, Reader, Waiting
from mag.chat.calls.syntax import STEPS, Emit, dumps, escaped, read_json
from mag.chat.calls.untyped import typed, typed_together
from mag.chat.conversation import Tool
from mag.chat.events import Arguments
from mag.chat.grammar.schemas import SchemaReader
from mag.chat.grammar.variants import Schemas


@dataclass(frozen=True)
class Tags:
    """An argument is `opener`, a key, `middle`, a value in a `frame`, `closer` and `spacing`."""

    opener: str
    middle: tuple[str, ...]  # with `spacing` between its parts
    closer: str
    frame: str  # on either side of a value
    spacing: str
    enders: tuple[str, ...]  # that may follow the last argument, the usual one first
    barred: str = "<"  # from a key that has no quotes

    def read_name(self, reader: Reader) -> Waiting[str]:
        """A key, or a function's name that is written like one."""
        quoted = yield from reader.sees('"')
        plain = re.compile(f"[^{self.barred}\n]*")
        name = (yield from read_json(reader)) if quoted else (yield from reader.run(plain)).strip()
        if not (name or quoted) or not (yield from reader.accept(self.middle[0])):
            raise MismatchError
        return str(name)

    def read(self, reader: Reader, tool: Tool | None, emit: Emit) -> Waiting[None]:
        """All arguments of a call and its ender. They are passed on as a JSON object."""
        schema = SchemaReader(tool.parameters if tool else {}, STEPS)
        roots, separator = schema.arguments(), ""
        texts: dict[str, str] = {}
        held: list[str] = []  # from the first key whose type depends on the other arguments
        emit(Arguments("{"))
        while True:
            yield from reader.space()
            if not (yield from reader.accept(self.opener)):
                break
            key, parts = (yield from self.read_name(reader)), list[str]()
            yield from reader.expect(*self.middle[1:])
            members = [schema.member(root, key) for root in roots]
            possible = [one for one in members if False not in one] or members
            variants = schema.variants(possible[0])
            text_only = _all_strings(schema, possible)
            if held or not (text_only or all(one == possible[0] for one in possible)):
                held.append(key)
                yield from self._read_text(reader, parts.append)
            elif text_only:
                emit(Arguments(f'{separator}{dumps(key)}: "'))
                yield from self._read_text(reader, partial(_stream, parts, emit))
                emit(Arguments('"'))
                separator = ", "
            else:
                emit(Arguments(f"{separator}{dumps(key)}: "))
                yield from self._read_text(reader, parts.append)
                emit(Arguments(typed("".join(parts), variants, schema)[1]))
                separator = ", "
            texts[key] = "".join(parts)
        if not (yield from self._sees(reader, self.enders[1:])):
            yield from reader.expect(self.enders[0])
        found = typed_together(texts, roots, schema) if held else {}
        rest = ", ".join(f"{dumps(key)}: {found[key][1]}" for key in held)
        emit(Arguments(f"{separator if held else ''}{rest}}}"))

    def _read_text(self, reader: Reader, take: Callable[[str], object]) -> Waiting[None]:
        """A value without its frame. It may mention the closer."""
        yield from reader.accept(self.frame)
        while marker := (yield from reader.until((self.frame + self.closer, self.closer), take)):
            after = reader.at
            yield from reader.space()
            if (yield from self._sees(reader, (self.opener, *self.enders))):
                return
            if reader.ended and len(reader.text) - reader.at < len(self.enders[0]):
                return
            take(marker)
            reader.at = after
        raise MismatchError

    @staticmethod
    def _sees(reader: Reader, literals: tuple[str, ...]) -> Waiting[bool]:
        for literal in literals:
            if (yield from reader.sees(literal)):
                return True
        return False


def _all_strings(schema: SchemaReader, members: list[Schemas]) -> bool:
    return {variant.kind for one in members for variant in schema.variants(one)} == {"string"}


def _stream(parts: list[str], emit: Emit, text: str) -> None:
    parts.append(text)
    emit(Arguments(escaped(text)))
