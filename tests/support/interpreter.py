"""Makes Triton's interpreter many times as fast. It still does all the arithmetic and checks.

Left alone, it spends most of its time on types. So the first call of a builtin or a device function
with some types and constants is recorded as the operations on arrays that it comes to, and later
ones replay those. A call that looks at a tensor's numbers, as a branch does, is never replayed.
"""

from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property, partial
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
from triton.language import core, standard
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle

_BUILDER, _SEMANTIC = interpreter.interpreter_builder, interpreter.interpreter_semantic
_RECORDINGS = {}  # by function and arguments


class _Watched(TensorHandle):
    """A tensor's numbers during a recording."""

    def __init__(self, recording, real, slot):
        self.recording, self.real, self.slot = recording, real, slot
        self.dtype, self.attr = real.dtype, real.attr

    @property
    def data(self):
        self.recording.looked = True
        return self.real.data


def _real(value):
    return value.real if type(value) is _Watched else value


class _Recording:
    """Takes the builder's place for one call. Each value has a slot, where a constant stays."""

    def __init__(self):
        self.constants, self.varying, self.steps = [], set(), []
        self.looked = self.placed = False  # at numbers; at its program's place in the grid

    def __getattr__(self, name):
        member = getattr(_BUILDER, name)
        return partial(self._build, member, "program" in name) if callable(member) else member

    def record(self, function, arguments, named):
        """Makes the call, and returns the handles of its result."""
        given = _mapped((arguments, [*named.items()]), lambda h: self._watch(_real(h), True))
        self.given = len(self.constants)
        outer, _SEMANTIC.builder, handles = _SEMANTIC.builder, self, []
        try:
            result = function(*given[0], **dict(given[1]))
        finally:
            _SEMANTIC.builder = outer
        self.result = _mapped(result, handles.append)
        self.outputs = [self._slot(handle) for handle in handles]
        return [_real(handle) for handle in handles]

    @cached_property
    def replay(self):
        """A function from the handles of the arguments to those of the result."""

        def names(*slots):
            return "".join(f"s{i}, " for i in slots)

        lines = [f"def replay({names(*range(self.given))}):"]
        for number, (_, inputs, outputs) in enumerate(self.steps):
            targets = f"[{names(*outputs)}]" if type(outputs) is range else f"s{outputs}"
            lines.append(f" {targets} = f{number}({names(*inputs)})")
        scope = {f"s{i}": constant for i, constant in enumerate(self.constants)}
        scope |= {f"f{i}": step[0] for i, step in enumerate(self.steps)}
        exec("\n".join([*lines, f" return [{names(*self.outputs)}]"]), scope)
        return scope["replay"]

    def note(self, operation, arguments, result, placed):
        """An operation that has just run. Returns its result, watched."""
        inputs, first = [self._slot(argument) for argument in arguments], len(self.constants)
        varies, several = (
            placed or not self.varying.isdisjoint(inputs),
            type(result) in (tuple, list),
        )
        watched = [self._watch(part, varies) for part in (result if several else [result])]
        if varies:
            outputs = range(first, first + len(watched)) if several else first
            self.steps.append((operation, inputs, outputs))
        self.placed |= placed
        return watched if several else watched[0]

    def _build(self, operation, placed, *arguments):
        return self.note(operation, arguments, operation(*map(_real, arguments)), placed)

    def _slot(self, value):
        if type(value) is _Watched:
            return value.slot
        self.constants.append(value)
        return len(self.constants) - 1

    def _watch(self, value, varies):
        slot = self._slot(None if varies else value)
        if varies:
            self.varying.add(slot)
        return _Watched(self, value, slot) if type(value) is TensorHandle else value


def _with_handle(tensor, handle):
    copy = object.__new__(core.tensor)
    copy.__dict__ = {**tensor.__dict__, "handle": handle}
    return copy


def _mapped(value, change):
    """With each tensor's handle changed."""
    kind = type(value)
    if kind is core.tensor and value.type.name != "void":
        return _with_handle(value, change(value.handle))
    if kind in (tuple, list, core.tuple):
        return kind([_mapped(item, change) for item in value])
    if kind is core.constexpr and type(value.value) is core.tensor:  # from comparing the two
        return kind(_mapped(value.value, change))
    return value


def _keys(values, handles):
    """All that Triton knows of values when it compiles. Their tensors' handles are collected."""
    keys = []
    for value in values:
        if (kind := type(value)) is core.tensor:
            handles.append(value.handle)
            keys.append(value.type.name)
        elif kind is core.constexpr:
            keys.append((kind, _keys([value.value], handles)))
        elif kind in (tuple, list, core.tuple):
            keys.append((kind, _keys(value, handles)))
        else:
            keys.append((kind, repr(value) if kind in (float, slice) else value))
    return tuple(keys)


