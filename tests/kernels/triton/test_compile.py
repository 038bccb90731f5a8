"""Kernels compile for cards that are not here, and fit their shared memory."""

import re
from pathlib import Path

import pytest

import mag.kernels.triton
from mag.errors import MagError
from mag.hardware import usable_threads
from mag.kernels import ops
from mag.kernels.executor import Executor, load_weights
from mag.kernels.graph import Graph, Shape
from mag.kernels.triton.compiler import Compiler
from tests.support.kernels import CASES, wide
from tests.support.triton import CARDS, Interpreted

NAMES = "embed-q4k norm swiglu add last route conv linear-q6k linear-merged experts-k"
OPS = [
    CASES[name].op for name in [*NAMES.split(), "attention-k8v4", "attention-wide", "delta-wide"]
]


def kernel_names():
    """Everything that the backend's source launches."""
    sources = Path(mag.kernels.triton.__file__).parent.glob("*.py")
    return {
        name for path in sources for name in re.findall(r"\.launch\(\s*(\w+),", path.read_text())
    }


def variants(card):
    backend = Interpreted(card)
    graph = Graph(tuple(OPS), wide(3001))
    executor = Executor(
        backend, graph, load_weights(backend, graph), kv="k8v4", context=4096, slots=1
    )
    for shape in (Shape(1, 1), Shape(1, 1024)):
        for op in (ops.Begin(), *OPS, ops.Sample(graph.logits)):
            launches, _ = executor.lower([op], shape, op.inputs)
            yield from (launch.variant for launch in launches[0])


@pytest.mark.parametrize("target", CARDS)
def test_every_kernel_compiles_and_fits(target):
    card = CARDS[target]
    compiler = Compiler(card.capability, min(usable_threads(), 4), lambda _, shared: shared)
    futures = {variant: compiler.submit(variant) for variant in variants(card)}
    too_large = [v.name for v, future in futures.items() if future.result() > card.shared_bytes]
    compiler.close()
    assert too_large == []
    missing = kernel_names() - {variant.name for variant in futures}
    assert missing == (set() if card.roomy else {"expand", "expand_window", "attend_window"})


def test_a_kernel_that_fails_to_compile_is_named():
    compiler = Compiler(90, 1, lambda _, shared: shared)
    broken = next(variants(CARDS["sm_90"]))._replace(options=(("num_warps", 3),))
    with pytest.raises(MagError, match=r"kernel begin failed to compile for sm_90.*num_warps"):
        compiler.submit(broken).result()
    compiler.close()
