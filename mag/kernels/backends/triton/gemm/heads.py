"""A product with a matrix for each head. A program takes some rows of input and of one matrix."""

import triton
import triton.language as tl

from mag.kernels.backends.triton.core.common import await_inputs, is_real, store_float
from mag.kernels.backends.triton.core.launch import Site, cdiv, covering, packing_of
from mag.kernels.backends.triton.core.registry import LOWERINGS
from mag.kernels.backends.triton.core.tiles import read_block
from mag.kernels.ir.ops.head_linear import HeadLinear

_OUTPUTS = 64


@triton.jit
def head_products(
    out: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    batch: tl.tensor,
    step_tokens: tl.tensor,
    rows: tl.tensor,
    OUTPUTS: tl.constexpr,
    PASSED: tl.constexpr,
    STRIDE: tl.constexpr,  # from matrix to matrix
    P: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    PACKED: tl.constexpr,
    PTX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row, first = tl.program_id(0) * BM + tl.arange(0, BM), tl.program_id(1) * BN
    real = (row < rows) & is_real(batch, tl.minimum(row, rows - 1), step_tokens, PACKED)
    at, k = (row * tl.num_programs(2) + tl.program_id(2))[:, None], tl.arange(0, 64)[None, :]
    inputs, outputs = x + at * (PASSED + P.columns), out + at * (PASSED + OUTPUTS)
    await_inputs(PDL)
    if tl.max(real.to(tl.int32), 0) > 0:
        own, y = weight + tl.program_id(2) * STRIDE, tl.zeros((BN, BM), tl.float32)
        for column in range(0, P.columns, 64):
            mask = real[:, None] & (column + k < P.columns)
            some = tl.load(inputs + PASSED + column + k, mask, 0.0).to(tl.float16)
            y = tl.dot(read_block(own, first, column, OUTPUTS, BN, 64, P, PTX), tl.trans(some), y)
        n = first + tl.arange(0, BN)[None, :]
        store_float(outputs + PASSED + n, tl.trans(y), real[:, None] & (n < OUTPUTS))
        for column in range(tl.program_id(1) * 64, PASSED, tl.num_programs(1) * 64):
            mask = real[:, None] & (column + k < PASSED)
            tl.store(outputs + column + k, tl.load(inputs + column + k, mask), mask)


@LOWERINGS.register(HeadLinear)
def lower(op: HeadLinear, site: Site) -> None:
    (heads, outputs, _), rows, packing = op.weight.shape, site.shape.rows, packing_of(op.weight)
    together = min(max(covering(rows), 16), 128)
    site.launch(
        head_products,
        (cdiv(rows, together), cdiv(outputs, _OUTPUTS), heads),
        stages=2,
        out=op.out,
        x=op.x,
        weight=op.weight,
        rows=rows,
        OUTPUTS=outputs,
        PASSED=op.passed,
        STRIDE=packing.size(outputs),
        P=packing,
        BM=together,
        BN=_OUTPUTS,
    )
