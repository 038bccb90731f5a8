"""From the last layer's rows to an input's vector."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from mag.errors import MagError
from mag.formats.encodings import FLOAT_NAMES
from mag.formats.files import quoted
from mag.formats.sentence_modules import Module
from mag.formats.tensor import Tensor, computed
from mag.kernels.ir.graph import Graph, Tracer
from mag.kernels.ir.ops import Embedding, Value
from mag.kernels.ir.ops.expression import Expression, maximum, minimum, read, sigmoid, tanh
from mag.kernels.ir.ops.mean_pooling import MeanPooling
from mag.models.pooling.recipe import Pooling


def gelu(x: Expression) -> Expression:
    """x times the normal distribution's CDF, whose logit a polynomial fits to within 3e-5."""
    square = minimum(x * x, 49)
    return x * sigmoid(x * (1.59501576 + square * (7.40112920e-2 + square * -7.03033577e-4)))


_ACTIVATIONS: dict[str, Callable[[Expression], Expression]] = {
    "Tanh": tanh,
    "GELU": gelu,
    "ReLU": lambda x: maximum(x, 0),
    "Sigmoid": sigmoid,
}


def embedded(t: Tracer, x: Value, positions: Value, pooling: Pooling) -> Value:
    """Not yet normalised, since a request may ask for fewer dimensions."""
    if pooling.mode == "mean":
        x = t.record(MeanPooling.of(x, positions))
    for module in pooling.dense:
        x = _dense(t, x, module)
    return x


def finished(t: Tracer, x: Value, result: Value) -> Graph:
    """`x` is the last layer's. There is no head over the vocabulary, so the table stands in."""
    table = next(op.table for op in t.ops if isinstance(op, Embedding))
    return replace(t.graph(x, result, None, table), packed=True)


def _dense(t: Tracer, x: Value, module: Module) -> Value:
    c = module.config
    c.expect("in_features", x.width)
    c.expect("use_residual", False)
    rows, function = c.integer("out_features"), c.text("activation_function", default="Tanh")
    name = function.rpartition(".")[2] if function.startswith("torch.nn.") else function
    if name not in ("Identity", *_ACTIVATIONS):
        raise MagError(f"{c.path} has the activation {quoted(function)}, which is not supported")
    if x.width % 32:
        raise MagError(f"{c.path} takes {x.width} features: no multiple of 32")
    matrix, bias = _tensor(module, "linear.weight", rows, x.width).weight(), None
    if c.get("bias") is not False:
        bias = computed("linear.bias", (rows,), _tensor(module, "linear.bias", rows).floats)
    y = t.linear(x, matrix, bias, wide=True)
    return y if name == "Identity" else t.compute(_ACTIVATIONS[name](read(y)), wide=True)


def _tensor(module: Module, name: str, *shape: int) -> Tensor:
    tensor = module.tensors.get(name)
    if not tensor or tensor.shape != shape or tensor.encoding.name not in FLOAT_NAMES:
        raise MagError(f"{module.folder} lacks tensor {name} as floats {quoted(shape)}")
    return tensor
