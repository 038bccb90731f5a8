"""Jinja for downloaded templates: immutable, without a loader, and limited in time and size.

A template can only run long through a loop or a call, and only grow through an operator, a call
or a filter. Each of those passes through a check here.
"""

import functools
import json
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from mag.chat.templates.loops import end_when_idle
from mag.engine import InvalidRequestError
from mag.errors import cause_of

MAX_SECONDS = 5.0  # of the rendering thread's CPU time
MAX_CHARACTERS = 80 << 20  # of any one value; above the largest request body
_MAX_WIDTH = 64  # of an indent

# These take a width, so one call can ask for any amount of memory. No chat template needs them.
_PADDING_METHODS = frozenset({"center", "expandtabs", "ljust", "rjust", "zfill", "to_bytes"})
_PADDING_FILTERS = ("batch", "center", "format", "slice", "wordwrap")
_DICT_ATTRIBUTES = frozenset(dir(dict))

_render = threading.local()


class TemplateError(InvalidRequestError):
    """A failure of the model's chat template."""

    def __init__(self, cause: object) -> None:
        super().__init__(f"the model's chat template failed: {' '.join(str(cause).split())}")


class TemplateLimitError(TemplateError):
    """A template ran too long or wrote too much."""


def compile_template(source: str, rewrite: Callable[[str], str]) -> jinja2.Template:
    """`rewrite` is applied to each piece of text that the template itself contains."""
    try:
        tree = _Instrument(rewrite).visit(_environment().parse(source))
        tree.set_environment(_environment())
        return _environment().from_string(tree)
    except (jinja2.TemplateError, RecursionError, SyntaxError, ValueError) as error:
        raise TemplateError(error) from None


def render(template: jinja2.Template, variables: Mapping[str, Any]) -> str:
    _render.deadline, _render.steps = time.thread_time() + MAX_SECONDS, 0
    parts, size = [], 0
    try:
        for part in template.generate(variables):
            parts.append(part)
            size += len(part)
            _check_size(size)
    except TemplateError:
        raise
    except Exception as error:  # the template is foreign code, and may raise anything
        raise TemplateError(str(error) or cause_of(error)) from None
    return "".join(parts)


def _check_size(size: int) -> None:
    if size > MAX_CHARACTERS:
        raise TemplateLimitError(f"it made over {MAX_CHARACTERS} characters")


def _step() -> None:
    _render.steps += 1
    if _render.steps % 16 == 0 and time.thread_time() > _render.deadline:
        raise TemplateLimitError(f"it ran for over {MAX_SECONDS:g} s")


def _checked(value: Any) -> Any:
    _step()
    if isinstance(value, str | list | tuple):
        _check_size(len(value))
    return value


def _stepping(items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        _step()
        yield item


def _check_replace(text: Any, old: Any, new: Any, *_: Any, **__: Any) -> None:
    _check_size(str(text).count(str(old)) * len(str(new)))


def _check_join(separator: Any, items: list[Any]) -> None:
    _check_size(len(items) * len(str(separator)) + sum(len(i) for i in items if isinstance(i, str)))


def _check_indent(width: Any) -> None:
    if (len(width) if isinstance(width, str) else width or 0) > _MAX_WIDTH:
        raise TemplateLimitError(f"it indents by over {_MAX_WIDTH}")


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"+", "*", "**", "%"})

    def getattr(self, obj: Any, attribute: str) -> Any:
        # Nearly every look-up is one of these two, and the general way takes ten times as long.
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES and attribute in obj:
            return obj[attribute]
        if type(obj) is Namespace and not attribute.startswith("_"):
            try:
                return getattr(obj, attribute)
            except AttributeError:
                pass
        return super().getattr(obj, attribute)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        return attr not in _PADDING_METHODS and super().is_safe_attribute(obj, attr, value)

    def unsafe_undefined(self, obj: Any, attribute: str) -> NoReturn:
        raise TemplateError(f"it may not use {attribute!r} of a {type(obj).__name__}")

    def wrap_str_format(self, value: Any) -> Callable[..., str] | None:
        wrapped = super().wrap_str_format(value)
        if wrapped and ":" in _format_fields(value.__self__):
            raise TemplateError("it may not use a format specification")
        return wrapped

    def call(self, context: Context, obj: Any, /, *args: Any, **kwargs: Any) -> Any:
        owner = getattr(obj, "__self__", None)
        if isinstance(owner, str) and obj.__name__ == "replace":
            _check_replace(owner, *args)
        elif isinstance(owner, str) and obj.__name__ == "join":
            args = (list(args[0]),)
            _check_join(owner, args[0])
        _step()
        return _checked(super().call(context, obj, *args, **kwargs))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "%" and isinstance(left, str):
            raise TemplateError("it may not format with %")
        if operator == "*" and isinstance(left, Sized) != isinstance(right, Sized):
            _check_size(len(left) * right if isinstance(left, Sized) else left * len(right))
        elif operator in ("*", "**") and isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else left.bit_length()
            if bits > 4096:
                raise TemplateLimitError("it made a number of over 4096 bits")
        return _checked(super().call_binop(context, operator, left, right))


