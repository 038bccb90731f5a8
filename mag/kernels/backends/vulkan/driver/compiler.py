"""Slang to SPIR-V, by the `slangc` of the slangtorch wheel, behind a cache on disk."""

from __future__ import annotations

import hashlib
import subprocess
import tempfile
import zlib
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path

from mag import paths
from mag.errors import MagError, cause_of
from mag.kernels.backends.sources import source_digest
from mag.system.processes import DETACHED

SHADERS = Path(__file__).parents[1] / "shaders"
_OPTIONS = ("-target", "spirv", "-O0", "-entry", "main", "-stage", "compute")  # drivers optimise
_WHEEL = "slangtorch"


@cache
def slangc() -> str:
    """Found without importing its package, which would import torch."""
    with suppress(metadata.PackageNotFoundError):
        folder = Path(str(metadata.distribution(_WHEEL).locate_file(f"{_WHEEL}/bin")))
        for program in folder.glob("slangc*"):
            return str(program)
    raise MagError(f"Slang's compiler is missing: `pip install {_WHEEL}`, or use --device cpu")


@cache
def toolchain() -> str:
    """All that a kernel's code depends on, beside its own text."""
    slangc()
    return f"{metadata.version(_WHEEL)}-{source_digest(SHADERS, '.slang')[:12]}"


def spirv_of(name: str, source: str) -> bytes:
    """A cached file that is damaged is made again."""
    digest = hashlib.sha256(source.encode()).hexdigest()[:24]
    path = paths.cache_dir() / "spirv" / toolchain() / f"{name}-{digest}"
    with suppress(OSError):
        saved = path.read_bytes()
        if saved[4:] and saved[:4] == _seal(saved[4:]):
            return saved[4:]
    code = _compiled(name, source)
    with suppress(MagError, OSError):  # a full disk only makes the next start slower
        paths.write_atomically(path, _seal(code) + code, secret=False)
    return code


def _seal(code: bytes) -> bytes:
    return zlib.crc32(code).to_bytes(4, "little")


def _compiled(name: str, source: str) -> bytes:
    try:
        with tempfile.TemporaryDirectory(prefix="mag-") as folder:
            text, code = Path(folder, "kernel.slang"), Path(folder, "kernel.spv")
            text.write_text(source, encoding="utf-8")
            done = subprocess.run(
                [slangc(), str(text), "-I", str(SHADERS), *_OPTIONS, "-o", str(code)],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                encoding="utf-8",
                errors="replace",
                **DETACHED,
            )
            if not done.returncode:
                return code.read_bytes()
    except OSError as error:
        raise MagError(f"kernel {name} was not compiled: {cause_of(error)}") from error
    lines = done.stderr.splitlines()
    first = next((n for n, line in enumerate(lines) if "error" in line), 0)
    found = " ".join(line.strip() for line in lines[first : first + 2])
    failure = MagError(
        f"kernel {name} did not compile: {found or f'exit status {done.returncode}'}"
    )
    failure.add_note(done.stderr)
    raise failure
