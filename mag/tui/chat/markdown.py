"""A model's Markdown as styled lines. Nothing in it can act on the terminal.

Links, images and HTML are left as they were written, so that no text is hidden behind other text.
"""

import io
from typing import Any, ClassVar

from markdown_it import MarkdownIt
from markdown_it.token import Token
from rich import markdown
from rich.console import Console, ConsoleOptions, RenderResult
from rich.syntax import Syntax
from rich.table import Table
from rich.text import Text
from rich.theme import Theme

from mag.tui import text

_PARSER = (
    MarkdownIt("commonmark", {"html": False, "maxNesting": 100})
    .enable(["table", "strikethrough"])
    .disable(["link", "image", "autolink", "reference"])
)
_THEME = Theme(  # only the terminal's own colours, which suit its background
    {"markdown.code": "cyan", "markdown.code_block": "none", "markdown.block_quote": "italic"}
    | {f"markdown.h{level}": "bold" if level > 2 else "bold underline" for level in range(1, 7)}
)
_CONSOLE = Console(file=io.StringIO(), theme=_THEME)


class _Heading(markdown.Heading):
    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        yield self.text


class _Code(markdown.CodeBlock):
    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        """Without a margin, so that it can be copied."""
        yield Syntax(self.text.plain.rstrip(), self.lexer_name, theme="ansi_dark", word_wrap=True)


class _Table(markdown.TableElement):
    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        for table in super().__rich_console__(console, options):
            for column in table.columns if isinstance(table, Table) else ():
                column.overflow = "fold"
            yield table


class _Markdown(markdown.Markdown):
    elements: ClassVar[dict[str, Any]] = markdown.Markdown.elements | {
        "heading_open": _Heading,
        "fence": _Code,
        "code_block": _Code,
        "table_open": _Table,
    }

    def __init__(self, tokens: list[Token]) -> None:
        super().__init__("", hyperlinks=False)
        self.parsed = tokens


def render(source: str, width: int) -> list[Text]:
    """With no empty line at either end. A line break in the source stays one."""
    tokens = _PARSER.parse(text.plain(source))
    for child in (child for token in tokens for child in token.children or ()):
        child.content = text.plain(child.content)  # an entity may have stood for a control code
        child.type = "hardbreak" if child.type == "softbreak" else child.type
    lines = []
    for segments in _CONSOLE.render_lines(_Markdown(tokens), _options(width), pad=False):
        line = Text.assemble(*((part.text, part.style or "") for part in segments))
        line.rstrip()
        lines.append(line)
    used = [number for number, line in enumerate(lines) if line]
    return lines[used[0] : used[-1] + 1] if used else []


def wrapped(source: str, width: int, style: str = "") -> list[Text]:
    """Text that is not Markdown."""
    whole = Text(text.plain(source).strip("\n"), style)
    return list(whole.wrap(_CONSOLE, max(1, width), tab_size=4))


def _options(width: int) -> ConsoleOptions:
    return _CONSOLE.options.update(width=max(1, width))


class MarkdownStream:
    """Renders a growing text. A block is settled once the next has begun, and is rendered once."""

    def __init__(self, width: int) -> None:
        self.width = width
        self._done = 0  # characters

    def advance(self, source: str, *, whole: bool) -> tuple[list[Text], list[Text]]:
        """The lines that have settled since the last call, and those that may still change."""
        rest, settled = source[self._done :], list[Text]()
        lines = rest.split("\n")
        starts = [
            token.map[0]
            for token in _PARSER.parse(text.plain("\n".join(lines[:-1])))  # whole lines only
            if token.level == 0 and token.map
        ]
        ends = [*starts[1:], len(lines)] if whole else starts[1:]
        for start, end in zip([0, *ends], ends, strict=False):
            block = "\n".join(lines[start:end])
            settled += self._block(block)
            self._done += len(block) + 1
        return settled, self._block(source[self._done :])

    def _block(self, source: str) -> list[Text]:
        lines = render(source, self.width)
        return [Text(), *lines] if lines and self._done else lines