def _format_fields(pattern: str) -> str:
    return "".join(field.partition("}")[0] for field in pattern.split("{")[1:])


class _Instrument(NodeTransformer):
    def __init__(self, rewrite: Callable[[str], str]) -> None:
        self._rewrite = rewrite

    def visit_Const(self, node: nodes.Const) -> nodes.Node:
        if isinstance(node.value, str):
            node.value = self._rewrite(node.value)
        return node

    def visit_TemplateData(self, node: nodes.TemplateData) -> nodes.Node:
        node.data = self._rewrite(node.data)
        return node

    def visit_For(self, node: nodes.For) -> nodes.Node:
        self.generic_visit(node)
        end_when_idle(node)
        node.iter = self._through("stepping", node.iter)
        return node

    def visit_Concat(self, node: nodes.Concat) -> nodes.Node:
        self.generic_visit(node)
        return self._through("checked", node)

    def visit_Filter(self, node: nodes.Filter) -> nodes.Node:
        self.generic_visit(node)
        return self._through("checked", node)

    def visit_AssignBlock(self, node: nodes.AssignBlock) -> nodes.Node:
        self.generic_visit(node)
        node.filter = node.filter or self._through("checked", None)
        return node

    @staticmethod
    def _through(name: str, value: nodes.Node | None) -> nodes.Filter:
        return nodes.Filter(value, name, [], [], None, None, lineno=getattr(value, "lineno", 1))


class _Generation(Extension):
    """`{% generation %}` marks the assistant's text for training, and means nothing here."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _tojson(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Unlike Jinja's own, this keeps the order of keys and leaves HTML alone."""
    _check_indent(indent)
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _raise(message: object) -> NoReturn:
    raise TemplateError(message)


@functools.cache
def _environment() -> _Sandbox:
    environment = _Sandbox(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, "jinja2.ext.loopcontrols"]
    )
    filters: dict[str, Any] = environment.filters
    join, replace, indent = filters["join"], filters["replace"], filters["indent"]

    @jinja2.pass_eval_context
    def limited_join(context: Any, items: Any, d: str = "", attribute: Any = None) -> Any:
        _check_join(d, items := list(items))
        return join(context, items, d, attribute)

    @jinja2.pass_eval_context
    def limited_replace(context: Any, s: Any, old: Any, new: Any, count: Any = None) -> Any:
        _check_replace(s, old, new)
        return replace(context, s, old, new, count)

    def limited_indent(s: str, width: Any = 4, first: bool = False, blank: bool = False) -> Any:
        _check_indent(width)
        return indent(s, width, first, blank)

    for name in _PADDING_FILTERS:
        del filters[name]
    filters.update(
        join=limited_join,
        replace=limited_replace,
        indent=limited_indent,
        tojson=_tojson,
        # A filter that takes the context is never evaluated while compiling, outside the limits.
        checked=jinja2.pass_context(lambda _, value: _checked(value)),
        stepping=jinja2.pass_context(lambda _, items: _stepping(items)),
    )
    del environment.globals["lipsum"]
    environment.globals.update(
        raise_exception=_raise, strftime_now=lambda pattern: datetime.now().strftime(pattern)
    )
    return environment
