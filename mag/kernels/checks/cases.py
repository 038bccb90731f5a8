"""Every op's awkward cases, and the steps in which a backend runs them."""

from collections.abc import Sequence

from mag.kernels.ir import ops
from mag.kernels.ir.graph import Graph, Shape
from mag.kernels.ir.ops import Case
from mag.kernels.ir.ops.examples import reseed, wide
from mag.kernels.ir.registry import op_types
from mag.kernels.runtime.backend import Backend
from mag.kernels.runtime.harness import Harness
from mag.kernels.runtime.loading import load_weights

Counts = Sequence[Sequence[int]]  # tokens for each session, in each step


def _all_cases() -> dict[str, Case]:
    cases: dict[str, Case] = {}
    for kind in op_types():
        reseed(kind.tag)  # so that a new op changes no other's weights
        for name, case in kind.cases().items():
            if cases.setdefault(name, case) is not case:
                raise TypeError(f"two ops have a case {name!r}")
    return cases


CASES = _all_cases()


def harness_for(backend: Backend, case: Case, shape: Shape, counts: Counts) -> Harness:
    weights = load_weights(backend, Graph((case.op,), wide(32)))
    context = max(map(sum, zip(*counts, strict=True))) + shape.tokens
    harness = Harness(backend, [case.op], weights, shape, kv=case.kv, context=context)
    harness.expect(counts)
    return harness


def scripts(backend: Backend, case: Case) -> list[tuple[Shape, Counts]]:
    """(shape, tokens per session in each step), with padding rows and idle sessions."""
    if case.one_row:
        return [(Shape(1, 1), [[1]])]
    tokens = next(n for n in backend.token_buckets if n >= 128)
    caches = case.op.find(ops.KVCache)
    stateful = case.op.recurrent or bool(caches)
    steps = 6 if stateful else 1
    verifying = Shape(2, backend.verify_buckets[-1], True, True), [[5, 2], [0, 16], [1, 3]]
    if any(cache.window for cache in caches):  # twice round the ring
        around: list[tuple[Shape, Counts]] = [
            (Shape(1, tokens), [[100], [128], [3], [90], [70]]),
            (Shape(1, 16, True, True), [[16], [15], [16]] * 5),
        ]
    else:
        around = []
    return [
        *around,
        *([verifying] if stateful else []),
        (Shape(1, 1), [[1]] * steps),
        (Shape(4, 1), [[1, 0, 1], [1, 1, 0], [1, 1, 1]][:steps]),
        (Shape(1, tokens), [[70], [1], [2], [77]][:steps]),
        (Shape(2, backend.token_buckets[0]), [[3, 5], [0, 2], [4, 1]][:steps]),
    ]
