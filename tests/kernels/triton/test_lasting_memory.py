"""What checking and tuning kernels must not leave on a GPU."""

import gc
from concurrent.futures import Future
from types import SimpleNamespace

import pytest
import torch
from cuda.bindings import nvrtc

from mag.kernels.backends.triton.driver.binary import Binary
from mag.kernels.backends.triton.driver.kernels import CudaKernel

pytestmark = pytest.mark.gpu

SPILLS = b"""extern "C" __global__ void spills(int* p) {
    volatile int local[%d];
    local[p[0]] = p[1];
    p[2] = local[p[3]];
}"""


def spilling(size, capability):
    _, program = nvrtc.nvrtcCreateProgram(SPILLS % (size // 4), b"spills.cu", 0, [], [])
    nvrtc.nvrtcCompileProgram(program, 1, [b"--gpu-architecture=sm_%d" % capability])
    code = b" " * nvrtc.nvrtcGetCUBINSize(program)[1]
    nvrtc.nvrtcGetCUBIN(program, code)
    return Binary(32, 0, code)


@pytest.mark.skipif(bool(torch.version.hip), reason="the stacks are CUDA's")
@pytest.mark.parametrize(("size", "lasting"), [(512, False), (256 << 10, True)])
def test_a_kernel_that_outgrows_the_stack_is_known_before_it_runs(gpu, size, lasting):
    compiled, failed, cancelled = Future(), Future(), Future()
    variant = SimpleNamespace(name="spills", options=())
    compiled.set_result(CudaKernel(variant, spilling(size, gpu.card.capability)))
    failed.set_exception(ValueError())
    cancelled.cancel()
    assert gpu.takes_lasting_memory([failed, cancelled, compiled]) == lasting


def test_the_workspace_of_a_reference_s_product_goes_in_idle_time(gpu):
    x = torch.ones(64, 64, device=gpu.device)
    gc.collect()
    gpu.idle()
    before = torch.cuda.memory_allocated()
    with torch.cuda.stream(torch.cuda.Stream()):  # each stream has a workspace
        torch.cuda.synchronize()
        assert (x @ x).eq(64).all()
    assert torch.cuda.memory_allocated() > before
    gpu.idle()
    assert torch.cuda.memory_allocated() == before
