"""Renders a chat template to segments: the special tokens that it wrote, and the text between.

Each special token in the template's own text is replaced by a mark, a lone surrogate. Valid
Unicode has none, and everything from outside is made valid first, so no text from a user or a
tool can become a special token, whatever the template joins it to.
"""

import re
import threading
from collections.abc import Mapping
from typing import Any

from mag.chat.templates import sandbox
from mag.formats.tokenizer import Tokenizer, valid_unicode

Segment = str | int  # text, or the id of a special token

_FIRST_MARK, _SHIELD = 0xD800, "\udfff"
_SURROGATE = re.compile("([\ud800-\udfff])")
_MARK = re.compile("([\ud800-\udffe])")


def _any_of(texts: list[str]) -> re.Pattern[str]:
    longest_first = sorted(texts, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


def _in_parts(message: dict[str, Any]) -> dict[str, Any]:
    text = message["content"]
    return message | {"content": [{"type": "text", "text": text}]} if type(text) is str else message


class Template:
    """A model's compiled chat template."""

    def __init__(self, source: str, tokenizer: Tokenizer) -> None:
        self.source = source
        self.takes_parts = False  # it reads a message's content only as a list of parts
        self._special = tokenizer.special
        self._any_special = _any_of([text for text in self._special if text])
        self._marks: dict[str, str] = {}  # a token's text -> its mark
        self._texts: dict[str, str] = {}  # and back
        self._lock = threading.Lock()
        self._compiled = sandbox.compile_template(source, self.own)
        self._constants = {
            name: "" if token is None else self.own(tokenizer.decode([token]))
            for name, token in (("bos_token", tokenizer.bos_id), ("eos_token", tokenizer.eos_id))
        }
        self._assembled: re.Pattern[str] | None = None

    def own(self, text: str) -> str:
        """Mark the special tokens in text that the template or mag wrote."""
        return self._any_special.sub(self._mark, valid_unicode(text))

    def foreign(self, value: Any) -> Any:
        """A JSON value from outside, made safe to render."""
        if isinstance(value, str):
            value = valid_unicode(value)
            if self._assembled:
                return self._assembled.sub(lambda m: m[0][0] + _SHIELD + m[0][1:], value)
            return value
        if isinstance(value, Mapping):
            return {self.foreign(key): self.foreign(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.foreign(item) for item in value]
        return value

    def learn_assembled(self, rendered: str) -> None:
        """Note the tokens that the template puts together, as in `'<|' + role + '|>'`.

        `rendered` comes from harmless messages. Such tokens can only be found in the output, so
        foreign text that spells one is broken up by a shield until the output has been cut.
        """
        if found := self._any_special.findall(rendered):
            self._assembled = _any_of(list(set(found)))

    def render(self, **variables: Any) -> str:
        """Marked text. Every string in `variables` has been through `own` or `foreign`."""
        if self.takes_parts:
            variables["messages"] = list(map(_in_parts, variables["messages"]))
        text = sandbox.render(self._compiled, self._constants | variables)
        return self._assembled.sub(self._mark, text) if self._assembled else text

    def plain(self, marked: str) -> str:
        return _SURROGATE.sub(lambda m: self._texts.get(m[0], ""), marked)

    def segments(self, marked: str) -> list[Segment]:
        segments: list[Segment] = []
        for index, part in enumerate(_MARK.split(marked)):
            if index % 2 == 0:
                if part:
                    segments.append(part.replace(_SHIELD, ""))
            elif part in self._texts:
                segments.append(self._special[self._texts[part]])
        return segments

    def _mark(self, match: re.Match[str]) -> str:
        with self._lock:
            if match[0] not in self._marks:
                mark = chr(_FIRST_MARK + len(self._marks))
                if mark == _SHIELD:
                    raise sandbox.TemplateError("it has over 2047 special tokens")
                self._marks[match[0]], self._texts[mark] = mark, match[0]
            return self._marks[match[0]]