def _replayed(function, arguments, named):
    handles, outer = [], _SEMANTIC.builder
    key = function, _keys(arguments, handles), tuple(named), _keys(named.values(), handles)
    if (recording := _RECORDINGS.get(key)) is None:
        recording = _Recording()
        results = recording.record(function, arguments, named)
        _RECORDINGS[key] = recording
    elif recording.looked:
        return function(*arguments, **named)  # which an outer recording sees too
    else:
        results = recording.replay(*(handles if outer is _BUILDER else map(_real, handles)))
    if outer is not _BUILDER:
        results = outer.note(recording.replay, handles, results, recording.placed)
        outer.looked |= recording.looked
    if type(result := recording.result) is core.tensor and results:  # most calls
        return _with_handle(result, results[0])
    results.reverse()
    return _mapped(result, lambda _: results.pop())


def _patch_attr(owner, name, builtin, _, scope, bound={}):  # noqa: B006
    function = bound.setdefault(builtin, partial(builtin, _semantic=_SEMANTIC))

    def call(*arguments, _semantic=None, **named):
        return _replayed(function, arguments, named)

    scope.set_attr(owner, name, call)


def _call(self, *arguments, **named):
    interpreter._patch_lang(self.fn)
    return _replayed(self.rewrite(), arguments, named)


def _reduce(self, tensors, usual=interpreter.ReduceOps.apply_impl):
    """Triton reduces without its builder, which a recording would take for a look at numbers."""
    plain = standard._sum_combine, standard._elementwise_max, standard._elementwise_min
    if _SEMANTIC.builder is _BUILDER or self.combine_fn not in plain:
        return usual(self, tensors)
    given, dtype = tensors[0].handle, tensors[0].dtype

    def reduced(handle):
        return usual(self, [SimpleNamespace(handle=handle, dtype=dtype)])

    result = reduced(_real(given))
    result.handle = _SEMANTIC.builder.note(
        lambda handle: reduced(handle).handle, [given], result.handle, False
    )
    return result


def _binary(lhs, rhs, op):
    result, kind = op(lhs.data, rhs.data), lhs.dtype.scalar
    if result.itemsize > lhs.data.itemsize and not interpreter._validate_np_data_size(result, kind):
        result = result.astype(_numpy_type(kind))
    return TensorHandle(result, kind)


def _splat(kind, handle):
    filled = np.empty(kind.shape, _numpy_type(handle.dtype))
    filled[...] = handle.data
    return TensorHandle(filled, handle.dtype.scalar)


def _handle(self, data, dtype):
    """Without the check of its size, which the first call made."""
    self.data, self.dtype, self.attr = data, dtype, {}


def _join(lhs, rhs):
    both = np.empty((*lhs.data.shape, 2), np.promote_types(lhs.data.dtype, rhs.data.dtype))
    both[..., 0], both[..., 1] = lhs.data, rhs.data
    return TensorHandle(both, lhs.dtype.scalar)


def _expand_dims(handle, axis):
    shape = handle.data.shape
    return TensorHandle(handle.data.reshape(*shape[:axis], 1, *shape[axis:]), handle.dtype.scalar)


def _filled(handle, shape):
    filled = np.empty(shape, handle.data.dtype)
    filled[...] = handle.data
    return TensorHandle(filled, handle.dtype.scalar)


def _numpy_type(kind, known={}, find=interpreter._get_np_dtype):  # noqa: B006
    return known[kind.name] if kind.name in known else known.setdefault(kind.name, find(kind))


def _quick_block_type():
    init, known = core.block_type.__init__, {}

    def again(self, element_ty, shape):
        key = element_ty.name, type(shape), *[getattr(size, "value", size) for size in shape]
        if key not in known:
            init(self, element_ty, shape)
            known[key] = dict(vars(self))
        vars(self).update(known[key])

    return again


_SHORTCUTS = (
    (core.block_type, "__init__", _quick_block_type()),
    (interpreter, "_patch_attr", _patch_attr),
    (interpreter.InterpretedFunction, "__call__", _call),
    (interpreter, "_get_np_dtype", _numpy_type),
    (interpreter.ReduceOps, "apply_impl", _reduce),
    (TensorHandle, "__init__", _handle),
    (_BUILDER, "binary_op", _binary),
    (_BUILDER, "create_splat", _splat),
    (_BUILDER, "create_join", _join),
    (_BUILDER, "create_expand_dims", _expand_dims),
    (_BUILDER, "create_broadcast", _filled),
)


@contextmanager
def hastened():
    """For some launches. `tl.minimum` and `tl.maximum` are also made to drop a NaN, as on a GPU."""
    patch_language, done = interpreter._patch_lang, {}

    def once(function):
        module = "mag" if function.__module__.startswith("mag.") else function.__module__
        if module not in done:
            done[module] = stack.callback(patch_language(function).restore)
        return SimpleNamespace(restore=lambda: None)  # as each launch would, at its end

    changes = (
        *_SHORTCUTS,
        (interpreter, "_patch_lang", once),
        (_BUILDER, "options", replace(_BUILDER.options, sanitize_overflow=False)),
        (_BUILDER, "create_minnumf", partial(_BUILDER.binary_op, op=np.fmin)),
        (_BUILDER, "create_maxnumf", partial(_BUILDER.binary_op, op=np.fmax)),
    )
    with ExitStack() as stack:
        for change in changes:
            stack.enter_context(patch.object(*change))
        yield
