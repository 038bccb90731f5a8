"""The Triton backend without a GPU: in Triton's interpreter, or lowered for a described card."""

import ctypes

import numpy as np
import pytest
import torch

from mag.kernels.backends.triton.backend import TritonKernels
from mag.kernels.backends.triton.core.cuda_source import CudaLaunch
from mag.kernels.backends.triton.core.launch import Card, Pointer, announced
from mag.kernels.checks.limits import limit
from mag.kernels.ir import ops, reference
from mag.kernels.ir.control import NOTHING, PREVIOUS
from mag.kernels.ir.graph import Graph, Shape
from mag.kernels.ir.ops import Case
from mag.kernels.ir.ops.examples import array, wide
from mag.kernels.memory.pool import HostArena
from mag.kernels.runtime.executor import Executor
from mag.kernels.runtime.step import Row
from tests.support import steps
from tests.support.emulated_cuda import run_emulated
from tests.support.interpreter import hastened

CARDS = {
    "sm_86": Card(86, 82, 101_376),
    "sm_90": Card(90, 132, 232_448, cuda_c=True),
    "sm_120": Card(120, 170, 101_376),
    "gfx942": Card(0, 304, 65_536, "gfx942"),
    "gfx1100": Card(0, 48, 65_536, "gfx1100"),
    "gfx1151": Card(0, 20, 65_536, "gfx1151"),
}
FULL_SIZE = {
    "qwen-attention": Case(ops.Attention.example(16, 2, 256, 64, True), "k8v8"),
    "qwen-delta": Case(ops.GatedDeltaRule.example(16, 32, 128, 128, True, True)),
    "gemma-window": Case(ops.Attention.example(16, 8, 256, 256, True, window=1024), "k8v8"),
    "gemma-global": Case(ops.Attention.example(16, 2, 512, 512, True), "k8v8"),
    "gemma-global-f16": Case(ops.Attention.example(16, 1, 512, 512, True)),
    "nemotron-attention": Case(ops.Attention.example(32, 2, 128, 0, False), "k8v8"),
    "nemotron-scan": Case(ops.SelectiveScan.example(8, 64, 128, 64, True)),
    "nemotron-route": Case(
        ops.TopKRouter.of(wide(512), 22, score="sigmoid", bias=array(512), scale=5.0)
    ),
}
TARGETS = [pytest.param(name, marks=[pytest.mark.amd] * ("gfx" in name)) for name in CARDS]
_TYPES = {
    "fp32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "i32": torch.int32,
    "i64": torch.int64,
}


def _with_tensors(value):
    """A launch's argument, as the interpreter takes it."""
    if isinstance(value, tuple):
        return tuple(map(_with_tensors, value))
    if not isinstance(value, Pointer):
        return value
    memory = (ctypes.c_char * 8).from_address(value.address)
    return torch.frombuffer(memory, dtype=_TYPES[value.element])


class Interpreted(TritonKernels):
    fingerprint = "interpreter"
    token_buckets = (32, 128)
    least_saving = 1

    def __init__(self, card=None, *, cuda_c=False):
        """With a card, launches are for compiling; without, for running here."""
        small = Card(90, 6, 232_448, cuda_c=cuda_c)
        super().__init__(torch.device("cpu"), card or small, ptx=bool(card and not card.gfx))

    def arena(self, size):
        return HostArena(size)

    def program(self, launches):
        def run():
            with np.errstate(all="ignore"), hastened():  # padding rows hold NaNs
                for launch in launches:
                    if isinstance(launch, CudaLaunch):
                        run_emulated(launch)
                    else:
                        launch.kernel[launch.grid](*map(_with_tensors, launch.arguments.values()))

        return announced(launches, run)


def bound_for(case):
    """The limit of `mag doctor`, and with 16-bit KV never over 3e-3."""
    return min(limit(Interpreted(), case), 3e-3 if case.kv == "f16" else 1)


def check_picking(backend, vocabulary):
    logits, bonus = torch.randn(2, 4, vocabulary, generator=torch.Generator().manual_seed(0))
    logits[0, [5, vocabulary - 1]] = torch.nan
    logits[1], bonus[1] = logits[1].round().clamp_max(2), 0  # ties
    logits[2] = torch.nan
    logits[3, -1] = 100
    for among in (0, 5):
        op, shape = (
            ops.Argmax(ops.Value(1, "index"), wide(vocabulary), wide(vocabulary), among),
            Shape(4, 1),
        )
        executor = Executor(backend, Graph((op,), wide(32)), {}, kv="f16", context=64, slots=4)
        given = {op.logits: logits, op.bonus: bonus}
        probe = executor.runtime.probe([op], shape, op.inputs, op.outputs)
        rows = [Row(slot, [0]) for slot in range(4)]
        got = probe.run(rows, {v: held[:, None] for v, held in given.items()})[op.out][:, 0].cpu()
        assert got.equal(reference.ReferenceSession().step([op], given, [0] * 4)[op.out])


def check_rolling_back(backend):
    """As much of `steps.check_verifying` as the interpreter can afford."""
    graph = steps.GRAPHS["windowed"]
    executor, text = steps.executor_on(backend, graph=graph), steps.TEXT[:3]
    for _ in range(4):
        want = reference.ReferenceSession().forward(graph, text)[-1]
        text = [*text, int(want.argmax())]
    assert steps.step(executor, Row(1, text[:3])) == text[3:4]
    drafts = [text[4], (text[5] + 1) % 300, text[6]]
    executor.run([Row(1, [PREVIOUS, *drafts])], executor.shapes.verifying(1, 4))
    assert executor.sample().result() == [*text[4:6], NOTHING, NOTHING]
    assert steps.step(executor, Row(1)) == text[6:]
    assert steps.errors(executor.logits()[0, 0].cpu(), want) < 5e-3
