"""Makes Triton's interpreter several times as fast. It still does all the arithmetic and checks.

Left alone, it spends most of its time on types: it builds and validates each block's type anew for
every operation, patches `triton.language` for every call of a device function, and works out
overflow checks that only its debug mode looks at.
"""

from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import numpy as np
from triton.language import core
from triton.runtime import interpreter

_BUILDER, _SEMANTIC = interpreter.interpreter_builder, interpreter.interpreter_semantic
_WRAPPER = core.add.__code__  # which `builtin` puts around each
_PLAIN = {int, float, bool, str, type(None), core.tensor, core.dtype, core.block_type}


def _remembered(function, key):
    """A type's name says all there is to it, and is far quicker to compare."""
    known = {}

    def recall(*arguments):
        try:
            return known[key(*arguments)]
        except KeyError:
            return known.setdefault(key(*arguments), function(*arguments))

    return recall


def _quick_tensor():
    init, known = core.tensor.__init__, {}

    def again(self, handle, type):
        if type.name not in known:
            init(self, None, type)
            known[type.name] = self.shape, self.numel, self.dtype
        self.shape, self.numel, self.dtype = known[type.name]
        self.handle, self.type = handle, type

    return again


def _quick_block_type():
    init, known = core.block_type.__init__, {}

    def again(self, element_ty, shape):
        key = element_ty.name, type(shape), *[getattr(size, "value", size) for size in shape]
        if key not in known:
            init(self, element_ty, shape)
            known[key] = dict(vars(self))
        vars(self).update(known[key])

    return again


def _quick_operands():
    """Triton checks each pair of types or constants once, and says which types they become."""
    prepare, known = _SEMANTIC.binary_op_type_checking_impl, {}

    def again(lhs, rhs, *flags, **named):
        key = (
            lhs.type.name if type(lhs) is core.tensor else repr(lhs),
            rhs.type.name if type(rhs) is core.tensor else repr(rhs),
            flags,
            *named.items(),
        )
        if ways := known.get(key):
            return ways[0](lhs), ways[1](rhs)
        prepared = prepare(lhs, rhs, *flags, **named)
        known[key] = _conversion(lhs, prepared[0]), _conversion(rhs, prepared[1])
        return prepared

    return again


def _conversion(given, prepared):
    """What makes of other operands like `given` what Triton made of it."""
    kind, dtype, data = prepared.type, prepared.handle.dtype, prepared.handle.data
    if given is prepared:
        return lambda operand: operand
    if type(given) is not core.tensor:
        return lambda _: core.tensor(interpreter.TensorHandle(data, dtype), kind)

    def convert(operand):
        handle = (_SEMANTIC.cast(operand, kind.scalar) if casts else operand).handle
        if splats:
            filled = np.empty(shape, interpreter._get_np_dtype(handle.dtype))
            filled[...] = handle.data
            handle = interpreter.TensorHandle(filled, handle.dtype)
        elif spreads:
            handle = _BUILDER.create_broadcast(handle, shape)
        return core.tensor(handle, kind)

    shape, casts = data.shape, given.dtype != kind.scalar
    spreads = _sizes(given) != _sizes(prepared)
    splats = spreads and not given.type.is_block()
    return convert


def _sizes(tensor):
    return tensor.type.name.rpartition("]")[0]


def _broadcast(lhs, rhs, broadcast=_SEMANTIC.broadcast_impl_value):
    return (lhs, rhs) if _sizes(lhs) == _sizes(rhs) else broadcast(lhs, rhs)


def _unwrap(value, unwrap=core._unwrap_if_constexpr):
    kind = type(value)
    return value if kind in _PLAIN else value.value if kind is core.constexpr else unwrap(value)


def _patch_attr(owner, name, builtin, _, scope):
    """Without the two wrappers that hand each builtin its `_semantic`."""
    inner = builtin.__wrapped__ if builtin.__code__ is _WRAPPER else builtin

    def call(*arguments, _semantic=None, **named):
        return inner(*arguments, **named, _semantic=_SEMANTIC)

    scope.set_attr(owner, name, call)


def _join(lhs, rhs):
    both = np.empty((*lhs.data.shape, 2), np.promote_types(lhs.data.dtype, rhs.data.dtype))
    both[..., 0], both[..., 1] = lhs.data, rhs.data
    return interpreter.TensorHandle(both, lhs.dtype.scalar)


def _expand_dims(handle, axis):
    shape = handle.data.shape
    data = handle.data.reshape(*shape[:axis], 1, *shape[axis:])
    return interpreter.TensorHandle(data, handle.dtype.scalar)


def _name(type, *_):
    return type.name


_SHORTCUTS = (
    (core.tensor, "__init__", _quick_tensor()),
    (core.block_type, "__init__", _quick_block_type()),
    (core.block_type, "to_ir", _remembered(core.block_type.to_ir, _name)),
    (core.pointer_type, "to_ir", _remembered(core.pointer_type.to_ir, _name)),
    (core.dtype, "to_ir", _remembered(core.dtype.to_ir, _name)),
    (
        core.block_type,
        "with_element_ty",
        _remembered(core.block_type.with_element_ty, lambda a, b: (a.name, b.name)),
    ),
    (core, "_unwrap_if_constexpr", _unwrap),
    (interpreter, "_get_np_dtype", _remembered(interpreter._get_np_dtype, _name)),
    (_SEMANTIC, "broadcast_impl_value", _broadcast),
    (_SEMANTIC, "binary_op_type_checking_impl", _quick_operands()),
    (_BUILDER, "create_join", _join),
    (_BUILDER, "create_expand_dims", _expand_dims),
    (interpreter, "_patch_attr", _patch_attr),
)


@contextmanager
def hastened():
    """For one launch. `tl.minimum` and `tl.maximum` are also made to drop a NaN, as on a GPU."""
    patch_language, done = interpreter._patch_lang, {}

    def once(function):
        module = "mag" if function.__module__.startswith("mag.") else function.__module__
        if module not in done:
            done[module] = patch_language(function)
        return done[module]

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
