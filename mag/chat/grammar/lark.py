"""Builds a grammar in llguidance's dialect of Lark. Methods return expressions to use in rules."""

import json
import math
import time
from collections.abc import Mapping, Sequence
from functools import reduce

MAX_SECONDS = 10.0  # of CPU time, to write one grammar
ANY = "/(?s:.*)/"
_BITS = 64  # of a rule's parameter
_MOST_UNORDERED = 48  # required members
_COUNT_BITS = 8
_FULL = (1 << _COUNT_BITS) - 1  # where the count stays


class TooLargeError(Exception):
    """A schema would take too long to compile."""


class Lark:
    """A grammar as it is being written. Rules and terminals with the same body are one."""

    SPACE = "/[ \\n\\t]{1,40}/?"  # bounded, or a weak model could pad without end

    def __init__(self, special: Mapping[str, int], markers: tuple[str, ...]) -> None:
        """Those `markers` that are special tokens are matched as such by `literal`."""
        self._tokens = {marker: special[marker] for marker in markers if marker in special}
        self._lines: list[str] = []
        self._names: dict[object, str] = {}
        self._count = 0
        self._embedded: dict[str, str] = {}  # names, by source
        self._deadline = time.thread_time() + MAX_SECONDS

    def grammar(self, start: str) -> str:
        main = "\n".join(["%llguidance {}", f"start: {start}", *self._lines])
        others = [{"name": name, "lark_grammar": text} for text, name in self._embedded.items()]
        return json.dumps({"grammars": [{"lark_grammar": main}, *others]})

    def check_time(self) -> None:
        if time.thread_time() > self._deadline:
            raise TooLargeError(f"it takes over {MAX_SECONDS:g} s to compile")

    def embedded(self, source: str) -> str:
        """A whole grammar from a client, with names of its own."""
        return self.rule("@" + self._embedded.setdefault(source, f"g{len(self._embedded)}"))

    def reserve(self, letter: str = "r") -> str:
        """A name to `define` later."""
        self._count += 1
        return f"{letter}{self._count}"

    def define(self, name: str, body: str) -> None:
        self._lines.append(f"{name}: {body}")

    def rule(self, body: str) -> str:
        return self._named("r", body)

    def terminal(self, body: str) -> str:
        return self._named("T", body)

    @staticmethod
    def text(text: str) -> str:
        return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")

    def one_of(self, texts: Sequence[str]) -> str:
        return self.terminal(" | ".join(map(self.text, texts)))

    def is_token(self, markup: str) -> bool:
        return markup in self._tokens

    def literal(self, markup: str) -> str:
        return f"<[{self._tokens[markup]}]>" if markup in self._tokens else self.text(markup)

    def closing(self, token: str) -> str:
        """A special token after a terminal.

        Its spelling is allowed too, since llguidance panics if it must force a special token while
        its lexer has yet to see that the terminal is over.
        """
        return self.rule(f"{self.literal(token)} | {self.text(token)}")

    def text_until(self, limits: Sequence[str], end: str, frame: str = "") -> str:
        """Raw text that matches all `limits`, and then `frame` and `end`."""
        if end in self._tokens:
            return f"{self.terminal(' & '.join(limits) or ANY)} {self.closing(end)}"
        if limits:
            free = f"~({ANY} {self.text(end)} {ANY})"
            body = f"({' & '.join([*limits, free])}) {self.text(frame + end)}"
        else:
            body = f"{ANY} {self.text(end)}"
        return self.lazy(body)

    def lazy(self, body: str) -> str:
        """A terminal that ends at its first match. Only other lazy ones can match beside it."""
        return self._named("r", self.terminal(body), "[lazy]")

    @staticmethod
    def repeated(item: str, separator: str, least: int, most: float) -> str:
        if most < 1:
            return '""'
        count = f"{{{max(least - 1, 0)},{'' if math.isinf(most) else int(most) - 1}}}"
        more = f"({separator} {item}){count}" if most > 1 else ""
        return f"({item} {more}){'' if least else '?'}"

    @staticmethod
    def tracked(required: int, *, ordered: bool) -> int:
        """How many optional members `unordered` can keep from repeating."""
        in_turn = ordered or required > _MOST_UNORDERED
        return _BITS - _COUNT_BITS - (required.bit_length() if in_turn else required)

    def unordered(
        self,
        required: Sequence[str],
        optional: Sequence[str],
        repeating: Sequence[str],
        separator: str,
        size: tuple[int, float],
        *,
        ordered: bool = False,
        trailing: Sequence[str] = (),
    ) -> str | None:
        """Members in any order, so that a model loses none by having written a later one first.

        `ordered` keeps the required ones in turn, which loses nothing either. Those of
        `repeating` that are `trailing` come only after all required ones. `size` is the least and
        most members in all. `None` if that cannot be met.
        """
        least, most = max(size[0] - len(required), 0), size[1] - len(required)
        if least > most or (least > len(optional) and not repeating):
            return None
        if not (required or optional or repeating):
            return '""'
        key = (*map(tuple, (required, optional, repeating, trailing)), separator, size, ordered)
        if key in self._names:
            return self._names[key]
        # The parameter has three fields: the required members so far, the optional ones, and a
        # count of the repeating ones.
        name, last = self.reserve(), _BITS - _COUNT_BITS
        first = last - self.tracked(len(required), ordered=ordered)
        needed, chosen, count = f"[0:{first}]", f"[{first}:{last}]", f"[{last}:{_BITS}]"

        def extras(number: int) -> str:
            """The condition that there are at least so many members besides the required ones."""
            sums = (
                f"and(bit_count_ge({chosen}, {some}), ge({count}, {min(number - some, _FULL)}))"
                for some in range(min(number, len(optional)) + 1)
            )
            return reduce("or({}, {})".format, sums)

        steps: list[tuple[str, str, list[str]]] = []  # a member, the next parameter, conditions
        if ordered or len(required) > _MOST_UNORDERED:
            steps += [
                (m, f"incr({needed})", [f"eq({needed}, {i})"]) for i, m in enumerate(required)
            ]
            done = [f"eq({needed}, {len(required)})"] if required else []
        else:
            steps += [(m, f"set_bit({i})", [f"bit_clear({i})"]) for i, m in enumerate(required)]
            done = [f"is_ones({needed})"] if required else []
        after_required, done = done, done + ([extras(least)] if least else [])
        room = [f"not({extras(int(most))})"] if most <= _FULL else []
        for bit, member in enumerate(optional, first):
            steps.append((member, f"set_bit({bit})", [f"bit_clear({bit})", *room]))
        for member in repeating:
            when = room + (after_required if member in trailing else [])
            steps.append((member, f"incr({count})" if least or room else "_", when))
        for rule, before in ((name, ""), (f"{name}_more", separator)):
            lines = [f"{before} {m} {name}_more::{then}{_if(when)}" for m, then, when in steps]
            self.define(f"{rule}::_", "\n  | ".join([f'""{_if(done)}', *lines]))
        self._names[key] = f"{name}::0"
        return self._names[key]

    def _named(self, letter: str, body: str, options: str = "") -> str:
        if (key := (letter, body, options)) not in self._names:
            self._names[key] = self.reserve(letter)
            self.define(self._names[key] + options, body)
        return self._names[key]


def _if(conditions: Sequence[str]) -> str:
    return f" %if {reduce('and({}, {})'.format, conditions)}" if conditions else ""
