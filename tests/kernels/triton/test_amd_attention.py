"""Decode attention on AMD cards uses the matrix instructions, spills nothing, and is right."""

import os
import pickle
import re
import subprocess
import sys
from itertools import chain

import pytest

from mag import paths
from mag.kernels.checks.cases import CASES, harness_for
from mag.kernels.ir.graph import Graph, Shape
from mag.kernels.ir.ops.examples import wide
from mag.kernels.runtime.executor import Executor
from mag.kernels.runtime.loading import stand_ins
from tests.support.triton import CARDS, FULL_SIZE, Interpreted, bound_for

DECODE, VERIFY = Shape(4, 1), Shape(1, 8, True, True)
HEADS = [  # of 64 to 576 numbers
    *("sinks", "attention-k8v8", "nemotron-attention", "qwen-attention", "gemma-window"),
    *("gemma-global", "sparse-k8v8", "latent-wide"),
]
ASSEMBLE = """
import pickle, sys
from mag.kernels.backends.triton.driver.binary import with_triton
variants, target = pickle.load(sys.stdin.buffer)
pickle.dump([with_triton(each, target).asm["amdgcn"] for each in variants], sys.stdout.buffer)
"""


def attending(target, name, kv, shape):
    """The kernels of the default config that go over the KV cache."""
    op = (CASES | FULL_SIZE)[name].op
    graph, backend = Graph((op,), wide(32)), Interpreted(CARDS[target])
    executor = Executor(backend, graph, stand_ins(graph), kv=kv, context=4096, slots=4)
    config = backend.candidates(op, shape, kv)[0]
    launches = chain(*executor.runtime.home.lower([op], shape, op.inputs, config)[0])
    found = [it.variant for it in launches if it.variant.name.startswith("attend")]
    assert found
    return found


def faults(target, steps):
    pairs = [(step, variant) for step in steps for variant in attending(target, *step)]
    listings = subprocess.check_output(
        [sys.executable, "-c", ASSEMBLE],
        input=pickle.dumps(([variant for _, variant in pairs], target)),
        env=os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(paths.cache_dir())},
    )
    for (step, _), assembly in zip(pairs, pickle.loads(listings), strict=True):
        # The scores' loop and the values' product lie in different blocks.
        blocks = re.split(r"^\.LBB\w+:", assembly, flags=re.MULTILINE)
        if sum(bool(re.search("v_wmma|v_mfma", block)) for block in blocks) < 2:
            yield step, "a product is scalar"
        if spilled := int(re.search(r"\.private_segment_fixed_size: +(\d+)", assembly)[1]):
            yield step, f"{spilled} bytes of a lane are spilled"


def test_the_usual_heads_on_rdna3():
    steps = [(name, "k8v8", DECODE) for name in ("nemotron-attention", "qwen-attention")]
    assert [*faults("gfx1100", steps)] == []


@pytest.mark.amd
@pytest.mark.parametrize("target", ["gfx1100", "gfx1151", "gfx942"])
@pytest.mark.parametrize("name", HEADS)
def test_every_width_of_head_and_type_of_cache(target, name):
    steps = [(name, kv, DECODE) for kv in ("f16", "k8v8", "k8v4")]
    steps += [(name, "k8v8", shape) for shape in (Shape(1, 1), VERIFY)]
    assert [*faults(target, steps)] == []


@pytest.mark.parametrize(
    "name",
    [
        *("attention-k8v8", "attention-sevens", "attention-512", "window-wide", "sinks"),
        *("latent-f16", "latent-wide", "sparse-k8v4"),
    ],
)
def test_heads_in_slices_match_the_reference(interpreter, name):
    case = CASES[name]
    for shape, counts in [(Shape(2, 1), [[1, 1], [1, 0], [1, 1]]), (VERIFY, [[7], [3]])]:
        config = Interpreted(CARDS["gfx1100"]).candidates(case.op, shape, case.kv)[0]
        error = harness_for(interpreter, case, shape, counts).error(config)
        assert "slice" in config and error < bound_for(case)
