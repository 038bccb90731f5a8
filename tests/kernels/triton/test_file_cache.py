"""Whichever of Triton's cached files is damaged, it is made again."""

import pytest
import triton
from triton.runtime.build import compile_module_from_src

from mag.kernels.backends.triton.driver.compiler import Compiler
from mag.kernels.ir import ops
from mag.kernels.ir.graph import Graph, Shape
from mag.kernels.ir.ops.examples import wide
from mag.kernels.runtime.executor import Executor
from tests.support.triton import CARDS, Interpreted

MODULE = """
#include <Python.h>
static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "launcher", "as compiled"};
PyMODINIT_FUNC PyInit_launcher(void) { return PyModule_Create(&module); }
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    with triton.knobs.cache.scope():
        yield tmp_path


def test_a_kernel_and_mags_copy_of_it_are_compiled_again(folder):
    backend = Interpreted(CARDS["sm_90"])
    executor = Executor(backend, Graph((), wide(32)), {}, kv="f16", context=64, slots=1)
    ((launch,),), _ = executor.runtime.home.lower([ops.PrepareBatch()], Shape(1, 1), [])

    def compiled():
        compiler = Compiler("sm_90", 1, lambda _, binary: binary)
        try:
            return compiler.submit(launch.variant).result()
        finally:
            compiler.close()

    def written():
        return {path: path.stat().st_mtime_ns for path in folder.glob("*/*")}

    right, before = compiled(), written()
    assert compiled() == right and written() == before
    (binary,), (copy,) = folder.glob("*/*.cubin"), folder.glob("mag-*/" + "?" * 64)
    content = binary.read_bytes()
    binary.write_bytes(content[:-300] + b"\x55" * 100 + content[-200:])
    copy.write_text("32 0 damaged")
    assert compiled() == right and binary.read_bytes() == content == right.code


def test_a_changed_launcher_is_not_loaded(folder):
    Compiler("sm_90", 1, lambda _, binary: binary.shared_bytes).close()
    compile_module_from_src(MODULE, "launcher")
    (library,) = folder.glob("*/launcher*.so")
    content = library.read_bytes()
    library.unlink()  # it is mapped
    library.write_bytes(content.replace(b"as compiled", b"as damaged "))
    compile_module_from_src(MODULE, "launcher")
    assert b"as compiled" in library.read_bytes()
