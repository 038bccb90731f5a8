"""Generates a formula's code, by going through its `Code` while a kernel compiles.

A kernel gets the formula's weights and then its values as pointers, in a tuple from FIRST on.
"""

import triton
import triton.language as tl

from mag.kernels.backends.triton.core.common import load_float, sigmoid
from mag.kernels.ir import ops
from mag.kernels.ir.weights import Weight


def operands_of(formula: ops.Formula) -> tuple[Weight | ops.Value, ...]:
    return *formula.weights, *formula.values


@triton.jit
def read_weights(
    pointers: tl.tuple, FIRST: tl.constexpr, C: tl.constexpr, column: tl.tensor, width: tl.tensor
) -> tl.tuple:
    PERIODS: tl.constexpr = C.weight_periods
    weights: tl.tuple = ()
    for i in tl.static_range(len(PERIODS)):
        if PERIODS[i] == 0:
            weights += (load_float(pointers[FIRST + i] + column, column < width),)
        elif PERIODS[i] == 1:
            weights += (tl.load(pointers[FIRST + i]),)
        else:
            weights += (tl.load(pointers[FIRST + i] + column % PERIODS[i]),)
    return weights


@triton.jit
def read_values(
    pointers: tl.tuple,
    FIRST: tl.constexpr,
    C: tl.constexpr,
    row: tl.tensor,
    column: tl.tensor,
    mask: tl.tensor,
    width: tl.tensor,
) -> tl.tuple:
    PERIODS: tl.constexpr = C.value_periods
    AT: tl.constexpr = FIRST + len(C.weight_periods)
    values: tl.tuple = ()
    for i in tl.static_range(len(PERIODS)):
        if PERIODS[i] == 0:
            values += (load_float(pointers[AT + i] + row * width + column, mask),)
        else:
            values += (tl.load(pointers[AT + i] + row).to(tl.float32),)
    return values


@triton.jit
def joined(first: tl.tuple, second: tl.tuple) -> tl.tuple:
    both: tl.tuple = ()
    for i in tl.static_range(len(first)):
        both += (first[i],)
    for i in tl.static_range(len(second)):
        both += (second[i],)
    return both


@triton.jit
def _applied(FUNCTION: tl.constexpr, x: tl.tensor, y: tl.tensor) -> tl.tensor:
    if FUNCTION == "add":
        z = x + y
    elif FUNCTION == "subtract":
        z = x - y
    elif FUNCTION == "multiply":
        z = x * y
    elif FUNCTION == "divide":
        z = x / y
    elif FUNCTION == "maximum":
        z = tl.maximum(x, y, tl.PropagateNan.ALL)
    elif FUNCTION == "minimum":
        z = tl.minimum(x, y, tl.PropagateNan.ALL)
    elif FUNCTION == "exp":
        z = tl.exp(x)
    elif FUNCTION == "sigmoid":
        z = sigmoid(x)
    else:
        tl.static_assert(FUNCTION == "rsqrt")
        z = tl.rsqrt(x)
    return z


@triton.jit
def _given(C: tl.constexpr, product: tl.tensor, up: tl.tensor, operands: tl.tuple) -> tl.tuple:
    NUMBERS: tl.constexpr = C.numbers
    registers = joined((product, up), operands)
    for i in tl.static_range(len(NUMBERS)):
        registers += (tl.full((), NUMBERS[i], tl.float32),)
    return registers


@triton.jit
def finished(C: tl.constexpr, product: tl.tensor, up: tl.tensor, operands: tl.tuple) -> tl.tensor:
    """The result of an epilogue."""
    FUNCTIONS: tl.constexpr = C.functions
    FIRSTS: tl.constexpr = C.firsts
    SECONDS: tl.constexpr = C.seconds
    RESULTS: tl.constexpr = C.results
    registers = _given(C, product, up, operands)
    for i in tl.static_range(len(FUNCTIONS)):
        registers += (
            _applied(tl.constexpr(FUNCTIONS[i]), registers[FIRSTS[i]], registers[SECONDS[i]]),
        )
    return registers[RESULTS[0]]


@triton.jit
def evaluated(C: tl.constexpr, operands: tl.tuple, masks: tl.tuple) -> tl.tuple:
    """Each piece's registers from its operands, for runs that lie in pieces on the last axis."""
    FUNCTIONS: tl.constexpr = C.functions
    FIRSTS: tl.constexpr = C.firsts
    SECONDS: tl.constexpr = C.seconds
    pieces: tl.tuple = ()
    for p in tl.static_range(len(masks)):
        pieces += (_given(C, masks[p], masks[p], operands[p]),)  # there are no products
    for i in tl.static_range(len(FUNCTIONS)):
        if FUNCTIONS[i] == "mean":
            total = tl.where(masks[0], pieces[0][FIRSTS[i]], 0.0)
            for p in tl.static_range(1, len(masks)):
                total += tl.where(masks[p], pieces[p][FIRSTS[i]], 0.0)
            result = tl.sum(total, len(total.shape) - 1, keep_dims=True) / C.run
        grown: tl.tuple = ()
        for p in tl.static_range(len(masks)):
            registers = pieces[p]
            if FUNCTIONS[i] != "mean":
                result = _applied(
                    tl.constexpr(FUNCTIONS[i]), registers[FIRSTS[i]], registers[SECONDS[i]]
                )
            registers += (result,)
            grown += (registers,)
        pieces = grown
    return pieces
