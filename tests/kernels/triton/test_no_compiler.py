"""A GPU needs neither a C compiler nor `Python.h`, which Triton's own launcher does."""

import ctypes
import subprocess
from dataclasses import replace

import pytest
import torch

from mag.kernels.backends.cpu.build import find_compiler
from mag.kernels.backends.triton import backend
from mag.kernels.backends.triton.driver import kernels
from mag.kernels.backends.triton.driver.compiler import Compiler
from mag.kernels.checks.cases import CASES
from mag.kernels.ir.graph import Graph, Shape
from mag.kernels.ir.ops.examples import wide
from mag.kernels.runtime.executor import Executor
from mag.kernels.runtime.loading import stand_ins
from tests.support.triton import CARDS, Interpreted

STREAM = 0x7F12_3400_0000
HIP = """
#include <string.h>
#define MODULE ((void *)0x7f0000000010)
#define FUNCTION ((void *)0x7f0000000020)
char name[64];
unsigned sizes[7];
void *stream;
unsigned long long first;
int launches;
int hipModuleLoadData(void **module, const void *image) {
    return *module = MODULE, memcmp(image, "\\177ELF", 4) != 0;
}
int hipModuleGetFunction(void **function, void *module, const char *wanted) {
    return *function = FUNCTION, strcpy(name, wanted), module != MODULE;
}
int hipModuleLaunchKernel(void *function, unsigned x, unsigned y, unsigned z, unsigned bx,
        unsigned by, unsigned bz, unsigned shared, void *on, void **parameters, void **extra) {
    memcpy(sizes, (unsigned[]){x, y, z, bx, by, bz, shared}, sizeof sizes);
    memcpy(&first, parameters[0], 8);
    return launches++, stream = on, function != FUNCTION || extra;
}
"""


@pytest.fixture
def hip(tmp_path):
    """A library with HIP's signatures, which keeps what it is given."""
    command = [*find_compiler()[0], "-shared", "-fPIC", "-x", "c", "-", "-o", tmp_path / "hip.so"]
    subprocess.run(command, input=HIP, text=True, check=True)
    return ctypes.CDLL(str(tmp_path / "hip.so"))


def without_a_compiler(target, folder, monkeypatch):
    """A norm's launch, and its code, compiled afresh where no program can be found."""
    for name, value in {"PATH": "", "CC": "no-such-cc", "TRITON_CACHE_DIR": folder}.items():
        monkeypatch.setenv(name, str(value))
    op = CASES["norm"].op
    graph = Graph((op,), wide(32))
    executor = Executor(
        Interpreted(CARDS[target]), graph, stand_ins(graph), kv="f16", context=64, slots=4
    )
    [[launch]], _ = executor.runtime.home.lower([op], Shape(4, 1), op.inputs)
    compiler = Compiler(target, 1, lambda _, binary: binary)
    try:
        return launch, compiler.submit(launch.variant).result()
    finally:
        compiler.close()


@pytest.mark.parametrize("target", ["sm_86", "gfx1100"])
def test_a_kernel_compiles_to_machine_code(target, tmp_path, monkeypatch):
    _, binary = without_a_compiler(target, tmp_path, monkeypatch)
    assert binary.code.startswith(b"\x7fELF") and not [*tmp_path.rglob("*.so")]


def test_an_amd_kernel_is_loaded_and_launched_through_hip(hip, tmp_path, monkeypatch):
    launch, binary = without_a_compiler("gfx942", tmp_path, monkeypatch)
    monkeypatch.setattr(kernels, "runtime", lambda: hip)
    monkeypatch.setattr(kernels, "_LOADED", {})
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    kernel = kernels.loaded(launch.variant, binary, "gfx942", torch.device("cuda", 0))
    kernel.launch(replace(launch, grid=(5, 3, 2)), STREAM)
    kernel.launch(replace(launch, grid=(5, 0, 2)), STREAM)

    assert ctypes.c_int.in_dll(hip, "launches").value == 1
    assert (ctypes.c_char * 64).in_dll(hip, "name").value == launch.variant.name.encode()
    sizes = [*(ctypes.c_uint * 7).in_dll(hip, "sizes")]
    assert sizes == [5, 3, 2, 64 * launch.warps, 1, 1, binary.shared_bytes]
    assert ctypes.c_void_p.in_dll(hip, "stream").value == STREAM
    assert bytes(ctypes.c_uint64.in_dll(hip, "first")) == launch.parameters[0]


def test_torch_is_kept_from_tritons_launcher():
    overrides = pytest.importorskip("torch.backends.python_native").triton
    overrides.enable()
    backend._keep_torch_from_triton()
    assert not overrides.enabled
