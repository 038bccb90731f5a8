"""Stands in for `mx.fast.metal_kernel`: it builds a kernel's source with shim.h, as C++."""

import ctypes
import hashlib
import subprocess
from pathlib import Path

import mlx.core as mx
import numpy as np

_TYPES = {"float32": "float", "uint32": "uint", "int32": "int"}
_FILE = """#include "{shim}"
{header}
{constants}
static void kernel(void** buffers, shim::Place place) {{
    {buffers}
    const uint3 threadgroup_position_in_grid = place.group, threadgroups_per_grid = place.groups;
    const uint simdgroup_index_in_threadgroup = place.simd, thread_index_in_simdgroup = place.lane;
    {source}
}}
extern "C" bool run(void** buffers, uint x, uint y, uint z, uint threads) {{
    return shim::dispatch(kernel, buffers, {{x, y, z}}, threads);
}}
"""


def metal_kernel(folder, name, input_names, output_names, source, header=""):
    def call(inputs, template, grid, threadgroup, output_shapes, output_dtypes):
        threads = threadgroup[0]
        assert threadgroup[1:] == (1, 1) and threads % 32 == grid[0] % threads == 0
        assert set(output_dtypes) == {mx.float32}
        buffers = {}
        for label, array in zip(input_names, inputs, strict=True):
            buffers[label] = np.ascontiguousarray(array)
            buffers[f"{label}_shape"] = np.array(array.shape, np.int32)
        for label, shape in zip(output_names, output_shapes, strict=True):
            buffers[label] = np.full(shape, np.nan, np.float32)
        declarations = (
            f"auto {label} = ({'const' * (label not in output_names)} "
            f"{_TYPES[array.dtype.name]}*)buffers[{i}];"
            for i, (label, array) in enumerate(buffers.items())
        )
        text = _FILE.format(
            shim=Path(__file__).with_suffix(".h"),
            header=header,
            constants="".join(f"constexpr int {key} = {value};" for key, value in template),
            buffers="".join(declarations),
            source=source,
        )
        run = _built(folder / f"{name}-{hashlib.sha256(text.encode()).hexdigest()}.so", text)
        pointers = (ctypes.c_void_p * len(buffers))(*(a.ctypes.data for a in buffers.values()))
        assert run(pointers, grid[0] // threads, *grid[1:], threads), "a barrier was not reached"
        return [mx.array(buffers[label]) for label in output_names]

    return call


def _built(library, text):
    if not library.exists():
        command = ["c++", "-std=c++17", "-O1", "-shared", "-fPIC", "-xc++", "-", "-o", library]
        subprocess.run(command, input=text, text=True, check=True)
    run = ctypes.CDLL(library).run
    run.restype = ctypes.c_bool
    return run
