"""Ends a template's loop once it has nothing more to do.

Plain Jinja has no `break`, so templates set a flag and idle through the rest. Gemma 4's does that
over all later messages for each message, which takes seconds in a long history.
"""

from jinja2 import nodes


def end_when_idle(loop: nodes.For) -> None:
    """For a body that is one `if`, which does nothing while a flag from outside has one value."""
    match loop:
        case nodes.For(body=[nodes.If() as branch], else_=[], test=None, recursive=False):
            own = {"loop", *(name.name for name in _names(loop.target))}
        case _:
            return
    match branch:
        case nodes.If(test=flag, body=[]) if _is_flag(flag, own):
            branch.body = [nodes.Break(lineno=branch.lineno)]
        case nodes.If(test=nodes.Not(node=flag), elif_=[], else_=[]) if _is_flag(flag, own):
            branch.else_ = [nodes.Break(lineno=branch.lineno)]


def _is_flag(test: nodes.Node, own: set[str]) -> bool:
    """Whether it reads `name.attribute` of a name that the loop does not set."""
    match test:
        case nodes.Getattr(node=nodes.Name(name=name)):
            return name not in own
    return False


def _names(target: nodes.Node) -> list[nodes.Name]:
    return [target] if isinstance(target, nodes.Name) else [*target.find_all(nodes.Name)]
