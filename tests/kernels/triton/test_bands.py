"""The ways in which a band is shared out, which the common cases are too narrow to reach."""

import pytest

from mag.kernels.backends.triton.gemm.bands import spread, unrolled
from mag.kernels.checks.cases import CASES, harness_for
from mag.kernels.ir import ops
from mag.kernels.ir.graph import Shape
from mag.kernels.ir.ops import GEMM, Case, Value
from mag.kernels.ir.ops.examples import matrix, wide
from mag.kernels.ir.ops.expression import ACTIVATIONS, PRODUCT, UP
from mag.kernels.ir.weights import F32, IQ4_XS, Q4, Q5, Q8

ALIKE = ops.Linear(
    Value(128),
    (
        GEMM.of(Value(40), matrix(Q8, 40, 128), PRODUCT * 0.5),
        GEMM(Value(17), matrix(Q8, 17, 128)),
        GEMM(Value(20), matrix(Q8, 20, 128)),
        GEMM(wide(16), matrix(Q8, 16, 128)),
    ),
)
GATED = GEMM.of(
    Value(16), matrix(Q4, 16, 2112), ACTIVATIONS["gelu"](PRODUCT) * UP, matrix(Q5, 16, 2112)
)
NORMED = ops.Linear(wide(2112), (GATED, GEMM(wide(2), matrix(F32, 2, 2112)))).normed()
WAYS = {  # an op, its rows, and changes to its default config
    "one body": (ALIKE, 8, {}),
    "paired": (ALIKE, 8, {"paired": 1}),
    "one body with biases": (CASES["linear-bias"].op, 8, {}),
    "paired with biases": (CASES["linear-bias"].op, 8, {"paired": 1}),
    "paired beside fused biases": (CASES["linear-bias-fused"].op, 8, {"paired": 1}),
    "a router routes": (CASES["linear-router"].op, 1, {}),
    "a router routes many": (CASES["linear-router"].op, 8, {}),
    "routing beside": (CASES["linear-beside-top-k"].op, 4, {}),
    "floats in turns": (ops.Linear.example(F32, 5, 4160), 16, {}),
    "pieces": (NORMED, 1, {}),
    "many rows loop": (NORMED, 16, {}),
    "long bands loop": (ops.Linear.example(IQ4_XS, 16, 5120), 1, {}),
    "experts in pieces": (ops.Experts.example(None, Q4, Q8, 20, 20, 32, 32, True, "relu2"), 1, {}),
}


@pytest.mark.parametrize("where", ["interpreter", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("way", WAYS)
def test_each_way_matches_the_reference(request, where, way):
    backend, (op, rows, changes) = request.getfixturevalue(where), WAYS[way]
    shape = Shape(1, rows)
    config = {**backend.candidates(op, shape, "f16")[0], **changes}
    assert harness_for(backend, Case(op), shape, [[max(rows - 1, 1)]]).error(config) < 3e-3


@pytest.mark.parametrize("columns", [1856, 2112, 2688, 2816, 3712, 5120, 6 * 1856, 17408])
def test_real_widths_are_padded_by_less_than_a_quarter(columns):
    tiles = columns // 64
    for shares in (unrolled(tiles, 4, 10), *(spread(tiles, 4, 10, rows) for rows in (1, 8, 16))):
        assert -tiles % shares.piece < tiles / 4
