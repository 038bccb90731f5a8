"""Compiles one kernel to machine code, with Triton or with NVRTC. Neither needs torch or a GPU."""

from __future__ import annotations

import importlib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import triton
from cuda.bindings import nvrtc
from triton.backends.compiler import GPUTarget

from mag.errors import MagError
from mag.kernels.backends.triton.core.cuda_source import CudaVariant
from mag.kernels.backends.triton.core.launch import SCRATCH_POINTERS, KernelVariant

Variant = KernelVariant | CudaVariant
SOURCES = Path(__file__).parents[1] / "cuda"
_OPTIONS = [b"--std=c++20", b"--gpu-architecture=sm_90a", b"--device-as-default-execution-space"]


class Binary(NamedTuple):
    """A compiled kernel, and what a block of it takes."""

    threads: int
    shared_bytes: int
    code: bytes

    def to_bytes(self) -> bytes:
        return b"%d %d %b" % self

    @classmethod
    def from_bytes(cls, content: bytes) -> Binary:
        threads, shared_bytes, code = content.split(b" ", 2)
        return cls(int(threads), int(shared_bytes), code)


def binary_of(variant: Variant, target: str) -> Binary:
    if isinstance(variant, CudaVariant):
        return Binary(variant.threads, variant.shared_bytes, _with_nvrtc(variant))
    kernel = with_triton(variant, target)
    _check_parameters(variant, kernel)
    facts = kernel.metadata
    return Binary(facts.num_warps * facts.warp_size, facts.shared, kernel.kernel)


def with_triton(variant: KernelVariant, target: str) -> Any:
    kernel = getattr(importlib.import_module(variant.module), variant.name)
    hints = {path: [["tt.divisibility", 16]] for path in variant.aligned}
    source = triton.compiler.ASTSource(
        kernel, dict(variant.signature), dict(variant.constants), hints
    )
    return triton.compile(source, _described(target), dict(variant.options))


def _described(target: str) -> GPUTarget:
    """For `sm_90` or `gfx942`. Only AMD's gfx9 cards have warps of 64."""
    if target.startswith("sm_"):
        return GPUTarget("cuda", int(target[3:]), 32)
    return GPUTarget("hip", target, 64 if target.startswith("gfx9") else 32)


def _check_parameters(variant: KernelVariant, kernel: Any) -> None:
    """mag launches the code itself, so a Triton that passes other parameters must be refused."""

    def bits(kind: Any) -> list[int]:
        if isinstance(kind, tuple):
            return [each for item in kind for each in bits(item)]
        return [] if kind == "constexpr" else [64 if kind.startswith("*") else 32]

    passed = bits(tuple(kind for _, kind in variant.signature)) + [64] * SCRATCH_POINTERS
    facts = kernel.metadata
    scratch = getattr(facts, "global_scratch_size", 0) or facts.profile_scratch_size
    if _parameter_bits(variant.name, kernel.asm) != passed or scratch:
        raise MagError("it takes other parameters than mag passes: install Triton 3.6 or 3.7")


def _parameter_bits(name: str, assembly: Mapping[str, str]) -> list[int]:
    """Of those that the host passes. HIP adds AMD's hidden ones."""
    if "ptx" in assembly:
        entry = assembly["ptx"].partition(f".entry {name}(")[2].partition(")")[0]
        return [int(bits) for bits in re.findall(r"\.param \.\w(\d+)", entry)]
    sizes = re.findall(r"\.size: +(\d+)\s+\.value_kind: +(?!hidden)\w", assembly["amdgcn"])
    return [8 * int(size) for size in sizes]


def _with_nvrtc(variant: CudaVariant) -> bytes:
    files = {path.name.encode(): path.read_bytes() for path in sorted(SOURCES.glob("*.cu*"))}
    _, program = nvrtc.nvrtcCreateProgram(
        variant.source.encode(), b"kernel.cu", len(files), list(files.values()), list(files)
    )
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(_OPTIONS), _OPTIONS)
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = b" " * nvrtc.nvrtcGetProgramLogSize(program)[1]
            nvrtc.nvrtcGetProgramLog(program, log)
            raise MagError(log.decode())
        cubin: bytes = b" " * nvrtc.nvrtcGetCUBINSize(program)[1]
        nvrtc.nvrtcGetCUBIN(program, cubin)
        return cubin
    finally:
        nvrtc.nvrtcDestroyProgram(program)
