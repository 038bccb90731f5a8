"""Real models' steps compile for cards that are not here, and fit their shared memory."""

import shutil
import subprocess
from concurrent.futures import Future
from contextlib import closing

import numpy as np
import pytest

from mag.formats.encodings import ENCODINGS
from mag.kernels.ir.weights import DEFAULT_KV
from mag.kernels.runtime.executor import Executor
from mag.kernels.runtime.loading import stand_ins
from mag.library import catalog, stand_in
from mag.models import trace
from tests.support.backends import VULKAN_WHOLE, vulkan

pytestmark = pytest.mark.vulkan
CARDS = {  # subgroups, a cooperative product, KiB of shared memory and bytes of push constants
    "nvidia": ((32,), (16, 16, 16), 48, 256),
    "rdna3": ((32, 64), (16, 16, 16), 64, 128),
    "vega": ((64,), None, 64, 128),
    "arc": ((16, 32, 8), (8, 8, 16), 32, 128),
}
MODELS = {  # with the widest heads, states and routers
    "qwen3.6-35b-a3b": "nvidia",
    "gemma-4-26b-a4b": "arc",
    "glm-4.7-flash": "vega",
    "qwen3.8-flash-next": "rdna3",
    "nemotron-3-super-120b-a12b": "nvidia",
    "gpt-oss-20b": "rdna3",
}


def card(name):
    from mag.kernels.backends.vulkan.driver.adapters import Fragment

    subgroups, sizes, shared, push = CARDS[name]
    limits = {"shared_bytes": shared << 10, "push_bytes": push, "subgroups": subgroups}
    return vulkan(kind="discrete", fragment=sizes and Fragment(*sizes), **limits)


def kernels_of(backend, model, shapes):
    """Of the steps that `shapes` picks. They are lowered, and not compiled."""
    outline = stand_in._outline(catalog.entries()[model], ENCODINGS["Q4_0"], "q8")
    graph, kernels = trace(outline).graph, {}

    def note(launches):
        kernels.update(dict.fromkeys(launch.kernel for launch in launches))
        return list[Future]()

    backend.compile = note
    sizes = {"kv": DEFAULT_KV, "context": 262144, "slots": 64}
    with closing(Executor(backend, graph, stand_ins(graph), **sizes)) as executor:
        for shape in shapes(executor.shapes):
            executor.compile_kernels(shape)
    return list(kernels)


def shared_bytes(code):
    """The sum of a module's workgroup variables, by SPIR-V's opcodes for types."""
    from mag.kernels.backends.vulkan.driver.spirv import _instructions

    known, total = {}, 0  # a type's size, or a constant's value
    for opcode, (_, *words) in _instructions(np.frombuffer(code, "<u4").tolist()):
        match opcode, words:
            case 20, [name]:  # Vulkan counts a bool as 32 bits
                known[name] = 4
            case 21 | 22, [name, bits, *_]:
                known[name] = bits // 8
            case 23, [name, part, count]:
                known[name] = known.get(part, 0) * count
            case 28, [name, part, length]:
                known[name] = known.get(part, 0) * known[length]
            case 30, [name, *parts]:
                known[name] = sum(known.get(part, 0) for part in parts)
            case 32, [name, 4, part]:
                known[name] = known[part]
            case 43, [_, name, value]:
                known[name] = value
            case 59, [pointer, _, 4]:
                total += known[pointer]
    return total


@pytest.mark.parametrize("model", catalog.entries())
def test_the_smallest_and_largest_steps_of_each_model_can_be_dispatched(model):
    def extremes(shapes):
        largest = shapes.holding(64, 1), shapes.holding(1, shapes.token_buckets[-1])
        return shapes.holding(1, 1), *largest, shapes.verifying(4, 16)

    names = {kernel.name for kernel in kernels_of(card("nvidia"), model, extremes)}
    assert {"matvec", "matmul", "choose"} <= names


@pytest.mark.parametrize(
    "model", [pytest.param(name, marks=[VULKAN_WHOLE] * (n > 1)) for n, name in enumerate(MODELS)]
)
def test_kernels_are_valid_and_fit(model):
    from mag.kernels.backends.vulkan.driver.compiler import spirv_of
    from mag.kernels.backends.vulkan.driver.spirv import with_shared_accesses

    if not shutil.which("spirv-val"):
        pytest.skip("needs spirv-val")
    backend, used = card(MODELS[model]), {}
    adapter, flags = backend.abilities.adapter, "--target-env vulkan1.3 --scalar-block-layout -"
    for kernel in kernels_of(backend, model, lambda shapes: [shapes.plain[n] for n in (0, 3, -1)]):
        code = with_shared_accesses(spirv_of(kernel.name, kernel.source(adapter)))
        result = subprocess.run(["spirv-val", *flags.split()], input=code, capture_output=True)
        assert not result.returncode, (kernel.name, result.stderr)
        used[kernel.name] = max(used.get(kernel.name, 0), shared_bytes(code))
    assert 8 << 10 < max(used.values()) <= adapter.shared_bytes, used
